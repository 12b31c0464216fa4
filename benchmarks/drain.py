"""How quickly a backlog of deferred calls drains, and how often each is delivered."""

import random
import time

from benchmarks.report import table
from tests.support.project import Project, job

RATE = job(base="ThrottledTask", lock_rate="30/s")
MUTEX = job(lock_key=[], lock_on_conflict="defer")


def drain(servers, kind, label, source, run_times, ideal):
    with Project(source, servers.url(kind), servers.url("redis"), task_ignore_result=True) as project:
        project.workers(2)
        began = time.monotonic()
        for seconds in run_times:
            project.job.delay(seconds=seconds)
        while len(ends := project.notes("end")) < len(run_times):
            assert time.monotonic() - began < 3 * ideal, project.report()
            time.sleep(1)
        took = max(note["at"] for note in ends) - began
        deliveries = project.logs.count("] received") / len(run_times)
        return label, kind, len(run_times), f"{took:.1f} s", f"{took / ideal:.2f}", f"{deliveries:.2f}"


def backlogs(servers):
    generator = random.Random(1)
    for kind, scale in [("redis", 1), ("mysql", 1), ("postgresql", 1), ("redis", 10)]:
        yield drain(servers, kind, "30/s", RATE, [0] * 300 * scale, 10 * scale)
        yield drain(servers, kind, "mutex, 0.1 s", MUTEX, [0.1] * 100 * scale, 10 * scale)
    uneven = [generator.expovariate(10) for _ in range(200)]
    yield drain(servers, "redis", "mutex, exponential around 0.1 s", MUTEX, uneven, sum(uneven))
    spiky = [2 if number % 25 == 12 else 0.02 for number in range(200)]
    yield drain(servers, "redis", "mutex, 0.02 s with 2 s for one in 25", MUTEX, spiky, sum(spiky))


def main(servers):
    table(
        "Draining a backlog",
        ["Limit", "Store", "Calls", "Took", "Times the ideal", "Deliveries a call"],
        backlogs(servers),
    )
