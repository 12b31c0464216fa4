"""Whole tasks a second through a real worker, beside celery-once and celery-singleton."""

import contextlib
import random
import statistics

from benchmarks.contenders import Contender
from benchmarks.report import table

ROUNDS, OTHER_ROUNDS, CALLS = 60, 10, 500


def compare(contenders, rounds):
    """Each round runs every contender once, in a fresh order. A share is the median of its rounds' shares."""
    speeds = {contender.name: [] for contender in contenders}
    order = random.Random(1)
    for _ in range(rounds):
        for contender in order.sample(contenders, len(contenders)):
            speeds[contender.name].append(contender.run(CALLS))
    for name, own in speeds.items():
        low, median, high = statistics.quantiles([a / b for a, b in zip(own, speeds["unlocked"], strict=True)], n=4)
        yield name, f"{statistics.median(own):.0f}", f"{median:.2f}", f"{low:.2f} to {high:.2f}"


def main(servers):
    headings = ["Lock", "Tasks a second", "Share of unlocked", "Quartiles"]
    peers = [("celery-once", "redis"), ("celery-singleton", "redis"), ("dblock", "redis")]
    others = [
        ("dblock, lock_unique", "redis"),
        *(("dblock", kind) for kind in ("sqlite", "postgresql", "mariadb", "mysql")),
    ]
    for title, group, rounds in (("Beside the peers", peers, ROUNDS), ("Other set-ups", others, OTHER_ROUNDS)):
        with contextlib.ExitStack() as stack:
            contenders = [stack.enter_context(Contender(servers, *choice)) for choice in [("unlocked",), *group]]
            table(title, headings, compare(contenders, rounds))
