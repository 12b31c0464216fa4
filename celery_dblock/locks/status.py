"""Looks at locks from outside, and frees them by hand."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from celery_dblock.locks import holders, rates
from celery_dblock.locks.state import PREFIX, LockState, change_lock
from celery_dblock.stores.store import Store
from celery_dblock.util.units import Rate, to_datetime


@dataclass(frozen=True)
class HolderStatus:
    task_id: str | None
    host: str
    pid: int
    since: datetime
    expires: datetime


@dataclass(frozen=True)
class LockStatus:
    key: str
    holders: list[HolderStatus]
    next_start: datetime | None
    """When the interval and the rate next allow a start, or None if they do now."""


@dataclass(frozen=True)
class Hindrance:
    reason: str
    holder: str | None
    until: datetime


def read_state(store: Store, key: str) -> tuple[LockState, int]:
    data, now = store.read(PREFIX + key)
    return LockState(data, now), now


def time_limits(state: LockState, now: int) -> dict[str, int]:
    """Which of "interval" and "rate" allow no start now, and until when."""
    start, window = state.start, state.windows[-1] if state.windows else None
    until = {
        "interval": min(start.at + start.interval, start.expires) if start else 0,
        "rate": rates.next_start([window], Rate(window.starts, window.period)) if window else 0,
    }
    return {reason: moment for reason, moment in until.items() if moment > now}


def status_of(key: str, state: LockState, now: int) -> LockStatus:
    until = max(time_limits(state, now).values(), default=None)
    return LockStatus(
        key,
        [
            HolderStatus(
                holder.task_id, holder.host, holder.pid, to_datetime(holder.token), to_datetime(holder.expires)
            )
            for holder in state.live_holders(now)
        ],
        to_datetime(until) if until else None,
    )


def hindrances(state: LockState, now: int) -> Iterator[Hindrance]:
    """Judged by the limits of the calls that wrote the record."""
    live = state.live_holders(now)
    if any(holder.limit and len(live) >= holder.limit for holder in live):
        yield Hindrance("held", live[0].task_id, to_datetime(min(live).expires))
    for reason, until in time_limits(state, now).items():
        yield Hindrance(
            reason, state.start.task_id if state.start and reason == "interval" else None, to_datetime(until)
        )
    for reason, mark in (("queued", state.queued), ("coalesced", state.pending)):
        if mark:
            yield Hindrance(reason, mark.task_id, to_datetime(mark.expires))
    if state.burst and state.burst.began and state.burst.due > now:
        yield Hindrance("debounce", state.burst.task_id, to_datetime(state.burst.due))


def locks_in_force(store: Store, prefix: str = "") -> Iterator[LockStatus]:
    for key, data, now in store.scan(PREFIX + prefix):
        state = LockState(data, now)
        status = status_of(key.removeprefix(PREFIX), state, now)
        if status.holders or any(hindrances(state, now)):
            yield status


def free(store: Store, key: str, reset: bool) -> bool:
    return change_lock(store, key, holders.clear, reset)
