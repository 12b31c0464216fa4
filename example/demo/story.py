"""What the demo does to its cluster, step by step."""

import os
import signal
import time
import uuid
from datetime import datetime

from celery_dblock import Locks
from example.demo import journal, report

_PATIENCE = 60
_BACKLOG = 60


class Story:
    def __init__(self, cluster, console, interrupted):
        from example import tasks

        self.tasks, self.cluster, self.console = tasks, cluster, console
        self.interrupted = interrupted
        self.triggers = 0

    def notes(self, event, task):
        return report.of(journal.read(self.cluster.folder), event, task)

    def until(self, condition, storm=True):
        """Wait, and meanwhile trigger rebuild_index ten times a second."""
        deadline = time.monotonic() + _PATIENCE
        while not (found := condition()):
            if self.interrupted.is_set():
                raise KeyboardInterrupt
            if time.monotonic() > deadline:
                raise RuntimeError(f"nothing happened for {_PATIENCE} s")
            if storm:
                self.tasks.rebuild_index.delay()
                self.triggers += 1
            time.sleep(0.1)
        return found

    def start(self):
        # This makes a wrong URL fail at once, and an embedded broker create its tables before anybody can race to.
        self.tasks.rebuild_index.lock_status()
        with self.tasks.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=1)
            self.tasks.app.amqp.default_queue(connection.default_channel).declare()
        self.console.print("Starting two workers and three beats")
        for name in ("worker1", "worker2"):
            quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
            self.cluster.start(name, "worker", "-c", "2", "-n", f"{name}@demo", "-I", journal.__name__, *quiet)
        self.until(lambda: all(self.cluster.has_said(name, " ready.") for name in ("worker1", "worker2")), storm=False)
        for name in ("beat1", "beat2", "beat3"):
            self.cluster.start(name, "beat")
        self.until(lambda: all(self.cluster.has_said(f"beat{n}", "celery-dblock uses") for n in "123"), storm=False)

    def play(self):
        backlog = self._send("bigcorp", _BACKLOG)
        self.until(lambda: backlog <= self._ids("parked") | self._ids("served"), storm=False)

        self.console.print("Triggering rebuild_index ten times a second")
        few = self._send("acme", 4)
        self.until(lambda: len(self.notes("billed", "bill")) >= 2)

        self.console.print("Killing a beat")
        self.cluster.kill("beat1")
        journal.note("killed", self.cluster.folder, task="beat")
        enough_bills = max(len(self.notes("billed", "bill")) + 2, 7)

        self.console.print("Killing the process that runs export")
        self.tasks.export.delay("acme", seconds=600)
        [run] = self.until(lambda: self.notes("started", "export"))
        self.tasks.export.delay("acme")
        self.until(lambda: self.notes("dropped", "export"))
        os.kill(run["pid"], signal.SIGKILL)
        journal.note("killed", self.cluster.folder, task="export", id=run["id"])
        self.until(lambda: not self.tasks.export.lock_status("acme").holders)
        self.tasks.export.delay("acme")

        few |= self._send("solo", 2)
        self.until(lambda: few <= self._ids("served"))
        self.until(lambda: self.notes("ended", "export") and len(self.notes("billed", "bill")) >= enough_bills)
        self.until(lambda: len(self.notes("started", "rebuild_index")) >= 2)

        self.console.print("Waiting for the queue to empty")
        self.until(self._all_is_done, storm=False)
        self.console.print(f"Purging the {Locks(self.tasks.app).purge('llm')} calls of bigcorp that still wait")

    def _send(self, tenant, count):
        """Send a tenant's calls, and return their ids."""
        self.console.print(f"Sending {count} calls of summarize for {tenant}")
        ids = [str(uuid.uuid4()) for _ in range(count)]
        for task_id in ids:
            journal.note("sent", self.cluster.folder, task="summarize", id=task_id, tenant=tenant)
            self.tasks.summarize.apply_async([tenant], task_id=task_id)
        return set(ids)

    def _ids(self, event):
        return {note["id"] for note in self.notes(event, "summarize")}

    def _all_is_done(self):
        calls = len(self.notes("ended", "rebuild_index") + self.notes("dropped", "rebuild_index"))
        slots = sorted(datetime.fromisoformat(note["slot"]).timestamp() for note in self.notes("billed", "bill"))
        return calls >= self.triggers and round(slots[-1] - slots[0]) <= 2 * (len(slots) - 1)
