"""A refusal, round trips, a hot key, the wait after a kill, and the start of an unrelated command."""

import contextlib
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import textwrap
import time

from benchmarks.contenders import Contender
from benchmarks.report import table
from celery_dblock import LockBusy, StoreUnavailable, lock
from celery_dblock.stores.connect import store_for
from tests.support.proxy import Proxy
from tests.support.racing import app_on, race
from tests.support.servers import REAL_STORES, SQL_SERVERS

LOCKS = ["celery-once", "celery-singleton", "dblock", "dblock, lock_unique"]
REFUSED_CALLS = 250
HOT_SECONDS = 60
LONGEST_WAIT = 75


def hold(contender, number):
    contender.task.delay(number, True)
    return contender.project.wait("start", number=number)[0]["pid"]


def refusals(servers):
    def milliseconds_each(contender):
        began = time.perf_counter()
        for _ in range(REFUSED_CALLS):
            contender.task.delay("held", True)
        # The one free child reaches this call only after all the refusals.
        contender.run(1)
        return (time.perf_counter() - began) * 1000 / REFUSED_CALLS

    with contextlib.ExitStack() as stack:
        contenders = [stack.enter_context(Contender(servers, name)) for name in [*LOCKS, "unlocked, raises Ignore"]]
        times = {contender.name: [] for contender in contenders}
        for contender in contenders:
            hold(contender, "held")
        for _ in range(20):
            for contender in random.sample(contenders, len(contenders)):
                times[contender.name].append(milliseconds_each(contender))
        assert all(len(contender.project.notes("start")) == 1 for contender in contenders), "a call was not refused"
        return [(name, f"{statistics.median(rounds):.2f} ms") for name, rounds in times.items()]


def round_trips(servers, kind):
    with Proxy(servers.url(kind)) as link:
        app = app_on(
            link.url,
            **({"dblock_backend_options": {"connect_args": {"ssl_disabled": True}}} if kind == "mysql" else {}),
        )
        store_for(app).read("connect")
        link.recording = True
        for number in range(200):
            with lock(str(number % 100), app=app):
                pass
        run = len(link.requests) / 200
        with lock("held", app=app):
            link.requests.clear()
            for _ in range(200):
                with contextlib.suppress(LockBusy), lock("held", app=app):
                    pass
            return kind, f"{run:.2f}", f"{len(link.requests) / 200:.2f}"


def hot_key(servers, kind, limits):
    app = app_on(servers.url(kind))

    def contend(*_):
        admitted = refused = errors = 0
        until = time.monotonic() + HOT_SECONDS
        while time.monotonic() < until:
            try:
                with lock("hot", app=app, **limits):
                    admitted += 1
            except LockBusy:
                refused += 1
            except StoreUnavailable:
                errors += 1
        return admitted, refused, errors

    admitted, refused, errors = map(sum, zip(*race(50, contend), strict=True))
    return kind, "rate" if limits else "mutex", admitted // HOT_SECONDS, refused // HOT_SECONDS, errors


def after_kill(servers, name):
    def until_free(contender, number):
        began = time.monotonic()
        while len(contender.project.notes("start", number=number)) == 1:
            if time.monotonic() - began > LONGEST_WAIT:
                return math.inf
            contender.task.delay(number, True)
            time.sleep(0.05)
        contender.project.journal.open(number)
        return time.monotonic() - began

    def shown(seconds):
        return f"over {LONGEST_WAIT} s" if seconds == math.inf else f"{seconds:.1f} s"

    with Contender(servers, name) as contender:
        children = []
        while len(children) < 7 and math.inf not in children:
            os.kill(hold(contender, number := f"child {len(children)}"), signal.SIGKILL)
            children.append(until_free(contender, number))
            time.sleep(random.uniform(1, 3))
        hold(contender, "worker")
        contender.worker.kill()
        contender.project.start_worker(level="WARNING")
        return name, shown(statistics.median(children)), shown(max(children)), shown(until_free(contender, "worker"))


def import_time():
    # The command is loaded without its plugins, so that what remains is only what this package adds.
    script = textwrap.dedent("""
        import importlib.metadata, time
        importlib.metadata.entry_points = lambda **_: []
        import celery.bin.celery
        began = time.perf_counter()
        import celery_dblock.cli
        print(time.perf_counter() - began)
    """)
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(15))


def main(servers):
    table("Start of an unrelated celery command", ["Added"], [[f"{import_time() * 1000:.1f} ms"]])
    table("A refused call, from publish to end", ["Lock", "Time"], refusals(servers))
    table(
        "Round trips", ["Store", "A run", "A refusal"], (round_trips(servers, kind) for kind in ["redis", *SQL_SERVERS])
    )
    hot = (
        hot_key(servers, kind, limits)
        for kind in REAL_STORES
        for limits in ({}, {"concurrency": None, "rate": "1000000/m"})
    )
    table("50 processes on one key", ["Store", "Limit", "Admitted a second", "Refused a second", "Errors"], hot)
    table(
        "Until the key is free",
        ["Lock", "Child killed", "At worst", "Worker killed"],
        (after_kill(servers, name) for name in LOCKS[:3]),
    )
