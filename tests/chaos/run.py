"""Sends calls and inflicts faults side by side, and then lets the system come to rest."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

from celery_dblock import Locks, Schedules
from tests.chaos import app
from tests.chaos.checker import History, lost_slots
from tests.chaos.edits import edit_entries
from tests.chaos.faults import Faults
from tests.support.clocks import Clock
from tests.support.project import Project, in_processes
from tests.support.proxy import Proxy
from tests.support.servers import KINDS

_LONGEST_STANDSTILL = 150
"""A long run ends with a backlog that takes minutes to drain. Give up only when no call has ended for so long."""


def run(servers, kind, seconds, seed, broken=None):
    """`broken` is source that breaks the library in the workers and beats. They are then spared all faults."""
    with contextlib.ExitStack() as stack:
        server = KINDS[kind]()
        # SQLite has no clock but its host's.
        clock = None if kind == "sqlite" else Clock(server)
        url = stack.enter_context(server).new_url()
        link = None if kind == "sqlite" else stack.enter_context(Proxy(url))
        settings = {"task_acks_late": True, "task_reject_on_worker_lost": True, "dblock_ttl": app.TTL}
        settings |= {"dblock_max_delay": 5, "worker_lost_wait": 1, "dblock_wait_in": "store"}
        if kind == "mysql":
            settings["dblock_backend_options"] = {"connect_args": {"ssl_disabled": True}}
        source = app.SOURCE + (in_processes(broken) if broken else "")
        places = (link.url if link else url, servers.url("rabbitmq"), servers.url("redis"))
        project = stack.enter_context(Project(source, *places, **settings))
        project.app.finalize()
        history = History([])
        faults = Faults(project, server, link, clock, history, random.Random(seed))

        until = time.monotonic() + seconds
        with ThreadPoolExecutor() as threads:
            sending = threads.submit(_send_calls, faults, random.Random(seed), until)
            editing = threads.submit(edit_entries, project.app, history, random.Random(seed), until)
            faults.relay()
            faults.steer()
            while time.monotonic() < until and not broken:
                for fault in faults.random.sample(faults.all, len(faults.all)):
                    if time.monotonic() < until:
                        fault()
                        history.faults.append(fault.__name__)
                        time.sleep(faults.random.uniform(0.5, 3))
            sending.result()
            editing.result()
        _come_to_rest(project, history)
        processes = faults.workers + faults.others + faults.beats
        history.exited = [process.log[-3000:] for process in processes if not process.is_alive]
        return history


def _send_calls(faults, generator, until):
    # However short the run is, each kind of limit must be put to the test.
    for name in ["mutex"] * 4 + ["spaced"] * 4 + ["paced"] * 8:
        faults.send(name, 0, 0.3, False)
    while time.monotonic() < until:
        name = generator.choice([name for name in app.LIMITS if name not in ("crowded", "relay")] + app.SHARERS)
        # A few runs outlast their lease, or their soft time limit.
        long = app.SOFT_TIME_LIMIT * 1.5 if name == "hurried" else app.TTL * 1.5
        seconds = long if generator.random() < 0.02 else generator.uniform(0.02, 0.3)
        arguments = [
            generator.randrange(2) if name in ("mutex", "merged", "ordered") else 0,
            seconds,
            generator.random() < 0.1,
        ]
        if name == "charge":
            arguments[0] = len(faults.history.sent) // 40
        for _ in range(generator.choice([1, 1, 1, 6])):
            if name in app.SHARERS:
                faults.send(
                    name, generator.randrange(30), *arguments[1:], generator.randint(1, 5), generator.random() < 0.05
                )
                continue
            faults.send_in_order(*arguments) if name == "ordered" else faults.send(name, *arguments)
        time.sleep(generator.uniform(0, 0.6))


def _come_to_rest(project, history):
    deadline, states = time.monotonic() + _LONGEST_STANDSTILL, {}
    history.unfinished = list(history.sent)
    while True:
        states |= {call: project.app.backend.get_state(call) for call in history.unfinished}
        unfinished = [call for call in history.unfinished if states[call] not in ("SUCCESS", "REVOKED", "FAILURE")]
        if len(unfinished) < len(history.unfinished):
            deadline = time.monotonic() + _LONGEST_STANDSTILL
        history.unfinished = unfinished
        history.notes = project.journal.read()
        history.entries_left = [entry.name for entry in Schedules(project.app).list("once")]
        if time.monotonic() > deadline or not (history.unfinished or history.entries_left or lost_slots(history)):
            break
        time.sleep(0.5)
    lines = project.logs.splitlines() if history.unfinished else []
    history.unfinished = [
        (call, states[call], [line for line in lines if call in line][-12:]) for call in history.unfinished
    ]
    history.failed = [repr(project.app.AsyncResult(call).result) for call in states if states[call] == "FAILURE"]
    history.left_behind = [lock.key for lock in Locks(project.app).list() if lock.waiting]
    history.dropped = [call for call in states if states[call] == "REVOKED"]
