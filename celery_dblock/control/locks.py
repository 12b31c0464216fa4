"""Looks at an app's locks from outside, frees them by hand, and looks after their store."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from celery import Celery

from celery_dblock.locks.records import PREFIX, Snapshot, change_lock, read_lock
from celery_dblock.locks.status import LockStatus, status_of
from celery_dblock.policy import inspection
from celery_dblock.stores import pruning
from celery_dblock.stores.connect import store_for
from celery_dblock.util.text import shorten


@dataclass(frozen=True)
class Explanation:
    """A lock's status, with what stands in the way of a new call."""

    status: LockStatus
    refusals: list[tuple[str, str | None, datetime]]
    """Each has the reason, the task that is in the way, and when the reason ends."""
    last_turn: datetime | None
    """When the last of the deferred calls is due back."""
    is_on_record: bool


class Locks:
    """The locks in one app's store and namespace."""

    def __init__(self, app: Celery) -> None:
        self._store = store_for(app)

    def list(self, prefix: str = "") -> Iterator[LockStatus]:
        """Yield the locks in force whose keys start with `prefix`, reading a page at a time."""
        for key, data, clock in self._store.scan(PREFIX + prefix):
            record, now = snapshot = Snapshot.of(data, clock)
            if record.live_holders(now) or any(inspection.refusals(record, now)):
                yield status_of(key.removeprefix(PREFIX), snapshot)

    def explain(self, key: str) -> Explanation:
        record, now = snapshot = read_lock(self._store, key := shorten(key))
        refusals = [(r.reason, r.holder, snapshot.date(now + r.retry_after)) for r in inspection.refusals(record, now)]
        last_turn = snapshot.date(record.line.next_turn) if record.line and record.line.next_turn > now else None
        return Explanation(status_of(key, snapshot), refusals, last_turn, not record.is_empty)

    def release(self, key: str, reset: bool = False) -> bool:
        """Free a key's holders and marks, and with `reset` its interval and rate. Returns whether it had any."""
        return change_lock(self._store, shorten(key), inspection.clear, reset)

    def prune(self) -> int | None:
        """Delete expired records and count them. Returns None for a store that expires its own."""
        return pruning.prune(self._store) if self._store.backend.needs_pruning else None

    def schema(self) -> str:
        """Return the DDL of the store's table."""
        return self._store.backend.schema()
