"""Messages that carry the task id of another, such as one that the broker delivers twice.

A duplicate waits while its original runs. It is discarded if the original finishes, and runs if the original dies.
"""

from celery_dblock.policy import interval, marks, turns
from celery_dblock.policy.model import Arrival, Attempt, Discard, Drop, Outcome, Wait
from celery_dblock.policy.record import Finished, Holder, LockRecord, Mark
from celery_dblock.util.units import DAY, HOUR, MILLISECOND, SECOND

_RETRY_OVERLAP = 20 * MILLISECOND
"""A retry is published just before the attempt that made it releases the lock, so at first it waits only this long."""

_RESULT_LAG = 5 * SECOND
"""How long after its release an attempt may take to store its result."""

_RESULT_LOOKUP_TIMEOUT = HOUR
"""If the result backend has not answered for this long, assume that the result is there."""

_KEEP_FINISHED = HOUR
_KEEP_RESENT = DAY
_MOST_FINISHED = 100


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | Discard | None:
    if attempt.is_broadcast:
        return None
    for holder in record.live_holders(now):
        if holder.task_id == attempt.call_id:
            delay = turns.likely_end(holder, None, now) - now
            if holder.attempt == attempt.number:
                record.replace_holder(holder, holder._replace(has_duplicate=True))
            elif not attempt.joined_burst:
                delay = _RETRY_OVERLAP
            return Wait("copy", holder.task_id, holder.expires - now, delay, attempt.turn)
    # Users may give one id to call after call. Such a call is no duplicate, unless it is within its own interval.
    if attempt.arrival is Arrival.RESULT_LOST or not (attempt.is_repeat or interval.was_started_by(record, attempt)):
        return None
    for finished in record.endings:
        if (finished.task_id, finished.attempt) == (attempt.task_id, attempt.number):
            marks.remove(record, now, attempt.call_id)
            # Keep remembering it, since the duplicate comes back if it is not yet clear that the result was stored.
            kept = finished._replace(expires=max(finished.expires, now + attempt.limits.max_delay))
            record.endings = [kept if other is finished else other for other in record.endings]
            age = finished.result_at and now - finished.result_at
            left = max(record.start.at + record.start.interval - now, 0) if record.start else 0
            return Discard("finished", finished.task_id, left, result_age=age, may_be_needed=attempt.is_repeat)
    return None


def note_resend(record: LockRecord, now: int, task_id: str) -> None:
    """Remember that a call may have two messages. Whichever of them runs first then leaves word for the other."""
    others = [mark for mark in record.resent if mark.task_id != task_id]
    record.resent = [*others, Mark(now + _KEEP_RESENT, task_id)][-_MOST_FINISHED:]


def was_resent(record: LockRecord, attempt: Attempt) -> bool:
    return any(mark.task_id == attempt.call_id for mark in record.resent)


def reconsider(discard: Discard, is_result_missing: bool | None) -> Discard | Wait | Drop | None:
    """Decide again, knowing what became of the original's result. None means that this message must run.

    The original may have been killed between its release and storing its result. `is_result_missing` is None if the
    result backend did not answer.
    """
    if is_result_missing is False or (is_result_missing is None and discard.result_age > _RESULT_LOOKUP_TIMEOUT):
        return discard
    if is_result_missing is None or discard.result_age <= _RESULT_LAG:
        return Wait("copy", discard.holder, delay=SECOND)
    # A result also goes missing when it is forgotten or expires. That must not let a new call through the interval.
    return None if discard.may_be_needed else Drop(discard.drop_reason, discard.holder, discard.retry_after)


def note_start(record: LockRecord, attempt: Attempt) -> None:
    """Forget this call's later attempts. If it is running again it will retry again, and those are no duplicates."""
    for finished in record.endings:
        if finished.task_id == attempt.task_id and _comes_after(finished.attempt, attempt.number):
            record.endings = [other for other in record.endings if other is not finished]


def note_finish(record: LockRecord, now: int, holder: Holder, outcome: Outcome) -> None:
    """Remember that an attempt has finished, if a duplicate is waiting or could still slip through."""
    if outcome is Outcome.UNFINISHED or not holder.task_id:
        return
    # A redelivered message skips the interval check, so remember that it finished until the interval ends.
    until = record.start.expires if record.start and record.start.task_id == holder.task_id else 0
    until = max([until, *(mark.expires for mark in record.resent if mark.task_id == holder.task_id)])
    if until := max(until, now + _KEEP_FINISHED if holder.has_duplicate else 0):
        has_result = outcome in (Outcome.SUCCESS, Outcome.RESULT)
        finished = Finished(until, holder.task_id, holder.attempt, now if has_result else 0)
        record.endings = [*record.endings, finished][-_MOST_FINISHED:]


def _comes_after(number: str, other: str) -> bool:
    retries, replacements, *slot = map(int, number.split("."))
    other_retries, other_replacements, *other_slot = map(int, other.split("."))
    return slot == other_slot and (replacements, retries) > (other_replacements, other_retries)
