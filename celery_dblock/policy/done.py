"""``lock_done_for``: once a run has succeeded, the other calls on its key are dropped."""

from celery_dblock.policy import marks
from celery_dblock.policy.model import Attempt, Discard, Drop, Limits
from celery_dblock.policy.record import Done, Finished, LockRecord


def check(record: LockRecord, now: int, attempt: Attempt) -> Drop | Discard | None:
    if not (record.done and (left := time_left(record, now, attempt.limits))):
        return None
    marks.remove(record, now, attempt.call_id)
    _, at, task_id = record.done
    if task_id != attempt.call_id:
        return Drop("done", task_id, left)
    # A copy of the run's own message must leave the result alone. If that is missing, it still must not run.
    return Discard("finished", task_id, left, result_age=max(now - at, 1), may_be_needed=False, drop_reason="done")


def time_left(record: LockRecord, now: int, limits: Limits) -> int:
    """A task that shares the lock without the option is not stopped, and a shorter option ends the time sooner."""
    if record.done is None or limits.done_for is None:
        return 0
    return max(min(record.done.expires, record.done.at + limits.done_for) - now, 0)


def note_success(record: LockRecord, now: int, task_id: str | None, done_for: int) -> None:
    record.done = Done(now + done_for, now, task_id)
    # The first release keeps a record for only an hour after the last part that it knows. This ending names no task.
    record.endings = [*(ending for ending in record.endings if ending.task_id), Finished(now + done_for, "", "0.0", 0)]
