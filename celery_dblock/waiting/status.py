"""What users are shown of parked calls."""

import heapq
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from celery_dblock.locks import steering
from celery_dblock.locks.records import read_lock
from celery_dblock.locks.status import LockStatus, status_of
from celery_dblock.policy.inspection import UNSTEERED
from celery_dblock.util.units import to_datetime
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.census import Backlog, Tally
from celery_dblock.waiting.model import State, time_of


@dataclass(frozen=True)
class WaitingCall:
    """A parked call, as `Locks.waiting` returns it. It never has the call's arguments.

    Attributes:
        task_id: The call's id.
        task: The name of its task.
        queue: The queue whose workers may run it.
        since: When it began to wait, in UTC.

    Example::

        for call in Locks(app).waiting("tasks.sync:*"):
            print(call.task_id, "has waited since", call.since)
    """

    task_id: str
    task: str
    queue: str
    since: datetime


def oldest_calls(calls: Calls, backlogs: Iterable[Backlog], limit: int) -> list[WaitingCall]:
    # The oldest calls can only be in the lanes whose first calls are the oldest.
    lanes = (
        calls.each(calls.in_lane(State.WAITING, each.first.lane, min(limit, 200))) if each.waiting > 1 else [each.first]
        for each in heapq.nsmallest(limit, backlogs, key=lambda backlog: backlog.place)
    )
    oldest = itertools.islice(heapq.merge(*lanes, key=lambda call: call.place), limit)
    return [WaitingCall(call.task_id, call.task, call.queue, to_datetime(time_of(call.place))) for call in oldest]


def status_of_key(calls: Calls, key: str) -> LockStatus:
    snapshot = read_lock(calls.store, key, calls.store.steering)
    status = status_of(key, snapshot, steering.in_force(calls.store, key, UNSTEERED))
    return with_waiting(status, census.tally(census.of_key(calls, key)))


def with_waiting(status: LockStatus, tally: Tally | None) -> LockStatus:
    return replace(status, waiting=tally[0], oldest_waiting=to_datetime(tally[1])) if tally else status
