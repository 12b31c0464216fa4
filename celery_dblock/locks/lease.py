"""A holder's side of a lock: it keeps the lease alive, knows when it is lost, and gives it back."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from celery_dblock import signals
from celery_dblock.errors import LeaseLost, StoreUnavailable
from celery_dblock.locks import holders
from celery_dblock.locks.calls import Grant
from celery_dblock.locks.state import LINGER, PREFIX, LockState, change_lock
from celery_dblock.stores.base import Record
from celery_dblock.stores.store import CLOCK_ERROR, Store
from celery_dblock.util import jitter
from celery_dblock.util.threads import Bell, chores, heartbeat
from celery_dblock.util.units import SECOND

_KEEP_TRYING = 300.0
_A_MOMENT = 0.5


class Lease:
    """The right to run. A run without a lock has one too, whose token is None and which is never lost."""

    __slots__ = ("_holding",)

    def __init__(self, holding: "Holding | None") -> None:
        self._holding = holding

    @property
    def token(self) -> int | None:
        """A fencing number, which only grows for one key."""
        return self._holding.holder.token if self._holding else None

    @property
    def lost(self) -> bool:
        """Whether the lock is someone else's, or may be. If the lease has lapsed, this first tries to renew it."""
        return self._holding is not None and not self._holding.stands()

    def check(self) -> None:
        """Raise `LeaseLost` if the lease is lost."""
        if self._holding is not None and self.lost:
            raise LeaseLost(f"The lease on {self._holding.key} is lost: another run may hold the lock")


class Holding:
    """Renews a lease at a third of its length."""

    _alive = False
    _released = False
    _ousted = False

    def __init__(
        self, store: Store, key: str, grant: Grant, record: Record, asked: float, ttl: int, sender: Any
    ) -> None:
        self.key = key
        self.holder, self._recorded = grant
        self._store = store
        self._record = record
        self._ttl = ttl
        self._sender = sender
        self._began = asked
        # Counted from before the store was asked, since its clock may have been read before a long wait.
        self._confirmed = asked

    def keep_alive(self) -> None:
        if self._alive:
            return
        self._alive = True
        if self._recorded:
            heartbeat.set(self._beat, self._confirmed + self._ttl / SECOND / 3)
        if signals.lock_acquired.receivers:
            self._announce(signals.lock_acquired)

    def stands(self) -> bool:
        if self._ousted or self._released or not self._lapsed():
            return not self._ousted
        self.renew()
        return not (self._ousted or self._lapsed())

    def release(self, outcome: holders.Outcome) -> None:
        """Give the lock back. If the store does not answer, go on trying in the background."""
        if self._released:
            return
        self._released = True
        heartbeat.cancel(self._beat)
        if self._recorded:
            try:
                rule = LockState.rule(holders.hand_back, self.holder, outcome)
                if not self._store.update(PREFIX + self.key, rule, self._record)[0]:
                    self._lose()
            except BaseException as error:
                change_later(self._store, self.key, holders.release, self.holder.owner, outcome)
                if not isinstance(error, StoreUnavailable):
                    raise
        if signals.lock_released.receivers:
            self._announce(signals.lock_released, held=time.monotonic() - self._began)

    def _lapsed(self) -> bool:
        return self._recorded and (time.monotonic() - self._confirmed) * SECOND > self._ttl - CLOCK_ERROR

    def _beat(self) -> None:
        third = self._ttl / SECOND / 3
        renewed = False
        try:
            renewed = self.renew()
        finally:
            if not (self._released or self._ousted):
                due = self._confirmed + third if renewed else time.monotonic() + jitter.around(min(third / 4, 1))
                heartbeat.set(self._beat, due)

    def renew(self) -> bool:
        asked = time.monotonic()
        # By now the store has forgotten whether anybody took over.
        if (asked - self._confirmed) * SECOND > self._ttl + LINGER:
            self._lose()
            return False
        with contextlib.suppress(StoreUnavailable):
            timeout = max(self._ttl / SECOND / 3, 0.5)
            stands, self._record = self._store.update(PREFIX + self.key, LockState.rule(self._extend), timeout=timeout)
            if stands:
                self._confirmed = max(self._confirmed, asked)
            elif not self._released:
                self._lose()
            return stands
        return False

    def _extend(self, state: LockState, now: int) -> bool:
        # Asked on each try, so that a renewal that loses the race with the release cannot bring the lease back.
        return not self._released and holders.renew(state, now, self.holder, self._ttl)

    def _lose(self) -> None:
        if not self._ousted:
            self._ousted = True
            self._announce(signals.lock_lost)

    def _announce(self, signal: Any, **more: float) -> None:
        signal.send(self._sender, key=self.key, task_id=self.holder.task_id, token=self.holder.token, **more)


def change_later(store: Store, key: str, change: Callable[..., object], *arguments: Any) -> Callable[[], bool]:
    """Tidy a lock in the background, for a few minutes if need be. After that, expiry does it.

    Returns a function that waits a moment for it to be done.
    """
    done = Bell()
    give_up = time.monotonic() + _KEEP_TRYING

    def job() -> None:
        if time.monotonic() > give_up:
            return
        try:
            change_lock(store, key, change, *arguments)
            done.ring()
        except StoreUnavailable:
            chores.set(job, time.monotonic() + jitter.around(0.5))

    chores.set(job, time.monotonic())
    return lambda: done.wait(_A_MOMENT)
