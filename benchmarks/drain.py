"""How quickly a backlog of deferred calls drains, and how often each call crosses the broker."""

import random
import time

from benchmarks.report import table
from tests.support.project import Project, job
from tests.support.waiting import COUNT_PUBLISHES, MUTEX

RATE = job(base="ThrottledTask", lock_rate="30/s")
STORES = ["redis", "mysql", "postgresql"]


def drain(servers, kind, wait_in, label, source, run_times, ideal=None):
    """A backlog is timed from its first start. Without an `ideal`, that is the sum of the run times."""
    settings = {"task_ignore_result": True, "dblock_wait_in": wait_in}
    with Project(source + COUNT_PUBLISHES, servers.url(kind), servers.url("redis"), **settings) as project:
        project.workers(2)
        ideal, give_up = ideal or sum(run_times), time.monotonic() + 15 * (ideal or sum(run_times))
        for seconds in run_times:
            project.job.delay(seconds=seconds)
        while len(ends := project.notes("end")) < len(run_times):
            assert time.monotonic() < give_up, project.report()
            time.sleep(1)
        took = max(note["at"] for note in ends) - min(note["at"] for note in project.notes("start"))
        crossings = 1 + len(project.notes("published")) / len(run_times)
        return label, kind, wait_in, len(run_times), f"{took:.1f} s", f"{took / ideal:.3f}", f"{crossings:.2f}"


def backlogs(servers):
    generator = random.Random(1)
    uneven = [generator.expovariate(10) for _ in range(200)]
    for kind, wait_in in [*((kind, "store") for kind in STORES), ("redis", "broker")]:
        # In the broker this takes many minutes, since the first run times make the guesses far too long.
        if wait_in == "store":
            yield drain(servers, kind, wait_in, "mutex, three of 10 s and then 0.05 s", MUTEX, [10] * 3 + [0.05] * 200)
        yield drain(servers, kind, wait_in, "mutex, exponential around 0.1 s", MUTEX, uneven)
        # The first 30 start at once, so the last can start after 20 s.
        yield drain(servers, kind, wait_in, "30/s", RATE, [0] * 630, ideal=20)


def main(servers):
    headings = ["Limit", "Store", "Waits in", "Calls", "Took", "Times the ideal", "Broker crossings a call"]
    table("Draining a backlog", headings, backlogs(servers))
