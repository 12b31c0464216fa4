"""Reads and changes a lock's record in the store.

A lock's time never goes back, because it is also the fencing token. If the store's clock steps back, the record notes
by how much it is now ahead, and its time flows on from there. That *skew* lasts until the record is empty.
"""

import os
import time
from collections.abc import Callable
from datetime import datetime
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks import alarms, shortcuts
from celery_dblock.policy.charges import Adjustment
from celery_dblock.policy.record import PARTS, LockRecord, Waiter
from celery_dblock.stores.base import CLOCK_STEP, Record
from celery_dblock.stores.edits import Shortcut
from celery_dblock.stores.rules import Data, Rule, as_rule
from celery_dblock.stores.store import Store
from celery_dblock.stores.watch import Watch
from celery_dblock.util import jitter
from celery_dblock.util.threads import NativeEvent, background_jobs
from celery_dblock.util.units import to_datetime

T = TypeVar("T")
P = ParamSpec("P")
Change = Callable[Concatenate[LockRecord, int, P], T]

PREFIX = "lock:"
_SKEW = "skew"
_KEEP_TRYING = 300.0


class Snapshot(NamedTuple):
    """A lock's record and its time when it was read."""

    record: LockRecord
    now: int

    @classmethod
    def of(cls, data: Data, clock: int) -> "Snapshot":
        now = clock + data.get(_SKEW, 0)
        return cls(LockRecord(data, now), now)

    def date(self, moment: int) -> datetime:
        """Convert one of the record's times to the store's clock, for people to read."""
        return to_datetime(moment - self.record.skew)


def read_lock(store: Store, key: str, watch: Watch | None = None) -> Snapshot:
    return Snapshot.of(*store.read(PREFIX + key, watch))


def update_lock(
    store: Store,
    key: str,
    rule: Rule[T],
    known: Record | None = None,
    timeout: float | None = None,
    watch: Watch | None = None,
    shortcut: Shortcut[T] | None = None,
) -> tuple[T, Record]:
    """Do as `Store.update` does, with the lock's own time. That time becomes the version of the write.

    If the rule has begun the turn of a lane, this wakes the lane.
    """
    # These are kept from every run of the rule. If the reply to its write is lost, the next run sees no change.
    to_wake: set[tuple[str, str]] = set()
    runs = 0

    def revision(data: Data, stored: Record, clock: int) -> tuple[T, Data | None, int, int]:
        nonlocal runs
        runs, skew = runs + 1, data.pop(_SKEW, 0)
        if skew and stored.expires <= clock + skew:
            data, skew = {}, 0
        now = max(clock + skew, stored.version + 1)
        if has_stepped := now > clock + skew + CLOCK_STEP:
            skew = now - clock
        result, changed, expires = rule({**data, _SKEW: skew} if skew else data, now)
        if has_stepped and changed is None and data:
            # Write the skew down even for a refusal, or the lock's time would stand still until the clock caught up.
            changed, expires = data, stored.expires
        if changed and "lanes" in changed:
            to_wake.update(_with_turns(changed) - _with_turns(data))
        if changed and not PARTS.issuperset(changed):
            # Only the later release that wrote the unknown part knows how long that must last.
            expires = max(expires, stored.expires)
        if changed and not skew and store.backend.makes_edits and shortcuts.is_busy(changed, stored, now, runs > 1):
            changed, expires = shortcuts.opened(changed, expires, now)
        return result, {**changed, _SKEW: skew} if changed and skew else changed, expires, now

    outcome = store.revise(PREFIX + key, revision, known, timeout, watch, shortcut)
    for route, lane in to_wake:
        alarms.wake(store, route, lane)
    return outcome


def _with_turns(data: Data) -> set[tuple[str, str]]:
    waiters = (Waiter(*each) for each in data.get("lanes", ()))
    return {(waiter.route, waiter.lane) for waiter in waiters if waiter.route and waiter.turn_ends}


def change_lock(store: Store, key: str, change: Change[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Apply ``change(record, now, *args)`` to the lock atomically, and return its result."""
    return update_lock(store, key, as_rule(LockRecord, change, *args, **kwargs))[0]


def adjusting(
    change: Callable[Concatenate[LockRecord, int, Adjustment, P], T], *args: P.args, **kwargs: P.kwargs
) -> Callable[[LockRecord, int], T]:
    """Give a change of `policy.charges` the same `Adjustment`, however often it is tried."""
    adjustment: Adjustment | None = None

    def adjust(record: LockRecord, now: int) -> T:
        nonlocal adjustment
        adjustment = adjustment or Adjustment(os.urandom(6).hex(), now)
        return change(record, now, adjustment, *args, **kwargs)

    return adjust


def change_soon(store: Store, key: str, change: Change[P, object], *args: P.args, **kwargs: P.kwargs) -> None:
    """Change the lock now or, if the store does not answer, in the background."""
    try:
        change_lock(store, key, change, *args, **kwargs)
    except StoreUnavailable:
        change_later(store, key, change, *args, **kwargs)


def change_later(store: Store, key: str, change: Change[P, object], *args: P.args, **kwargs: P.kwargs) -> NativeEvent:
    """Change the lock in the background, as `keep_trying` does."""
    return keep_trying(lambda: change_lock(store, key, change, *args, **kwargs))


def keep_trying(clean_up: Callable[[], object]) -> NativeEvent:
    """Clean up in the background, and return an event that is set when that is done.

    If the store is down, this keeps trying for five minutes. After that, what was to be removed expires by itself.
    """
    done, give_up = NativeEvent(), time.monotonic() + _KEEP_TRYING

    def job() -> None:
        try:
            if time.monotonic() <= give_up:
                clean_up()
                done.set()
        except StoreUnavailable:
            background_jobs.schedule(job, time.monotonic() + jitter.around(0.5))

    background_jobs.schedule(job, time.monotonic())
    return done
