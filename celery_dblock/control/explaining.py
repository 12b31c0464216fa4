"""Explains a lock: what stands in the way of a new call, and of the calls that wait."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime

from celery import Celery

from celery_dblock.control.steering import OverrideStatus, PauseStatus, in_force_at, pattern_of
from celery_dblock.locks.records import Snapshot, read_lock
from celery_dblock.locks.status import LockStatus, status_of
from celery_dblock.locks.steering import in_force
from celery_dblock.policy import admit, inspection, pauses
from celery_dblock.policy.model import Attempt, Limits
from celery_dblock.policy.pauses import UNTIL_RESUMED
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.waiting import census, order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.census import Backlog, Tally
from celery_dblock.waiting.needs import as_noted
from celery_dblock.waiting.status import WaitingCall, oldest_calls, with_waiting

_EXAMPLES = 3
_LANES_TO_EXPLAIN = 20


@dataclass(frozen=True)
class Summary:
    """A lock's status, with what stands in the way of a new call."""

    status: LockStatus
    refusals: list[tuple[str, str | None, datetime | None]]
    """Each has the reason, the task that is in the way, and when the reason ends, if it does by itself."""
    usage: list[inspection.Usage]


@dataclass(frozen=True)
class Explanation(Summary):
    pause: PauseStatus | None
    override: OverrideStatus | None
    waiting_for: list[tuple[str, str, int]]
    """What refuses the oldest parked calls that have shared limits: a key, a reason, and how many wait for it."""
    last_turn: datetime | None
    """When the last of the calls that wait in the broker is due back."""
    awaited: list[str]
    """The first few ordered calls that have a place, and whose messages no worker has parked."""
    is_on_record: bool
    calls: list[WaitingCall]
    """The oldest parked calls, if any were asked for."""


def summarize(store: Store, key: str, snapshot: Snapshot, waiting: Tally | None) -> Summary:
    """This uses the process's copy of the pauses and overrides, so read those first."""
    (record, now), steered = snapshot, in_force(store, key, inspection.UNSTEERED)
    refusals = [
        (each.reason, each.holder, snapshot.date(now + each.retry_after) if each.retry_after < UNTIL_RESUMED else None)
        for each in inspection.refusals(record, now, steered)
    ]
    status = with_waiting(status_of(key, snapshot, steered), waiting)
    return Summary(status, refusals, list(inspection.usage(record, now, steered)))


def explain(app: Celery, key: str, most_calls: int = 0) -> Explanation:
    """For "NAME:*", the parked calls are those of all the name's keys."""
    calls = Calls(store_for(app))
    pause, override = in_force_at(app, key := pattern_of(key))
    record, now = snapshot = read_lock(calls.store, key)
    backlogs = list(census.of_pattern(calls, key))
    summary = summarize(calls.store, key, snapshot, census.tally(backlogs))
    last_turn = snapshot.date(record.line.next_turn) if record.line and record.line.next_turn > now else None
    awaited = [call.task_id for call in itertools.islice(order.awaited(calls, key), _EXAMPLES)]
    is_on_record = bool(summary.status.waiting or awaited) or not record.is_empty
    return Explanation(
        **vars(summary),
        pause=pause,
        override=override,
        waiting_for=_waiting_for(calls.store, backlogs),
        last_turn=last_turn,
        awaited=awaited,
        is_on_record=is_on_record,
        calls=oldest_calls(calls, backlogs, most_calls),
    )


def _waiting_for(store: Store, backlogs: Iterable[Backlog]) -> list[tuple[str, str, int]]:
    counts: Counter[tuple[str, str]] = Counter()
    for backlog in heapq.nsmallest(_LANES_TO_EXPLAIN, backlogs, key=lambda backlog: backlog.place):
        first = backlog.first
        for key, limits in needs.at_each_key if (needs := as_noted(first, Limits())) else ():
            record, now = read_lock(store, key)
            attempt = Attempt(in_force(store, key, limits), "defer", first.task_id, retries=first.retries)
            if wait := pauses.check(record, now, attempt.limits) or admit.check_limits(record, now, attempt):
                counts[key, wait.reason] += backlog.waiting
    return [(key, reason, count) for (key, reason), count in counts.most_common()]
