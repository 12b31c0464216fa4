"""A pytest fixture for testing locked tasks and schedules with no server and no sleep. pytest finds it by itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime, timezone
from typing import Any

import pytest
from celery import Celery
from celery.app import app_or_default

from celery_dblock.control import stand_in
from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.acquisition import acquire, as_error, random_id
from celery_dblock.locks.arguments import needs_with
from celery_dblock.locks.lease import Lease
from celery_dblock.locks.limit import Limit
from celery_dblock.locks.needs import Needs, parse_limits
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.policy.model import Attempt, Limits, Outcome
from celery_dblock.policy.record import KEEP_EXPIRED_LEASE
from celery_dblock.settings import checked
from celery_dblock.stores import connect
from celery_dblock.stores.base import Reading, Record
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.tasks.options import options_of
from celery_dblock.util.text import shorten
from celery_dblock.util.threads import heartbeat
from celery_dblock.util.times import parse_time
from celery_dblock.util.units import LONGEST, SECOND, Duration, brief, parse_duration
from celery_dblock.worker.stand_in import SentCall, StandInWorker

__all__ = ["LockTester", "SentCall", "dblock"]


class _StoppedClockBackend(MemoryBackend):
    clock_runs = False

    def __init__(self) -> None:
        super().__init__()
        self.time = super().now()

    def now(self) -> int:
        return self.time

    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | Reading:
        # Each write's version is a microsecond later. The clock must keep up, or the next interval would end early.
        self.time = max(self.time, new.version)
        return super().swap(key, version, new, earliest, max(latest, self.time))

    def sleep(self, seconds: float) -> None:
        until = self.time + round(seconds * SECOND)
        # If that much real time had passed, the heartbeat would have renewed the leases of running calls.
        owners = (getattr(job, "__self__", None) for job in heartbeat.jobs())
        keepers = [owner for owner in owners if isinstance(owner, LeaseKeeper)]
        while self.time < until:
            self.time = min(until, self.time + KEEP_EXPIRED_LEASE) if keepers else until
            keepers = [keeper for keeper in keepers if keeper.renew()]


class LockTester:
    """Controls the store that every app uses during one test. The `dblock` fixture gives you one.

    The store's clock moves only when you advance it, or when a call waits.

    Example::

        def test_a_second_call_is_dropped(dblock: LockTester):
            with dblock.hold(sync, "acme"):
                assert sync.apply(["acme"]).state == "REVOKED"
    """

    def __init__(self) -> None:
        self._backend = _StoppedClockBackend()
        self._worker = StandInWorker()
        self._began = self._backend.time
        self._asked_at: dict[Celery, int] = {}

    def send(self, task: Any, /, *args: Any, **kwargs: Any) -> SentCall:
        """Handle a call as a worker would. If it must wait, it is parked, and runs during a later `advance`.

        Args:
            task: A locked task.
            args, kwargs: The arguments of the call.

        Example::

            call = dblock.send(sync, "acme")
            assert not call.has_waited and call.get() == "acme"
        """
        return self._worker.send(_locked(task), args, kwargs)

    def advance(self, duration: Duration | datetime) -> None:
        """Move the store's clock forward, and run each call from `send` at the moment when its turn comes.

        Args:
            duration: Seconds, a timedelta, or text such as "10m". Or a datetime to move it to, in UTC unless it says.

        Example::

            dblock.advance("10m")
        """
        until = checked(f"advance({brief(duration)})", duration, self._parse_end)
        while (due := self._worker.run_due_calls()) is not None and due <= until:
            self._backend.sleep(max(due - self._backend.time, 1) / SECOND)
        self._backend.sleep(max(until - self._backend.time, 0) / SECOND)

    def due_entries(self, app: Celery | None = None) -> list[str]:
        """Return an entry's name for each slot that a beat would have sent, the earliest first. Nothing is sent.

        Each call goes on from the one before, and the first from the start of the test. A deleted entry has no slots.

        Args:
            app: The app whose entries to look at, of every source. The default is the current app.

        Example::

            Schedules(app).save("report-42", "tasks.report", "@hourly")
            dblock.advance("2h")
            assert dblock.due_entries(app).count("report-42") == 2
        """
        app, now = app_or_default(app), self._backend.time
        since, self._asked_at[app] = self._asked_at.get(app, self._began), now
        return stand_in.due_entries(app, self._began, since, now)

    def _parse_end(self, value: object) -> int:
        if not isinstance(value, datetime):
            return self._backend.time + parse_duration(value, least=0)
        if (until := parse_time(value, timezone.utc)) < self._backend.time:
            raise ValueError("the clock is past that time, and cannot go back")
        return until

    @contextmanager
    def hold(self, task: Any, /, *args: Any, **kwargs: Any) -> Iterator[Lease]:
        """Hold a lock as a running call would, but without using up its interval or rate, and whatever is paused.

        Args:
            task: A locked task, whose shared limits are held too. Or a lock's name, or a `Limit`, which are for the
                current app's namespace.
            args, kwargs: The arguments of the call, from which its keys are made. A `Limit` takes them by name.

        Example::

            with dblock.hold(sync, "acme"):
                assert sync.lock_status("acme").holders
        """
        if isinstance(task, str | Limit | list | tuple):
            app, sender, needs = app_or_default(), None, _needs_of_lock(task, args, kwargs)
        else:
            app, sender, needs = task.app, task, options_of(_locked(task)).needs(args, kwargs)
        store, task_id = connect.store_for(app), f"held-{random_id()}"
        others = tuple((key, _for_holding(limits)) for key, limits in needs.others)
        attempt = Attempt(
            _for_holding(needs.limits),
            "drop",
            task_id,
            task_id,
            counts_as_start=False,
            others=others,
            has_own_key=False,
        )
        if not isinstance(answer := acquire(store, needs.key, attempt, sender), LeaseKeeper):
            raise as_error(needs.key, answer)
        try:
            yield Lease(answer, needs)
        finally:
            answer.release(Outcome.RESULT)


def _needs_of_lock(lock: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Needs:
    if args or (kwargs and isinstance(lock, str)):
        raise ConfigurationError("hold() takes a name alone, and the arguments for a Limit by keyword")
    if isinstance(lock, str):
        return Needs(shorten(lock), Limits())
    # No rate is charged, so the arguments for its cost need not be given.
    limits = checked("hold(): the first argument", lock, parse_limits)
    return needs_with(
        [each if each.rate is None else replace(each, rate=1, cost=0) for each in limits], kwargs, Limits()
    )


def _for_holding(limits: Limits) -> Limits:
    return Limits(concurrency=limits.concurrency, weight=limits.weight, ttl=LONGEST)


def _locked(task: Any) -> Any:
    if not hasattr(task, "lock_status"):
        raise ConfigurationError(f"{task!r} takes no lock: give it base=SingletonTask or base=ThrottledTask")
    # What ``@app.task`` returns is a proxy, but its methods are bound to the task itself.
    return task.lock_status.__self__


@pytest.fixture
def dblock() -> Iterator[LockTester]:
    """Give every Celery app a fresh memory store for one test, whatever its settings say, and yield a `LockTester`.

    Example::

        def test_it_runs(dblock):
            assert sync.apply(["acme"]).state == "SUCCESS"
    """
    tester, before = LockTester(), connect.test_backend
    connect.test_backend = tester._backend
    try:
        yield tester
    finally:
        connect.test_backend = before
