"""Tells a message that was only handed back from one whose run was cut short.

Under ``acks_late`` the broker hands back both kinds, and some brokers do not even say that they have. Work that has
started must not be dropped. So a run that could be dropped leaves its id in the record, until it has finished.
"""

from celery_dblock.policy.model import Attempt
from celery_dblock.policy.record import LockRecord, Unfinished
from celery_dblock.util.units import DAY

_KEEP_UNFINISHED = 7 * DAY
"""This is far longer than a broker takes to hand back the messages of a dead worker."""

_MOST_DEATHS = 100


def was_cut_short(record: LockRecord, attempt: Attempt) -> bool:
    return attempt.leaves_trace and any(run.task_id == attempt.call_id for run in record.unfinished)


def never_started(record: LockRecord, attempt: Attempt) -> bool:
    """Whether the record shows for sure that no run of this call has been cut short."""
    traced = {run.task_id for run in record.unfinished}
    if not attempt.leaves_trace or attempt.may_run_unlocked or attempt.call_id in traced or None in traced:
        return False
    # Workers of earlier releases leave no trace. An eviction, or a holder without one, may be a sign of such a worker.
    return not record.ousted and all(holder.task_id in traced for holder in record.holders)


def note_unfinished(record: LockRecord, now: int, task_id: str | None) -> None:
    """Remember a run until `note_finish`. With None, remember that there are runs which the record does not name."""
    runs = [run for run in record.unfinished if run.task_id != task_id]
    if task_id and len(runs) >= len(record.holders) + _MOST_DEATHS:
        running = {holder.task_id for holder in record.holders}
        runs = [*(run for run in runs if run.task_id and run.task_id in running), Unfinished(runs[-1].expires, None)]
    record.unfinished = [*runs, Unfinished(now + _KEEP_UNFINISHED, task_id)]


def note_finish(record: LockRecord, task_id: str | None) -> None:
    if task_id and record.unfinished:
        record.unfinished = [run for run in record.unfinished if run.task_id != task_id]
