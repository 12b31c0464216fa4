"""What users are shown of a lock."""

from dataclasses import dataclass
from datetime import datetime

from celery_dblock.locks.records import Snapshot
from celery_dblock.policy.inspection import UNSTEERED, time_limits
from celery_dblock.policy.model import Limits
from celery_dblock.policy.pauses import UNTIL_RESUMED


@dataclass(frozen=True)
class HolderStatus:
    """One holder in a `LockStatus`.

    Attributes:
        task_id: The running task, or None for a direct call and for `lock`.
        host: The name of its host.
        pid: Its process id there.
        since: When it started, in UTC.
        expires: When its lease ends unless it is renewed, in UTC.

    Example::

        for holder in sync.lock_status("acme").holders:
            print(holder.task_id, "has been running on", holder.host, "since", holder.since)
    """

    task_id: str | None
    host: str
    pid: int
    since: datetime
    expires: datetime


@dataclass(frozen=True)
class LockStatus:
    """A lock at one moment, as ``task.lock_status()`` returns it.

    Attributes:
        key: The lock's key, as ``celery dblock show`` takes it.
        holders: The runs that hold it.
        next_start: When the interval, the rate and any pause with an end next allow a start, in UTC, or None if they
            do now.
        waiting: How many calls are parked for it. Those that wait in the broker are not counted.
        oldest_waiting: Since when the oldest of them has waited, in UTC, or None.

    Example::

        status = sync.lock_status("acme")
        print(status.key, "is busy" if status.holders or status.next_start else "is free")
    """

    key: str
    holders: list[HolderStatus]
    next_start: datetime | None
    waiting: int = 0
    oldest_waiting: datetime | None = None


def status_of(key: str, snapshot: Snapshot, steered: Limits = UNSTEERED) -> LockStatus:
    record, now = snapshot
    holders = [
        HolderStatus(each.task_id, each.host, each.pid, snapshot.date(each.token), snapshot.date(each.expires))
        for each in record.live_runs(now)
    ]
    lengths = (refusal.retry_after for refusal in time_limits(record, now, steered))
    left = max((length for length in lengths if length < UNTIL_RESUMED or not steered.pause), default=0)
    return LockStatus(key, holders, snapshot.date(now + left) if left else None)
