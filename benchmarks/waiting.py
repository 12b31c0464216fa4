"""What parked calls cost the calls around them, and what a large backlog costs a worker."""

import statistics
import time

import psutil

from benchmarks.drain import STORES
from benchmarks.report import table
from celery_dblock import Locks, lock
from tests.support.processes import wait_for
from tests.support.project import Project, job
from tests.support.proxy import Proxy
from tests.support.waiting import COUNT_PUBLISHES, PLAIN

QUIET = {"task_ignore_result": True, "dblock_wait_in": "store"}

EMPTY = """
from celery_dblock import ThrottledTask

@app.task(name="empty", shared=False)
def empty(): ...

@app.task(name="throttled", base=ThrottledTask, lock_rate="1/s", shared=False)
def throttled(): ...
"""

BY_KEY = job(lock_key="key", lock_on_conflict="defer") + job(
    "spaced", "ThrottledTask", lock_key="key", lock_interval="1d"
)


def time_behind(project, name):
    """Queue 300 calls and a plain one while the worker does not read, and time the plain one from its first call."""
    control = {"reply": True, "limit": 1, "timeout": 60}
    project.app.control.cancel_consumer(project.name, **control)
    first = project.plain.delay()
    for _ in range(300):
        getattr(project, name).delay()
    last = project.plain.delay()
    project.app.control.add_consumer(project.name, **control)
    took = project.wait("start", id=last.id)[0]["at"] - project.notes("start", id=first.id)[0]["at"]
    Locks(project.app).purge("throttled")
    time.sleep(3)
    return took


def bystanders(servers):
    for kind in STORES:
        with Project(EMPTY + PLAIN + COUNT_PUBLISHES, servers.url(kind), servers.url("redis"), **QUIET) as project:
            project.worker(concurrency=1)
            rounds = [[time_behind(project, name) for name in ("empty", "throttled")] for _ in range(5)]
            empty, throttled = map(statistics.median, zip(*rounds, strict=True))
            yield (
                kind,
                f"{empty:.2f} s",
                f"{throttled:.2f} s",
                f"{throttled / empty:.2f}",
                len(project.notes("published")),
            )


def parked_in_all(project):
    return sum(each.waiting for each in Locks(project.app).list())


def fill(project, send, count):
    for number in range(count):
        send(number)
    last = project.plain.delay()
    wait_for(lambda: time.sleep(1) or project.notes("end", id=last.id), "the queue to be read", timeout=1800)
    # The worker still has receipts to clear away.
    time.sleep(5)


def handover(project, key):
    """Free a key that has a backlog, and return the median time from one run's end to the next one's start."""
    before = len(project.notes("start"))
    while len(project.notes("end")) < before + 300:
        time.sleep(0.5)
    with lock(f"job:{key}", app=project.app, wait=60):
        starts, ends = project.notes("start")[before:], project.notes("end")[before:]
    return statistics.median(start["at"] - end["at"] for end, start in zip(ends, starts[1:300], strict=False))


def idle_queries(link):
    link.requests, link.recording = [], True
    time.sleep(15)
    link.recording = False
    return len(link.requests) / 15


def measure(project, link, worker, label, key, park_more):
    """Hold a key while calls are parked, watch the idle worker, and then let the backlog of that key run."""
    with lock(f"job:{key}", app=project.app, ttl="1h", wait=60):
        park_more()
        parked, queries, memory = (
            parked_in_all(project),
            idle_queries(link),
            psutil.Process(worker.pid).memory_info().rss,
        )
    took = handover(project, key)
    return label, parked, f"{memory / 2**20:.0f} MiB", took, f"{queries:.1f}"


def backlogs(servers):
    for kind in STORES:
        options = {"connect_args": {"ssl_disabled": True}} if kind == "mysql" else {}
        with (
            Proxy(servers.url(kind)) as link,
            Project(BY_KEY + PLAIN, link.url, servers.url("redis"), dblock_backend_options=options, **QUIET) as project,
        ):
            worker = project.worker()

            def on_one_key(key, count):
                return lambda: fill(project, lambda _: project.job.delay(key), count)

            def in_many_lanes():
                fill(project, lambda number: project.spaced.delay(number % 10_000), 20_000)
                on_one_key("beside", 500)()

            rows = [measure(project, link, worker, "500 calls", "few", on_one_key("few", 500))]
            Locks(project.app).purge("job:few")
            rows.append(measure(project, link, worker, "10,000 lanes", "beside", in_many_lanes))
            Locks(project.app).purge("job:beside")
            rows.append(measure(project, link, worker, "50,000 more", "many", on_one_key("many", 50_000)))
            for label, parked, memory, took, queries in rows:
                yield kind, label, parked, memory, f"{took * 1000:.1f} ms", f"{took / rows[0][3]:.2f}", queries


def main(servers):
    headings = ["Store", "Behind empty tasks", "Behind throttled calls", "Ratio", "Calls published again"]
    table("A plain task behind 300 others, on one child", headings, bystanders(servers))
    headings = ["Store", "Backlog", "Parked", "Worker's memory", "Hand-over", "Against 500", "Idle queries a second"]
    table("A large backlog", headings, backlogs(servers))
