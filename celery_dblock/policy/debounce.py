"""``lock_debounce``: of a burst of calls only the last one runs, once the calls have paused.

A sender joins the burst before it publishes, and the publish may fail. So a call supersedes earlier ones only once it
is known to have been sent. Until then they all stay in the record as *candidates*.
"""

from celery_dblock.policy.marks import ALLOWED_LATENESS
from celery_dblock.policy.model import Attempt, Drop, Submission, Wait
from celery_dblock.policy.record import Burst, LockRecord, Mark
from celery_dblock.util.units import SECOND

_MOST_CANDIDATES = 100


def join_burst(record: LockRecord, now: int, call: Submission) -> tuple[int, bool]:
    """Make a call the latest of its burst. Returns how long it must wait, and whether to call `note_sent` for it."""
    limits, before = call.limits, record.burst
    if before and before.task_id == call.task_id and before.began:
        return max(before.due - now, 0), bool(_candidates(record))
    began = before.began if before and before.began else now
    due = now + (limits.debounce or 0)
    if limits.debounce_max:
        if before and began + limits.debounce_max <= now:
            # The burst's last call may still be queued. Protect it, or a steady stream would supersede every call.
            record.overdue = record.overdue or Mark(now + limits.debounce_max + ALLOWED_LATENESS, before.task_id)
            began = now
        due = min(due, began + limits.debounce_max)
    # One that has started counts too, since it is handed back if its run is cut short.
    earlier = _candidates(record) or ([before] if before and before.task_id != call.task_id else [])
    record.burst = Burst(max(due, now + call.countdown) + limits.unique_ttl, call.task_id, began, due)
    _set_candidates(record, [*earlier[:1], *earlier[1:][2 - _MOST_CANDIDATES :], record.burst])
    return due - now, bool(earlier)


def note_sent(record: LockRecord, now: int, task_id: str) -> None:
    """A call's message has been published, so the calls before it are superseded for good."""
    candidates = _candidates(record)
    for position, candidate in enumerate(candidates):
        if candidate.task_id == task_id:
            _set_candidates(record, candidates[position:])


def withdraw(record: LockRecord, now: int, task_id: str) -> None:
    """A call could not be published. If it was the latest, the one before it is the latest again."""
    others = [candidate for candidate in _candidates(record) if candidate.task_id != task_id]
    if record.burst and record.burst.task_id == task_id:
        record.burst = others[-1] if others else None
    _set_candidates(record, others)


def check(record: LockRecord, now: int, attempt: Attempt) -> Drop | Wait | None:
    """Drop a call that a later one has superseded, and make the latest wait for the pause.

    A retry passes, and so does a slot that must not be dropped. A redelivered message does not, because it may be a
    superseded call that was only waiting for its ETA.
    """
    if not attempt.limits.debounce or attempt.retries or (attempt.is_repeat and attempt.slot):
        return None
    if not attempt.joined_burst:
        join_burst(record, now, Submission(attempt.limits, attempt.call_id))
    note_sent(record, now, attempt.call_id)
    burst, candidates = record.burst, _candidates(record)
    if burst is None or (record.overdue and record.overdue.task_id == attempt.call_id):
        return None
    if candidates and candidates[0].task_id == attempt.call_id:
        return _wait_for_senders(now, candidates[0], burst)
    if burst.task_id != attempt.call_id:
        return Drop("superseded", burst.task_id)
    return Wait("debounce", None, burst.due - now, burst.due - now) if burst.due > now else None


def note_start(record: LockRecord, attempt: Attempt) -> None:
    """Once the latest call starts, an overdue call from before it is no longer needed."""
    if record.burst and record.burst.task_id == attempt.call_id:
        record.overdue = None


def _wait_for_senders(now: int, own: Burst, latest: Burst) -> Wait | None:
    """No later call is known to have been sent. If none has shown up well after it was due, its sender has died."""
    left = latest.due + ALLOWED_LATENESS - now
    return Wait("debounce", None, left, min(left, max(SECOND, abs(now - own.due)))) if left > 0 else None


def _candidates(record: LockRecord) -> list[Burst]:
    """The list is void once its last call has started, or a sender of an earlier release has joined the burst."""
    burst, candidates = record.burst, list(record.candidates)
    return candidates if burst and burst.began and candidates and candidates[-1].task_id == burst.task_id else []


def _set_candidates(record: LockRecord, candidates: list[Burst]) -> None:
    if len(candidates) > 1 or record.candidates:
        record.candidates = candidates if len(candidates) > 1 else []
