"""Marks name calls that have not started yet, for ``lock_unique``, "coalesce" and ``lock_debounce``.

Each mark expires, so that a message that is lost cannot block its key for good.
"""

from celery_dblock.policy.model import Attempt
from celery_dblock.policy.record import LockRecord, Mark
from celery_dblock.util.units import MINUTE

ALLOWED_LATENESS = MINUTE
"""A coalesced or overdue call that is this late is taken to be lost."""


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


def remove(record: LockRecord, now: int, call_id: str) -> None:
    """Remove the marks of a call that no longer waits."""
    record.set_queued_marks([mark for mark in record.queued_marks if mark.task_id != call_id])
    for name in ("pending", "overdue"):
        if (mark := getattr(record, name)) and mark.task_id == call_id:
            setattr(record, name, None)
    if record.burst and record.burst.task_id == call_id:
        # The burst stays on record, so that its earlier calls are dropped however late they arrive.
        record.burst = record.burst._replace(began=0)
