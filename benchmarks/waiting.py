"""What parked calls cost the calls around them, and what a large backlog costs a worker."""

import contextlib
import statistics
import time

import psutil

from benchmarks.drain import STORES
from benchmarks.report import table
from celery_dblock import Locks, lock
from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.stores.connect import store_for
from celery_dblock.waiting.choice import broker_name
from celery_dblock.waiting.model import route_of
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


class Backlog(contextlib.ExitStack):
    """A worker with a store of its own, and a mutex that is held except while hand-overs are timed."""

    def __init__(self, servers, kind):
        super().__init__()
        options = {"connect_args": {"ssl_disabled": True}} if kind == "mysql" else {}
        self.link = self.enter_context(Proxy(servers.url(kind)))
        places = (self.link.url, servers.url("redis"))
        self.project = self.enter_context(Project(BY_KEY + PLAIN, *places, dblock_backend_options=options, **QUIET))
        self.worker, self.held = self.project.worker(), self.enter_context(contextlib.ExitStack())
        self.hold()

    def hold(self):
        self.held.enter_context(lock("job:key", app=self.project.app, ttl="1h", wait=60))

    def top_up(self, count):
        missing = count - Locks(self.project.app).status("job:key").waiting
        fill(self.project, lambda _: self.project.job.delay("key"), missing)

    def handover(self):
        """Let the backlog run for a moment, and return the median time from one run's end to the next one's start."""
        journal = self.project.folder / "journal"
        began, size = time.monotonic(), journal.stat().st_size
        self.held.close()
        # Reading the journal meanwhile would take a core from the worker.
        wait_for(lambda: journal.stat().st_size > size)
        time.sleep(0.7)
        self.hold()
        starts, ends = (
            [at for n in self.project.notes(event) if (at := n["at"]) > began] for event in ("start", "end")
        )
        return statistics.median(start - end for end, start in zip(ends, starts[1:], strict=False))

    def has_due_lanes(self):
        store, route = store_for(self.project.app), route_of(broker_name(self.project.app), self.project.name)
        [first], now = store.collections.read(alarms.of_route(store, route, 1))
        return any(Alarm.of(item).due <= now for item in first)

    def idle_queries(self):
        wait_for(lambda: not self.has_due_lanes(), "the worker to look at each new lane", timeout=600)
        time.sleep(12)  # After that it sweeps more often for 10 s.
        self.link.requests, self.link.recording = [], True
        time.sleep(15)
        self.link.recording = False
        return len(self.link.requests) / 15


def measure(backlog, on_the_mutex, small):
    """Hand-overs take turns with those of a worker that has only 500 calls, since the machine's speed drifts."""
    backlog.top_up(on_the_mutex)
    parked, queries = parked_in_all(backlog.project), backlog.idle_queries()
    memory, rounds = psutil.Process(backlog.worker.pid).memory_info().rss, []
    for _ in range(7):
        small.top_up(500), backlog.top_up(on_the_mutex)
        rounds.append((backlog.handover(), small.handover()))
    took, ratio = statistics.median(own for own, _ in rounds), statistics.median(own / other for own, other in rounds)
    return parked, f"{memory / 2**20:.0f} MiB", f"{took * 1000:.1f} ms", f"{ratio:.2f}", f"{queries:.1f}"


def backlogs(servers):
    for kind in STORES:
        with Backlog(servers, kind) as small, Backlog(servers, kind) as large:
            yield kind, "500 calls", *measure(large, 500, small)
            fill(large.project, lambda number: large.project.spaced.delay(number % 10_000), 20_000)
            yield kind, "and 10,000 lanes", *measure(large, 500, small)
            yield kind, "and 50,000 on the mutex", *measure(large, 50_000, small)


def main(servers):
    headings = ["Store", "Behind empty tasks", "Behind throttled calls", "Ratio", "Calls published again"]
    table("A plain task behind 300 others, on one child", headings, bystanders(servers))
    headings = ["Store", "Backlog", "Parked", "Worker's memory", "Hand-over", "Against 500", "Idle queries a second"]
    table("A large backlog", headings, backlogs(servers))
