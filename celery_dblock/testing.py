"""A pytest fixture for testing locked tasks with no server and no sleep. pytest finds it by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import pytest

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks import acquiring
from celery_dblock.locks.calls import Call, Limits, Refusal
from celery_dblock.locks.lease import Holding, Lease
from celery_dblock.settings import checked
from celery_dblock.stores import connect
from celery_dblock.stores.base import Reading, Record
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.util.threads import heartbeat
from celery_dblock.util.units import LONGEST, SECOND, parse_duration

__all__ = ["LockTester", "dblock"]


class _StoppedClockBackend(MemoryBackend):
    clock_runs = False

    def __init__(self) -> None:
        super().__init__()
        self.time = super().now()

    def now(self) -> int:
        return self.time

    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | Reading:
        # Versions only grow, and a clock that fell behind them would cut the next interval short.
        self.time = max(self.time, new.version)
        return super().swap(key, version, new, earliest, max(latest, self.time))

    def sleep(self, seconds: float) -> None:
        self.time += round(seconds * SECOND)
        # In that much real time, the heartbeat would have renewed what is still running.
        for job in heartbeat.jobs():
            if isinstance(holding := getattr(job, "__self__", None), Holding):
                holding.renew()


class LockTester:
    """Controls the store that every app uses during one test. Its clock moves only when told, or when a call waits."""

    def __init__(self) -> None:
        self._backend = _StoppedClockBackend()

    def advance(self, duration: float | timedelta | str) -> None:
        """Move the store's clock forward."""
        length = checked(f"advance({duration!r})", duration, lambda value: parse_duration(value, least=0))
        self._backend.sleep(length / SECOND)

    @contextmanager
    def hold(self, task: Any, /, *args: Any, **kwargs: Any) -> Iterator[Lease]:
        """Hold the lock as a running call with these arguments would, but using up none of its interval or rate."""
        if not hasattr(task, "lock_status"):
            raise ConfigurationError(f"{task!r} takes no lock: give it base=SingletonTask or base=ThrottledTask")
        key = task._options.keys(args, kwargs)
        limits = Limits(concurrency=task._options.limits.concurrency, ttl=LONGEST)
        owner = acquiring.new_owner()
        holding = acquiring.try_once(
            connect.store_for(task.app), key, Call(limits, "drop", owner, f"held-{owner}", counts=False), task
        )
        if isinstance(holding, Refusal):
            raise acquiring.busy(key, holding)
        try:
            yield Lease(holding)
        finally:
            holding.release("result")


@pytest.fixture
def dblock() -> Iterator[LockTester]:
    """Gives every Celery app a fresh memory store, whatever its settings say."""
    tester, before = LockTester(), connect.stand_in
    connect.stand_in = tester._backend
    try:
        yield tester
    finally:
        connect.stand_in = before
