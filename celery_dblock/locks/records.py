"""Reads and changes a lock's record in the store."""

import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from celery_dblock.errors import StoreUnavailable
from celery_dblock.policy.record import LockRecord
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.util import jitter
from celery_dblock.util.threads import NativeEvent, background_jobs

T = TypeVar("T")
P = ParamSpec("P")
Change = Callable[Concatenate[LockRecord, int, P], T]

PREFIX = "lock:"
_KEEP_TRYING = 300.0


def read_lock(store: Store, key: str) -> tuple[LockRecord, int]:
    """Return the lock's record and the store's time."""
    data, now = store.read(PREFIX + key)
    return LockRecord(data, now), now


def change_lock(store: Store, key: str, change: Change[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Apply ``change(record, now, *args)`` to the lock atomically, and return its result."""
    return store.update(PREFIX + key, as_rule(LockRecord, change, *args, **kwargs))[0]


def change_later(store: Store, key: str, change: Change[P, object], *args: P.args, **kwargs: P.kwargs) -> NativeEvent:
    """Clean up in the background, and return an event that is set when that is done.

    If the store is down, this keeps trying for five minutes. After that, what was to be removed expires by itself.
    """
    done, give_up = NativeEvent(), time.monotonic() + _KEEP_TRYING

    def job() -> None:
        try:
            if time.monotonic() <= give_up:
                change_lock(store, key, change, *args, **kwargs)
                done.set()
        except StoreUnavailable:
            background_jobs.schedule(job, time.monotonic() + jitter.around(0.5))

    background_jobs.schedule(job, time.monotonic())
    return done
