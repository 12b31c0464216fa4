"""``lock_unique``: the sender merges a call into an equal one that is queued or running."""

from celery_dblock.policy.model import Drop, Submission
from celery_dblock.policy.record import LockRecord, Mark


def enqueue(record: LockRecord, now: int, call: Submission) -> Drop | None:
    """Mark the call as queued, or else name the earlier call that makes it needless."""
    if any(mark.task_id == call.task_id for mark in record.queued_marks):
        return None
    queued = next((mark for mark in record.queued_marks if _stands_in(record, mark.task_id, call)), None)
    if call.may_merge and queued:
        return Drop("queued", queued.task_id, queued.expires - now)
    if call.may_merge and (started := _started_call(record, now, call)):
        return started
    if not queued:
        mark = Mark(now + call.countdown + call.limits.unique_ttl, call.task_id)
        record.set_queued_marks([*record.queued_marks, mark])
        record.note_origin(call.task_id, call.origin)
    return None


def _started_call(record: LockRecord, now: int, call: Submission) -> Drop | None:
    """A caller that asked for an error needs no result, so for it anybody who is in the way counts."""
    # Coalescing promises a run after the last call, so one that is already running does not count.
    if call.on_conflict == "coalesce":
        return None
    for holder in record.live_holders(now):
        if call.raises or _stands_in(record, holder.task_id, call):
            return Drop("held", holder.task_id, holder.expires - now)
    start, interval = record.start, call.limits.interval
    if call.on_conflict == "drop" and interval and start and (call.raises or _stands_in(record, start.task_id, call)):
        left = start.at + interval - now
        return Drop("interval", start.task_id, left) if left > call.countdown else None
    return None


def _stands_in(record: LockRecord, task_id: str | None, call: Submission) -> bool:
    """Whether an earlier call does the same work, and stores a result if this call's sender will wait for one."""
    if task_id is None:
        return False
    origin = record.origin_of(task_id)
    return origin.task == call.origin.task and (origin.has_result or not call.origin.has_result)
