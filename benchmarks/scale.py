"""Many stored keys, many leases at once, and a worker's memory."""

import statistics
import time

import psutil

from benchmarks.contenders import Contender
from benchmarks.report import table
from celery_dblock import lock
from celery_dblock.stores.connect import store_for
from tests.support.project import Project, job
from tests.support.racing import app_on
from tests.support.servers import REAL_STORES


def filled(servers, kind, count):
    app = app_on(servers.url(kind), dblock_timeout=60)
    store = store_for(app)
    with lock("model", app=app, interval=3600):
        pass
    record = store.update("lock:model", lambda *_: (None, None, 0))[1]
    keys = [b":lock:key %d" % number for number in range(count)]
    if kind == "redis":
        client = servers[kind].client(db=int(app.conf.dblock_backend.rpartition("/")[2]))
        client.mset(dict.fromkeys((b"dblock:" + key for key in keys), client.get("dblock::lock:model")))
    else:
        with store.backend._sessions._engine().connect() as connection:
            for first in range(0, count, 2000):
                rows = [{"name": key, **record._asdict()} for key in keys[first : first + 2000]]
                connection.execute(store.backend.table.insert().values(rows))
    return app


def stored_keys(servers, kind):
    apps, times = [filled(servers, kind, count) for count in (10_000, 100_000)], ([], [])
    for number in range(1500):
        for app, own in zip(apps, times, strict=True):
            began = time.perf_counter()
            with lock(f"key {number * 7} again", app=app):
                own.append(time.perf_counter() - began)
    few, many = map(statistics.median, times)
    return kind, f"{few * 1e6:.0f} µs", f"{many * 1e6:.0f} µs", f"{many / few:.2f}"


def leases(servers, kind, ttl=10):
    source = job(lock_key="key", lock_on_conflict="defer", lock_ttl=ttl)
    with Project(source, servers.url(kind), servers.url("redis"), task_ignore_result=True) as project:
        project.worker(pool="gevent", concurrency=1000)
        for number in range(1000):
            project.job.delay(number, seconds=3 * ttl)
        time.sleep(3 * ttl)
        ends = project.wait("end", 1000)
        return kind, project.most_at_once(), sum(note["lost"] for note in ends) + project.logs.count("lost its lease")


def memory(servers):
    with Contender(servers, "dblock") as contender:
        for _ in range(5):
            contender.run(20_000)
            processes = [psutil.Process(contender.worker.pid), *contender.worker.children()]
            yield (
                f"{contender.calls - 100:,}",
                *(f"{process.memory_info().rss / 2**20:.1f} MiB" for process in processes),
            )


def main(servers):
    table(
        "An acquire",
        ["Store", "10,000 keys", "100,000 keys", "Ratio"],
        (stored_keys(servers, kind) for kind in REAL_STORES),
    )
    held = (leases(servers, kind) for kind in ("redis", "postgresql", "mysql"))
    table("One gevent worker, 10 s leases held for 30 s", ["Store", "At once", "Lost"], held)
    table("A worker's memory", ["Distinct keys", "Main process", "Child 1", "Child 2"], memory(servers))
