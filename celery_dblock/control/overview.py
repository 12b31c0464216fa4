"""What an operator wants to know first: whether all is well, where calls pile up, and what is paused."""

import heapq
from dataclasses import dataclass
from datetime import datetime

from celery import Celery

from celery_dblock.beat import paused_entries
from celery_dblock.control import health, steering
from celery_dblock.control.health import Health
from celery_dblock.control.steering import OverrideStatus, PauseStatus
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import to_datetime
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.census import Backlog

_LANES = 5
_PAUSED_ENTRIES = 20


@dataclass(frozen=True)
class LaneStatus:
    """The parked calls that have the same keys and queue. `task_id` and `since` are those of the first."""

    keys: tuple[str, ...]
    queue: str
    waiting: int
    task_id: str
    since: datetime


@dataclass(frozen=True)
class Overview:
    health: Health
    waiting: int
    lanes: int
    longest: list[LaneStatus]
    oldest: list[LaneStatus]
    pauses: list[PauseStatus]
    overrides: list[OverrideStatus]
    paused_entries: dict[str, datetime]
    more_paused_entries: int


def overview(app: Celery) -> Overview:
    store, rules = store_for(app), steering.in_force_under(app, "")
    backlogs = list(census.of_prefix(Calls(store), ""))
    paused, more = paused_entries.first(store, _PAUSED_ENTRIES)
    return Overview(
        health=health.examine(app, backlogs),
        waiting=sum(backlog.waiting for backlog in backlogs),
        lanes=len(backlogs),
        longest=[*map(_status, heapq.nlargest(_LANES, backlogs, key=lambda backlog: backlog.waiting))],
        oldest=[*map(_status, heapq.nsmallest(_LANES, backlogs, key=lambda backlog: backlog.since))],
        pauses=[each for each in rules if isinstance(each, PauseStatus)],
        overrides=[each for each in rules if isinstance(each, OverrideStatus)],
        paused_entries={name: to_datetime(since) for name, since in paused.items()},
        more_paused_entries=more,
    )


def store_label(app: Celery) -> str:
    """Return the store's URL without its secrets."""
    return store_for(app).backend.label


def _status(backlog: Backlog) -> LaneStatus:
    first = backlog.first
    return LaneStatus(
        first.keys or first.lane.keys, first.queue, backlog.waiting, first.task_id, to_datetime(backlog.since)
    )
