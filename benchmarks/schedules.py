"""100,000 stored entries beside RedBeat's, and how soon three beats follow a change."""

import itertools
import random
import statistics
import subprocess
import sys
import time
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

import psutil
from celery.schedules import crontab
from redbeat import RedBeatSchedulerEntry

from benchmarks.beat import SCHEDULERS, project_with
from benchmarks.report import table
from celery_dblock import Schedules
from tests.support.commands import run
from tests.support.processes import wait_for
from tests.support.project import Project, job

FEW, MANY, SAVES, IDLE, ROUNDS = 1000, 100_000, 1000, 60, 5
PLACES = {
    "Africa": "Cairo Lagos Nairobi",
    "America": "Chicago Denver Los_Angeles New_York Santiago Sao_Paulo St_Johns",
    "Asia": "Dubai Kathmandu Kolkata Shanghai Tokyo",
    "Australia": "Lord_Howe Sydney",
    "Europe": "London Paris",
    "Pacific": "Auckland",
}
ZONES = [f"{region}/{city}" for region, cities in PLACES.items() for city in cities.split()]


def save(scheduler, app, number, shift=0):
    """Each entry is daily, and is due between 4 and 20 hours from now. RedBeat has only the app's zone."""
    zone = ZONES[number % len(ZONES)] if scheduler == "dblock" else "UTC"
    due = datetime.now(ZoneInfo(zone)) + timedelta(hours=4, minutes=(number + shift) % 960)
    name = f"report-{number}"
    if scheduler == "dblock":
        Schedules(app).save(name, "report", f"{due.minute} {due.hour} * * *", args=[number], timezone=zone)
    else:
        entry = RedBeatSchedulerEntry(name, "report", crontab(due.minute, due.hour), args=[number], app=app)
        entry.save()


def time_saves(scheduler, apps):
    """Change the schedules of existing entries, taking turns between the two stores."""
    times = [[] for _ in apps]
    for number, (app, own) in itertools.product(range(SAVES), zip(apps, times, strict=True)):
        began = time.perf_counter()
        save(scheduler, app, number % FEW, shift=77)
        own.append(time.perf_counter() - began)
    return [statistics.median(each) for each in times]


def time_to_first_line(project, *arguments):
    began, command = time.monotonic(), [sys.executable, "-m", "celery", "-A", project.name, "dblock", *arguments]
    with subprocess.Popen(command, env=project.env, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        took = time.monotonic() - began
        process.kill()
    return took


def crowd(servers, scheduler, store):
    (small, _), (large, sent) = (project_with(servers, store, "") for _ in range(2))
    with small, large:
        for project, count in ((small, FEW), (large, MANY)):
            for number in range(count):
                save(scheduler, project.app, number)
        few, many = time_saves(scheduler, [small.app, large.app])
        listing = (
            statistics.median(time_to_first_line(large, "schedule") for _ in range(3))
            if scheduler == "dblock"
            else None
        )
        beat = psutil.Process(large.start("beat", "-S", SCHEDULERS[scheduler]).pid)
        time.sleep(10)
        idle, memory = beat.cpu_percent(interval=IDLE), beat.memory_info().rss / 2**20
        assert sent() == 0
        in_redis = (
            f"{servers['redis'].client().info('memory')['used_memory'] / 2**20:.0f} MiB" if store == "redis" else ""
        )
        if store == "redis":
            servers["redis"].client().flushall()
    saves = f"{few * 1000:.2f} ms", f"{many * 1000:.2f} ms", f"{many / few:.2f}"
    return (
        scheduler,
        store,
        f"{idle:.2f}%",
        f"{memory:.0f} MiB",
        in_redis,
        *saves,
        f"{listing:.2f} s" if listing else "",
    )


def changes(servers, store):
    """Time from the command's return to the first run that shows it, or to the last that does not."""
    with Project(job(base=None), servers.url(store), servers.url("redis")) as p:
        schedules, longest = Schedules(p.app), dict.fromkeys(["save", "change", "pause", "resume", "delete"], 0)
        p.worker()
        beats = p.beats(3)

        def until_first(name, key, command):
            command()
            done = time.monotonic()
            wait_for(lambda: any(note["at"] > done for note in p.notes("start", key=key)))
            took = min(note["at"] for note in p.notes("start", key=key) if note["at"] > done) - done
            longest[name] = max(longest[name], took)

        def until_last(name, key, command):
            command()
            done = time.monotonic()
            time.sleep(3)
            longest[name] = max(longest[name], p.notes("start", key=key)[-1]["at"] - done)

        def play(name, first, second):
            until_first("save", first, lambda: schedules.save(name, "job", 0.1, args=[first]))
            schedules.save(name, "job", "@yearly")
            time.sleep(random.uniform(1, 2))
            until_first("change", second, lambda: schedules.save(name, "job", 0.1, args=[second]))
            until_last("pause", second, lambda: schedules.pause(name))
            until_first("resume", second, lambda: schedules.resume(name))
            until_last("delete", second, lambda: schedules.delete(name))

        for turn in range(ROUNDS):
            play(f"entry {turn}", f"first {turn}", f"second {turn}")

        schedules.save("entry", "job", "@yearly")
        assert run(p.app, "health").exit_code == 0
        for beat in beats:
            beat.kill()
        killed = time.monotonic()
        wait_for(lambda: run(p.app, "health").exit_code)
        return store, *(f"{seconds:.2f} s" for seconds in longest.values()), f"{time.monotonic() - killed:.0f} s"


def main(servers):
    headings = ["Store", "Save", "Change", "Pause", "Resume", "Delete", "health misses the beats"]
    table(f"The longest of {ROUNDS} times to take effect", headings, (changes(servers, s) for s in ("redis", "mysql")))
    runs = [("RedBeat", "redis"), ("dblock", "redis"), ("dblock", "mysql"), ("dblock", "postgresql")]
    headings = [
        "Scheduler",
        "Store",
        "Idle CPU",
        "Beat",
        "Redis",
        f"Save at {FEW:,}",
        f"at {MANY:,}",
        "Ratio",
        "First line",
    ]
    table(f"{MANY:,} entries", headings, (crowd(servers, *each) for each in runs))
