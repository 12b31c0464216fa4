"""A pytest fixture for testing locked tasks with no server and no sleep. pytest finds it by itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import pytest

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks import acquiring
from celery_dblock.locks.calls import Call, Limits, Refusal
from celery_dblock.locks.lease import Lease
from celery_dblock.settings import checked
from celery_dblock.stores import connect
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.units import LONGEST, SECOND, parse_duration

__all__ = ["LockTester", "dblock"]


class _StoppedClockBackend(MemoryBackend):
    def __init__(self) -> None:
        super().__init__()
        self.time = super().now()

    def now(self) -> int:
        return self.time

    def sleep(self, seconds: float) -> None:
        self.time += round(seconds * SECOND)


class LockTester:
    """Controls the store that every app uses during one test. Its clock moves only when told, or when a call waits."""

    def __init__(self) -> None:
        self._backend = _StoppedClockBackend()

    def advance(self, duration: float | timedelta | str) -> None:
        """Move the store's clock forward."""
        self._backend.time += checked(f"advance({duration!r})", duration, lambda value: parse_duration(value, least=0))

    @contextmanager
    def hold(self, task: Any, /, *args: Any, **kwargs: Any) -> Iterator[Lease]:
        """Hold the lock as a running call with these arguments would, but using up none of its interval or rate."""
        if not hasattr(task, "lock_status"):
            raise ConfigurationError(f"{task!r} takes no lock: give it base=SingletonTask or base=ThrottledTask")
        key = task._options.keys(args, kwargs)
        limits = Limits(concurrency=task._options.limits.concurrency, ttl=LONGEST)
        owner = acquiring.new_owner()
        holding = acquiring.try_once(
            connect.store_for(task.app), key, Call(limits, "drop", owner, f"held-{owner}"), task
        )
        if isinstance(holding, Refusal):
            raise acquiring.busy(key, holding)
        try:
            yield Lease(holding)
        finally:
            holding.release(finished=True)


@pytest.fixture
def dblock() -> Iterator[LockTester]:
    """Gives every Celery app a fresh memory store, whatever its settings say."""
    tester, before = LockTester(), connect.stand_in
    connect.stand_in = tester._backend
    try:
        yield tester
    finally:
        connect.stand_in = before
