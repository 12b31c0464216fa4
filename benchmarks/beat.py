"""Beat with 10,000 entries, and the gap after a kill, beside stock beat and RedBeat."""

import time

import psutil
import redis

from benchmarks.report import table
from tests.support.processes import wait_for
from tests.support.project import Project

ENTRIES = 10_000
LONGEST_BURST, LONGEST_WAIT = 45, 90
SCHEDULERS = {"stock": "celery.beat:PersistentScheduler", "RedBeat": "redbeat:RedBeatScheduler", "dblock": "dblock"}


def project_with(servers, store, source):
    broker = servers.url("redis")
    project = Project(source, servers.url(store), broker, redbeat_redis_url=servers.url("redis"), result_expires=None)
    queue = redis.Redis.from_url(broker)
    return project, lambda: queue.llen(project.name)


def crowd(servers, name, store):
    # All fall due on one whole minute, which leaves time to load them and to watch the beat idle.
    due = ((time.time() + 45) // 60 + 1) * 60
    when = f"crontab({time.gmtime(due).tm_min}, {time.gmtime(due).tm_hour})"
    source = f"app.conf.beat_schedule = {{str(n): {{'task': 't', 'schedule': {when}}} for n in range({ENTRIES})}}"
    project, sent = project_with(servers, store, source)
    with project:
        beat = psutil.Process(project.start("beat", "-S", SCHEDULERS[name]).pid)
        time.sleep(due - 22 - time.time())
        idle = beat.cpu_percent(interval=20)
        wait_for(sent, timeout=400)
        began = time.time()
        while sent() < ENTRIES and time.time() - began < LONGEST_BURST:
            time.sleep(0.05)
        took = f"{time.time() - began:.1f} s" if sent() >= ENTRIES else f"{sent()} sent in {LONGEST_BURST} s"
        return name, store if name == "dblock" else "", f"{idle:.1f}%", took


def gap(servers, name):
    project, sent = project_with(servers, "redis", "app.conf.beat_schedule = {'entry': {'task': 't', 'schedule': 1}}")
    with project:
        first = project.start("beat", "-S", SCHEDULERS[name])
        wait_for(sent)
        project.start("beat", "-S", SCHEDULERS[name])
        time.sleep(5)
        count = sent()
        wait_for(lambda: sent() > count)
        first.kill()
        count, last, longest = sent(), time.monotonic(), 0
        for _ in range(10):
            while sent() == count:
                if time.monotonic() - last > LONGEST_WAIT:
                    return name, f"over {LONGEST_WAIT} s"
                time.sleep(0.01)
            count, last, longest = sent(), time.monotonic(), max(longest, time.monotonic() - last)
        return name, f"{longest:.1f} s"


def main(servers):
    runs = [("stock", "redis"), ("RedBeat", "redis"), ("dblock", "redis"), ("dblock", "postgresql")]
    table("10,000 entries", ["Scheduler", "Store", "Idle CPU", "Sending all"], (crowd(servers, *run) for run in runs))
    gaps = (gap(servers, name) for name in ("RedBeat", "dblock"))
    table("A 1 s entry, after a SIGKILL of one of two beats", ["Scheduler", "Longest gap"], gaps)
