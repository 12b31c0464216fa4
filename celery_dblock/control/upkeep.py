"""What the command line does with locks beyond `Locks`: it explains and frees them, and looks after their store."""

import itertools
from dataclasses import dataclass
from datetime import datetime

from celery import Celery

from celery_dblock.control.locks import Locks
from celery_dblock.locks.records import read_lock
from celery_dblock.locks.status import LockStatus, status_of
from celery_dblock.policy import inspection
from celery_dblock.stores import pruning
from celery_dblock.stores.connect import store_for
from celery_dblock.util.text import shorten
from celery_dblock.waiting import census, order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.status import with_backlogs

_EXAMPLES = 3


@dataclass(frozen=True)
class Explanation:
    """A lock's status, with what stands in the way of a new call."""

    status: LockStatus
    refusals: list[tuple[str, str | None, datetime]]
    """Each has the reason, the task that is in the way, and when the reason ends."""
    last_turn: datetime | None
    """When the last of the calls that wait in the broker is due back."""
    awaited: list[str]
    """The first few ordered calls that have a place, and whose messages no worker has parked."""
    is_on_record: bool


def explain(app: Celery, key: str) -> Explanation:
    calls = Calls(store_for(app))
    record, now = snapshot = read_lock(calls.store, key := shorten(key))
    refusals = [(r.reason, r.holder, snapshot.date(now + r.retry_after)) for r in inspection.refusals(record, now)]
    last_turn = snapshot.date(record.line.next_turn) if record.line and record.line.next_turn > now else None
    status = with_backlogs(status_of(key, snapshot), census.of_key(calls, key))
    awaited = [call.task_id for call in itertools.islice(order.awaited(calls, key), _EXAMPLES)]
    return Explanation(status, refusals, last_turn, awaited, bool(status.waiting or awaited) or not record.is_empty)


def some_keys_of(app: Celery, name: str) -> list[str]:
    """Return a few of the keys in force that a lock's name has."""
    return [lock.key for lock in itertools.islice(Locks(app).list(f"{name}:"), _EXAMPLES)]


def count_parked(app: Celery, pattern: str) -> int:
    return sum(backlog.waiting for backlog in census.of_pattern(Calls(store_for(app)), pattern))


def count_unfinished(app: Celery, pattern: str | None) -> int:
    """Count the parked calls that have started, and that wait again if their worker has died."""
    return sum(call.may_wait_again for call in census.taken(Calls(store_for(app)), pattern))


def release(app: Celery, key: str, reset: bool) -> bool:
    return order.release(Calls(store_for(app)), shorten(key), reset)


def prune(app: Celery) -> int | None:
    """Delete expired records and count them. Returns None for a store that expires its own."""
    store = store_for(app)
    return pruning.prune(store) if store.backend.needs_pruning else None


def schema(app: Celery) -> str:
    """Return the DDL of the store's table."""
    return store_for(app).backend.schema()
