"""Whole tasks a second through a real worker, beside celery-once, celery-singleton and celery-heimdall."""

import contextlib
import itertools
import random
import statistics

from benchmarks.contenders import Contender
from benchmarks.report import table

# A long round is as noisy as a short one, so there are many short ones. One worker process can stay a few percent
# faster than another for all its life, so there are several sets of workers.
CALLS = 100
GROUPS = {
    "A lock for each call": ["dblock", "celery-once", "celery-singleton"],
    "One rate for all calls": ["dblock, lock_rate", "celery-heimdall", "bare Lua limiter"],
}


def measure(servers, choices, rounds, order):
    """Each contender's speeds, on new workers. A round runs every contender once, in a fresh order."""
    with contextlib.ExitStack() as stack:
        contenders = [stack.enter_context(Contender(servers, *choice)) for choice in [("unlocked",), *choices]]
        speeds = {contender.name: [] for contender in contenders}
        for _ in range(rounds):
            for contender in order.sample(contenders, len(contenders)):
                speeds[contender.name].append(contender.run(CALLS))
        return speeds


def ratio(sets, name, other):
    """The median of all rounds' ratios, and the range of the sets' medians."""
    ratios = [[a / b for a, b in zip(speeds[name], speeds[other], strict=True)] for speeds in sets]
    medians = list(map(statistics.median, ratios))
    return f"{statistics.median(itertools.chain(*ratios)):.2f}", f"{min(medians):.2f} to {max(medians):.2f}"


def compare(servers, title, choices, count, rounds):
    order = random.Random(1)
    sets = [measure(servers, choices, rounds, order) for _ in range(count)]
    rows = [
        (name, f"{statistics.median(v for speeds in sets for v in speeds[name]):.0f}", *ratio(sets, name, "unlocked"))
        for name in sets[0]
    ]
    table(title, ["Lock", "Tasks a second", "Share of unlocked", "Range of the sets"], rows)
    return sets


def main(servers):
    for title, (ours, *peers) in GROUPS.items():
        sets = compare(servers, title, [(name,) for name in [*peers, ours]], count=6, rounds=25)
        rows = [(peer, *ratio(sets, f"{ours} on redis", peer)) for peer in peers]
        table(f"{ours} on Redis, round by round", ["Against", "Ratio", "Range of the sets"], rows)
    on_sql = [("dblock", kind) for kind in ("sqlite", "postgresql", "mariadb", "mysql")]
    compare(servers, "Other set-ups", [("dblock, lock_unique",), *on_sql], count=3, rounds=15)
