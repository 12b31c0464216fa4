"""Marks name calls that have not started yet, for ``lock_unique``, "coalesce" and ``lock_debounce``.

Each mark expires, so that a message that is lost cannot block its key for good.
"""

from collections.abc import Callable

from celery_dblock.policy import waiters
from celery_dblock.policy.model import Attempt
from celery_dblock.policy.record import LockRecord, Mark
from celery_dblock.util.units import DAY, MINUTE

ALLOWED_LATENESS = MINUTE
"""A coalesced or overdue call that is this late is taken to be lost."""

_WHILE_PARKED = 3650 * DAY
"""The life of a parked call's marks. Its message cannot get lost, and whatever ends the call ends them."""


def extend(record: LockRecord, now: int, attempt: Attempt, delay: int) -> None:
    """Make the marks of a call that is being deferred last until it is back."""
    call_id, back = attempt.call_id, now + min(delay, attempt.limits.max_delay)
    if attempt.on_conflict == "coalesce" and not attempt.is_repeat:
        record.pending = Mark(back + ALLOWED_LATENESS, call_id)
    extended = Mark(back + attempt.limits.unique_ttl, call_id)
    record.set_queued_marks([extended if mark.task_id == call_id else mark for mark in record.queued_marks])
    if record.overdue and record.overdue.task_id == call_id:
        record.overdue = Mark(back + ALLOWED_LATENESS, call_id)
    if record.burst and record.burst.task_id == call_id:
        record.burst = record.burst._replace(expires=back + attempt.limits.unique_ttl)


def pin(record: LockRecord, now: int, call_id: str) -> None:
    """Make whatever marks a call has last for as long as it is parked."""
    _set_expiry(record, call_id, lambda expires: now + _WHILE_PARKED)


def unpin(record: LockRecord, now: int, call_id: str, length: int) -> None:
    """Undo `pin`, and leave the marks `length` to live. Any that the call has been given since stay as they are."""
    _set_expiry(record, call_id, lambda expires: now + length if expires > now + _WHILE_PARKED // 2 else expires)


def remove(record: LockRecord, now: int, call_id: str) -> None:
    """Remove the marks of a call that no longer waits, and the lane that it was if it had one to itself."""
    waiters.leave(record, now, call_id)
    record.set_queued_marks([mark for mark in record.queued_marks if mark.task_id != call_id])
    for name in ("pending", "overdue"):
        if (mark := getattr(record, name)) and mark.task_id == call_id:
            setattr(record, name, None)
    if record.burst and record.burst.task_id == call_id:
        # The burst stays on record, so that its earlier calls are dropped however late they arrive.
        record.burst = record.burst._replace(began=0)


def _set_expiry(record: LockRecord, call_id: str, new: Callable[[int], int]) -> None:
    marks = record.queued_marks
    record.set_queued_marks([Mark(new(mark.expires), call_id) if mark.task_id == call_id else mark for mark in marks])
    for name in ("pending", "overdue", "burst"):
        if (mark := getattr(record, name)) and mark.task_id == call_id:
            setattr(record, name, mark._replace(expires=new(mark.expires)))
