"""Looks at locks from outside, and frees them by hand."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from celery_dblock.locks import holders, rates
from celery_dblock.locks.state import PREFIX, LockState, as_rule
from celery_dblock.stores.store import Store
from celery_dblock.units import Rate, to_datetime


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


def locks_in_force(store: Store, prefix: str = "") -> Iterator[LockStatus]:
    for key, data, now in store.scan(PREFIX + prefix):
        state = LockState(data, now)
        status = status_of(key.removeprefix(PREFIX), state, now)
        if status.holders or status.next_start or state.queued or state.pending:
            yield status


def free(store: Store, key: str, reset: bool) -> bool:
    return store.update(PREFIX + key, as_rule(holders.clear, reset))[0]
