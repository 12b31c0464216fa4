"""What the command line does with locks beyond `Locks`: it explains and frees them, and looks after their store."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from celery import Celery

from celery_dblock.control.locks import Locks
from celery_dblock.control.steering import OverrideStatus, PauseStatus, in_force_at, pattern_of
from celery_dblock.locks.records import read_lock
from celery_dblock.locks.status import LockStatus, status_of
from celery_dblock.locks.steering import in_force
from celery_dblock.policy import admit, inspection, pauses
from celery_dblock.policy.model import Attempt, Limits
from celery_dblock.policy.pauses import UNTIL_RESUMED
from celery_dblock.policy.steering import EVERY_KEY
from celery_dblock.stores import pruning
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.util.text import shorten
from celery_dblock.waiting import census, order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.census import Backlog
from celery_dblock.waiting.needs import as_noted
from celery_dblock.waiting.status import with_backlogs

_EXAMPLES = 3
_LANES_TO_EXPLAIN = 20


@dataclass(frozen=True)
class Explanation:
    """A lock's status, with what stands in the way of a new call."""

    status: LockStatus
    refusals: list[tuple[str, str | None, datetime | None]]
    """Each has the reason, the task that is in the way, and when the reason ends, if it does by itself."""
    pause: PauseStatus | None
    override: OverrideStatus | None
    waiting_for: list[tuple[str, str, int]]
    """What refuses the oldest parked calls that have shared limits: a key, a reason, and how many wait for it."""
    last_turn: datetime | None
    """When the last of the calls that wait in the broker is due back."""
    awaited: list[str]
    """The first few ordered calls that have a place, and whose messages no worker has parked."""
    is_on_record: bool


def explain(app: Celery, key: str) -> Explanation:
    calls = Calls(store_for(app))
    pause, override = in_force_at(app, key := pattern_of(key))
    record, now = snapshot = read_lock(calls.store, key)
    steered, backlogs = in_force(calls.store, key, inspection.UNSTEERED), list(census.of_key(calls, key))
    refusals = [
        (each.reason, each.holder, snapshot.date(now + each.retry_after) if each.retry_after < UNTIL_RESUMED else None)
        for each in inspection.refusals(record, now, steered)
    ]
    last_turn = snapshot.date(record.line.next_turn) if record.line and record.line.next_turn > now else None
    status = with_backlogs(status_of(key, snapshot, steered), backlogs)
    awaited = [call.task_id for call in itertools.islice(order.awaited(calls, key), _EXAMPLES)]
    is_on_record = bool(status.waiting or awaited) or not record.is_empty
    waiting_for = _waiting_for(calls.store, backlogs)
    return Explanation(status, refusals, pause, override, waiting_for, last_turn, awaited, is_on_record)


def _waiting_for(store: Store, backlogs: Iterable[Backlog]) -> list[tuple[str, str, int]]:
    counts: Counter[tuple[str, str]] = Counter()
    for first, waiting in heapq.nsmallest(_LANES_TO_EXPLAIN, backlogs, key=lambda backlog: backlog.first.place):
        for key, limits in needs.at_each_key if (needs := as_noted(first, Limits())) else ():
            record, now = read_lock(store, key)
            attempt = Attempt(in_force(store, key, limits), "defer", first.task_id, retries=first.retries)
            if wait := pauses.check(record, now, attempt.limits) or admit.check_limits(record, now, attempt):
                counts[key, wait.reason] += waiting
    return [(key, reason, count) for (key, reason), count in counts.most_common()]


def some_keys_of(app: Celery, name: str) -> list[str]:
    """Return a few of the keys in force that a lock's name has."""
    return [lock.key for lock in itertools.islice(Locks(app).list(f"{name.removesuffix(EVERY_KEY)}:"), _EXAMPLES)]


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
