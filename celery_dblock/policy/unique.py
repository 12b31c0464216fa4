"""``lock_unique``: the sender merges a call into an equal one that is queued or running."""

from celery_dblock.policy.model import Drop, Submission
from celery_dblock.policy.record import LockRecord, Mark


def enqueue(record: LockRecord, now: int, call: Submission) -> Drop | None:
    """Mark the call as queued, or else name the earlier call that makes it needless."""
    if record.queued and record.queued.task_id == call.task_id:
        return None
    if call.may_merge and (earlier := _earlier_call(record, now, call)):
        return earlier
    if not record.queued:
        record.queued = Mark(now + call.countdown + call.limits.unique_ttl, call.task_id)
    return None


def _earlier_call(record: LockRecord, now: int, call: Submission) -> Drop | None:
    if record.queued:
        return Drop("queued", record.queued.task_id, record.queued.expires - now)
    # Coalescing promises a run after the last call, so one that is already running does not count.
    if call.on_conflict == "coalesce":
        return None
    for holder in record.live_holders(now):
        if holder.task_id:
            return Drop("held", holder.task_id, holder.expires - now)
    start, interval = record.start, call.limits.interval
    if call.on_conflict == "drop" and interval and start and start.task_id:
        left = start.at + interval - now
        return Drop("interval", start.task_id, left) if left > call.countdown else None
    return None
