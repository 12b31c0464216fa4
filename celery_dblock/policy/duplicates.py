"""Messages that carry the task id of another, such as one that the broker delivers twice.

A duplicate waits while its original runs. It is discarded if the original finishes, and runs if the original dies.
"""

from celery_dblock.policy import interval, marks, turns
from celery_dblock.policy.model import Arrival, Attempt, Discard, Outcome, Wait
from celery_dblock.policy.record import Finished, Holder, LockRecord
from celery_dblock.util.units import HOUR, MILLISECOND, SECOND

_RETRY_OVERLAP = 20 * MILLISECOND
"""A retry is published just before the attempt that made it releases the lock, so it need only wait this long."""

_RESULT_LAG = 5 * SECOND
"""How long after its release an attempt may take to store its result."""

_RESULT_LOOKUP_TIMEOUT = HOUR
"""If the result backend has not answered for this long, assume that the result is there."""

_KEEP_FINISHED = HOUR
_MOST_FINISHED = 100


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | Discard | None:
    for holder in record.live_holders(now):
        if holder.task_id == attempt.call_id:
            delay = turns.likely_end(holder, None, now) - now
            if holder.attempt == attempt.number:
                record.replace_holder(holder, holder._replace(has_duplicate=True))
            elif attempt.patience > _RETRY_OVERLAP:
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
            return Discard("finished", finished.task_id, result_age=finished.result_at and now - finished.result_at)
    return None


def reconsider(discard: Discard, is_result_missing: bool | None) -> Arrival | None:
    """Confirm a discard with None, or say why the duplicate is still needed.

    The original may have been killed between its release and storing its result. `is_result_missing` is None if the
    result backend did not answer.
    """
    if is_result_missing is None:
        return Arrival.DUPLICATE if discard.result_age <= _RESULT_LOOKUP_TIMEOUT else None
    if is_result_missing:
        return Arrival.DUPLICATE if discard.result_age <= _RESULT_LAG else Arrival.RESULT_LOST
    return None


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
    if until := max(until, now + _KEEP_FINISHED if holder.has_duplicate else 0):
        finished = Finished(until, holder.task_id, holder.attempt, now if outcome is Outcome.RESULT else 0)
        record.endings = [*record.endings, finished][-_MOST_FINISHED:]


def _comes_after(number: str, other: str) -> bool:
    retries, replacements, *slot = map(int, number.split("."))
    other_retries, other_replacements, *other_slot = map(int, other.split("."))
    return slot == other_slot and (replacements, retries) > (other_replacements, other_retries)
