"""Whole tasks a second through a real worker, beside celery-once and celery-singleton."""

import contextlib
import random
import statistics

from benchmarks.contenders import Contender
from benchmarks.report import table

# A long round is as noisy as a short one, so many short ones say more.
ROUNDS, OTHER_ROUNDS, CALLS = 600, 80, 100
PEERS = ["celery-once", "celery-singleton"]


def measure(contenders, rounds):
    """Each contender's speeds. A round runs every contender once, in a fresh order."""
    speeds = {contender.name: [] for contender in contenders}
    order = random.Random(1)
    for _ in range(rounds):
        for contender in order.sample(contenders, len(contenders)):
            speeds[contender.name].append(contender.run(CALLS))
    return speeds


def ratio(speeds, others):
    """The median of the rounds' ratios, and its 95% confidence interval by rank."""
    ratios = sorted(a / b for a, b in zip(speeds, others, strict=True))
    rank = int(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5)
    return f"{statistics.median(ratios):.2f}", f"{ratios[rank - 1]:.2f} to {ratios[-rank]:.2f}"


def compare(servers, title, choices, rounds):
    with contextlib.ExitStack() as stack:
        contenders = [stack.enter_context(Contender(servers, *choice)) for choice in [("unlocked",), *choices]]
        speeds = measure(contenders, rounds)
    rows = ((name, f"{statistics.median(own):.0f}", *ratio(own, speeds["unlocked"])) for name, own in speeds.items())
    table(title, ["Lock", "Tasks a second", "Share of unlocked", "95% interval"], rows)
    return speeds


def main(servers):
    speeds = compare(servers, "Beside the peers", [(name,) for name in [*PEERS, "dblock"]], ROUNDS)
    rows = ((peer, *ratio(speeds["dblock on redis"], speeds[peer])) for peer in PEERS)
    table("dblock on Redis, round by round", ["Against", "Ratio", "95% interval"], rows)
    on_sql = [("dblock", kind) for kind in ("sqlite", "postgresql", "mariadb", "mysql")]
    compare(servers, "Other set-ups", [("dblock, lock_unique",), *on_sql], OTHER_ROUNDS)
