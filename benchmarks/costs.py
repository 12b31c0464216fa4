"""A refusal, round trips, the wait after a kill, and the start of an unrelated command."""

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
from concurrent.futures import ThreadPoolExecutor

from benchmarks.contenders import Contender
from benchmarks.report import table
from celery_dblock import LockBusy, lock
from celery_dblock.stores.connect import store_for
from tests.support.proxy import Proxy
from tests.support.racing import app_on
from tests.support.servers import SQL_SERVERS

LOCKS = ["celery-once", "celery-singleton", "dblock", "dblock, lock_unique"]
CALLS, ROUNDS = 250, 20
LONGEST_WAIT = 75


def hold(contender, number):
    contender.task.delay(number, True)
    return contender.project.wait("start", number=number)[0]["pid"]


def refusals(servers):
    """Calls that are refused, and empty ones that run. Both kinds have one free child, since the other holds a key."""

    def refuse(contender):
        for _ in range(CALLS):
            contender.task.delay("held", True)
        # The free child reaches this call only after all the refusals.
        contender.run(1)

    with contextlib.ExitStack() as stack:
        names = ["unlocked", "unlocked, raises Ignore", *LOCKS]
        contenders = {name: stack.enter_context(Contender(servers, name)) for name in names}
        kinds = [(name, "refused", refuse) for name in names[1:]]
        kinds += [(name, "runs", lambda contender: contender.run(CALLS)) for name in ("unlocked", "dblock")]
        times, used = {kind: [] for kind in kinds}, dict.fromkeys(kinds, 0)
        for contender in contenders.values():
            hold(contender, "held")
        for _ in range(ROUNDS):
            for kind in random.sample(kinds, len(kinds)):
                contender = contenders[kind[0]]
                before, began = contender.processor_time, time.perf_counter()
                kind[2](contender)
                times[kind].append((time.perf_counter() - began) / CALLS)
                used[kind] += (contender.processor_time - before) / CALLS / ROUNDS
        assert all(len(each.project.notes("start")) == 1 for each in contenders.values()), "a call was not refused"
    for kind in kinds:
        yield *kind[:2], f"{statistics.median(times[kind]) * 1000:.2f} ms", f"{used[kind] * 1000:.2f} ms"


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
    table("A refused call and an empty one", ["Lock", "Call", "Publish to end", "Worker's time"], refusals(servers))
    table(
        "Round trips", ["Store", "A run", "A refusal"], (round_trips(servers, kind) for kind in ["redis", *SQL_SERVERS])
    )
    # These run side by side, since they mostly sleep.
    with ThreadPoolExecutor() as threads:
        waits = threads.map(lambda name: after_kill(servers, name), LOCKS[:3])
        table("Until the key is free", ["Lock", "Child killed", "At worst", "Worker killed"], waits)
