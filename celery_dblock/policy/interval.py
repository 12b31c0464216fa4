"""``lock_interval``: the least time between two starts."""

from celery_dblock.policy.model import Attempt, Wait
from celery_dblock.policy.record import LockRecord, Start


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | None:
    """A retry passes, and so does the call that began the interval, since the interval has already counted them."""
    if not (attempt.limits.interval and record.start) or attempt.passes_interval:
        return None
    if was_started_by(record, attempt) and not attempt.limits.spaces_repeats:
        return None
    until = record.start.at + attempt.limits.interval
    left = max(until - now, 0)
    return Wait("interval", record.start.task_id, left, left) if _start_time(record, now, attempt) < until else None


def count_start(record: LockRecord, now: int, attempt: Attempt) -> None:
    """Begin a new interval, except for a retry or a manual run. A call that starts again after a kill begins one too.

    A task with no interval also records its start, if another task that shares the lock has one.
    """
    interval = attempt.limits.interval
    if (interval or record.start) and (attempt.limits.spaces_repeats or not (attempt.retries or attempt.is_manual)):
        before = record.start or Start(0, 0, 0, None)
        expires = max(before.expires, now + (interval or 0))
        record.start = Start(expires, _start_time(record, now, attempt), interval or before.interval, attempt.task_id)


def was_started_by(record: LockRecord, attempt: Attempt) -> bool:
    """Whether this call began the current interval. The slot counts too, as an entry may give all its slots one id."""
    start = None if attempt.is_broadcast else record.start
    return start is not None and start.task_id == attempt.call_id and start.at >= (_slot(record, attempt) or 0)


def _start_time(record: LockRecord, now: int, attempt: Attempt) -> int:
    """Count a call from beat from its scheduled time, unless the interval delayed it. Count any other from now.

    Otherwise, with an interval as long as the entry's period, one slot that started late would get the next dropped.
    """
    if (slot := _slot(record, attempt)) is None or attempt.limits.spaces_repeats or attempt.back_offs:
        return now
    is_too_soon = record.start and slot < record.start.at + (attempt.limits.interval or 0)
    was_delayed = is_too_soon and (attempt.on_conflict != "drop" or attempt.is_repeat)
    return now if was_delayed and not was_started_by(record, attempt) else min(slot, now)


def _slot(record: LockRecord, attempt: Attempt) -> int | None:
    """Return a call's scheduled time by the lock's own time."""
    return None if attempt.slot is None else attempt.slot + record.skew
