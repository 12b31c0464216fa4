"""What history costs a worker, and how much room it takes when it is full."""

import contextlib
import itertools
import random
import statistics
import time
import uuid

import psutil

from benchmarks.report import table
from celery_dblock import Locks, lock
from celery_dblock.history import recorder
from celery_dblock.history.model import Category
from celery_dblock.stores.connect import store_for
from tests.support.project import Project
from tests.support.racing import app_on

SETS, ROUNDS, CALLS = 6, 20, 150

SOURCE = """
from celery_dblock import SingletonTask
done = os.open(journal.folder / "done", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
signals.task_postrun.connect(lambda **_: os.write(done, b"."), weak=False)

@app.task(name="task", base=SingletonTask, lock_key="key", lock_on_conflict="drop", shared=False)
def task(key): ...
"""

LOADS = {
    "runs": lambda task, number: task.delay(f"key{number}"),
    "drops on one key": lambda task, number: task.delay("held"),
    "slots": lambda task, number: task.apply_async(
        [f"key{number}"], headers={"dblock_entry": f"entry{number % 100}", "dblock_slot": "2030-01-01T00:00:00+00:00"}
    ),
}


class Worker(contextlib.ExitStack):
    def __init__(self, servers, kind, history):
        super().__init__()
        places, settings = (servers.url(kind), servers.url("redis")), {"dblock_history": history}
        self.project = self.enter_context(Project(SOURCE, *places, task_ignore_result=True, **settings))
        self.enter_context(lock("task:held", app=self.project.app))
        self.process, self.sent = self.project.start_worker(level="WARNING"), 0

    def seconds_for(self, send):
        began, self.sent = time.perf_counter(), self.sent + CALLS
        for number in range(self.sent - CALLS, self.sent):
            send(self.project.task, number)
        while (self.project.folder / "done").stat().st_size < self.sent:
            assert time.perf_counter() - began < 60, self.project.report()
            time.sleep(0.002)
        return time.perf_counter() - began

    def processor_seconds(self):
        processes = [psutil.Process(self.process.pid), *self.process.children()]
        return sum(sum(process.cpu_times()[:2]) for process in processes)


def one_set(servers, kind, send, order):
    """Return the speed with history as a share of that without, and the same for the workers' processor time.

    A write may fall in the other worker's turn, so only the second is sure to have all of its cost.
    """
    with Worker(servers, kind, True) as on, Worker(servers, kind, False) as off:
        for worker in (on, off):
            worker.seconds_for(send)
        took, before = {on: 0.0, off: 0.0}, {worker: worker.processor_seconds() for worker in (on, off)}
        for _ in range(ROUNDS):
            for worker in order.sample([on, off], 2):
                took[worker] += worker.seconds_for(send)
        used = {worker: worker.processor_seconds() - before[worker] for worker in (on, off)}
        assert bool(Locks(on.project.app).history(limit=1)) == (send is not LOADS["runs"])
        return took[off] / took[on], used[on] / used[off]


def costs(servers):
    order = random.Random(1)
    for kind, (load, send) in itertools.product(("redis", "postgresql"), LOADS.items()):
        columns = zip(*(one_set(servers, kind, send, order) for _ in range(SETS)), strict=True)
        yield kind, load, *(f"{statistics.median(each):.3f} ({min(each):.2f} to {max(each):.2f})" for each in columns)


def fill(app):
    """Write as many lines of each kind as are kept. They are about 1,000 keys and the first 100 entries."""
    store, names = store_for(app), sorted(f"report-{number}" for number in range(100_000))[:100]
    for category in Category:
        for number in range(category.in_all):
            about = {"key": f"plan:tenant{number % 1000}", "holder": str(uuid.uuid4()), "reason": f"reason {number}"}
            if category in (Category.ROUTINE, Category.REFUSED_SLOT):
                about = {"entry": names[number % 100], "slot": time.time_ns() // 1000}
            action = "succeeded" if category is Category.ROUTINE else "dropped"
            recorder.note(store, action, category, task_id=str(uuid.uuid4()), **about)
            if number % 500 == 499:
                Locks(app).history(limit=1)  # A search first writes what is waiting.


def room(servers):
    client, app = servers["redis"].client(), app_on(servers.url("redis"), dblock_timeout=60)
    before = client.info("memory")["used_memory"]
    fill(app)
    grown = client.info("memory")["used_memory"] - before
    yield f"{sum(each.in_all for each in Category):,}", f"{grown / 2**20:.0f} MiB"


def main(servers):
    table("With history, against without", ["Store", "Calls", "Throughput", "Workers' processor time"], costs(servers))
    table("A history that is full", ["Lines", "Redis's memory"], room(servers))
