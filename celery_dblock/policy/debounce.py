"""``lock_debounce``: of a burst of calls only the last one runs, once the calls have paused."""

from celery_dblock.policy.marks import ALLOWED_LATENESS
from celery_dblock.policy.model import Attempt, Drop, Submission, Wait
from celery_dblock.policy.record import Burst, LockRecord, Mark


def join_burst(record: LockRecord, now: int, call: Submission) -> tuple[int, Burst | None]:
    """Make a call the latest of its burst. Returns how long it must wait, and the burst as it was before."""
    limits, before = call.limits, record.burst
    if before and before.task_id == call.task_id and before.began:
        return max(before.due - now, 0), None
    began = before.began if before and before.began else now
    due = now + (limits.debounce or 0)
    if limits.debounce_max:
        if before and began + limits.debounce_max <= now:
            # The burst's last call may still be queued. Protect it, or a steady stream would supersede every call.
            record.overdue = record.overdue or Mark(now + limits.debounce_max + ALLOWED_LATENESS, before.task_id)
            began = now
        due = min(due, began + limits.debounce_max)
    record.burst = Burst(max(due, now + call.countdown) + limits.unique_ttl, call.task_id, began, due)
    return due - now, before


def check(record: LockRecord, now: int, attempt: Attempt) -> Drop | Wait | None:
    """Drop a call that a later one has superseded, and make the latest wait for the pause.

    A retry passes, and so does a slot that must not be dropped. A redelivered message does not, because it may be a
    superseded call that was only waiting for its ETA.
    """
    if not attempt.limits.debounce or attempt.retries or (attempt.is_repeat and attempt.slot):
        return None
    if not attempt.joined_burst:
        join_burst(record, now, Submission(attempt.limits, attempt.call_id))
    burst = record.burst
    if burst is None or (record.overdue and record.overdue.task_id == attempt.call_id):
        return None
    if burst.task_id != attempt.call_id:
        return Drop("superseded", burst.task_id)
    return Wait("debounce", None, burst.due - now, burst.due - now) if burst.due > now else None


def note_start(record: LockRecord, attempt: Attempt) -> None:
    """Once the latest call starts, an overdue call from before it is no longer needed."""
    if record.burst and record.burst.task_id == attempt.call_id:
        record.overdue = None
