"""Schedulers that share a store in this process, on clocks that move only when a test lets time pass."""

import contextlib
import sys
import time
from datetime import datetime
from types import SimpleNamespace

from celery.signals import before_task_publish

from celery_dblock.beat import Scheduler
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.util.units import DAY, MILLISECOND, SECOND, to_datetime

MIDNIGHT = 20_000 * DAY
"""The start of Friday 4 October 2024, in UTC."""

_ON_THIS_CLOCK = ("celery_dblock.beat.", "celery_dblock.stores.store", "celery_dblock.stores.presence")


class Replicas(contextlib.ExitStack):
    def __init__(self, app, monkeypatch):
        super().__init__()
        self.app, self.sent, self.wakes = app, [], {}
        self.elapsed = 0
        self.store_error = 0
        """How far the store's clock is from the true time."""
        app.conf.update(result_expires=None)
        monkeypatch.setattr(store_for(app).backend, "now", lambda: MIDNIGHT + self.elapsed + self.store_error)
        monkeypatch.setattr(MemoryBackend, "now", lambda _: MIDNIGHT + self.elapsed)
        # The store's deadlines must still lie ahead on the real clock.
        origin = (round(time.monotonic()) + 3600) * SECOND
        clock = SimpleNamespace(
            monotonic=lambda: (origin + self.elapsed) / SECOND,
            monotonic_ns=lambda: (origin + self.elapsed) * 1000,
            sleep=lambda seconds: None,
        )
        for name, module in list(sys.modules.items()):
            if name.startswith(_ON_THIS_CLOCK) and hasattr(module, "time"):
                monkeypatch.setattr(module, "time", clock)
        before_task_publish.connect(self._on_publish)
        self.callback(before_task_publish.disconnect, self._on_publish)

    def host_clock(self, skew=0):
        """A schedule's ``nowfun``. Each reading takes a moment, as a real one does."""

        def now():
            self.elapsed += 50
            return to_datetime(MIDNIGHT + self.elapsed + round(skew * SECOND))

        return now

    def start(self, schedule, kind=Scheduler, **fields):
        self.app.conf.beat_schedule = {"entry": {"task": "job", "schedule": schedule, **fields}}
        return self.add(kind)

    def add(self, kind=Scheduler):
        scheduler = kind(self.app)
        self.callback(scheduler.close)
        self.wakes[scheduler] = self.elapsed
        self.run(0.002)
        return scheduler

    def kill(self, scheduler):
        del self.wakes[scheduler]

    def run(self, seconds):
        end = self.elapsed + round(seconds * SECOND)
        for _ in range(100_000):
            scheduler = min(self.wakes, key=self.wakes.get, default=None)
            if scheduler is None or self.wakes[scheduler] > end:
                self.elapsed = max(self.elapsed, end)
                return
            self.elapsed = max(self.elapsed, self.wakes[scheduler])
            sleep = round(scheduler.tick() * SECOND)
            self.wakes[scheduler] = self.elapsed + max(sleep, MILLISECOND)
        raise AssertionError("the schedulers never rest")

    @property
    def times(self):
        """When each message was published, in whole seconds from the start."""
        return [message.at // SECOND for message in self.sent]

    @property
    def slots(self):
        slots = (datetime.fromisoformat(message.headers["dblock_slot"]) for message in self.sent)
        return [round((slot - to_datetime(MIDNIGHT)).total_seconds()) for slot in slots]

    def _on_publish(self, headers, body, **_):
        self.sent.append(SimpleNamespace(at=self.elapsed, headers=dict(headers), args=body[0]))
