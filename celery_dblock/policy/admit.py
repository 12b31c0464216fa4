"""Decides whether a call runs, is dropped, waits or is discarded.

Besides its holders, a record has *marks*, which name unique, coalesced and debounced calls that have not started yet.
It lists the *lanes* of parked calls that wait for the lock, and tells calls that wait in the broker when to come back.
"""

from dataclasses import replace

from celery_dblock.policy import (
    concurrency,
    debounce,
    done,
    duplicates,
    interval,
    lanes,
    marks,
    pauses,
    rate,
    redelivery,
    turns,
    waiters,
)
from celery_dblock.policy.model import Arrival, Attempt, Decision, Drop, Owner, Run, Wait
from celery_dblock.policy.record import USUAL_ORIGIN, LockRecord
from celery_dblock.util.units import MILLISECOND

_LEAST_TIME_IN_BROKER = 250 * MILLISECOND
"""For a call that takes turns with lanes from there. It comes back again and again, and its message may be large."""


def decide(record: LockRecord, now: int, attempt: Attempt, owner: Owner) -> Decision:
    """Decide at one key, and change its record to match. This neither sleeps nor raises.

    Every limit is checked before any is charged, so a call that one of them refuses uses up none of the others.
    """
    limits = attempt.limits
    # Most keys are free and have no record. Every check below would pass, so skip them.
    if record.is_empty and not (limits.debounce or limits.pause or limits.closed_by):
        return _admit(record, now, attempt, owner)
    if holder := record.holder(owner.id):
        # This very request was admitted before, and only the store's reply was lost.
        return Run(holder, True, record.start)
    if attempt.is_main:
        if not attempt.is_repeat and (
            redelivery.was_cut_short(record, attempt) or duplicates.was_resent(record, attempt)
        ):
            attempt = attempt._replace(arrival=Arrival.DUPLICATE)
        checks = (done.check, duplicates.check, debounce.check)
        if refusal := next(filter(None, (check(record, now, attempt) for check in checks)), None):
            return refusal
        if attempt.arrival is Arrival.REDELIVERED and redelivery.never_started(record, attempt):
            attempt = attempt._replace(arrival=Arrival.FIRST)
    if attempt.counts_as_start and (wait := pauses.check(record, now, limits)):
        return _wait_whatever_the_policy(record, now, attempt, wait)
    wait = check_limits(record, now, attempt)
    if limits.own and not check_limits(record, now, attempt._replace(limits=limits.own)):
        if wait := wait or lanes.check(record, now, attempt):
            return _wait_whatever_the_policy(record, now, attempt, wait)
    # A call that would be dropped is judged by the limits alone, or any backlog would drop it.
    elif wait is None and (record.lanes or record.overflows) and _on_conflict(record, attempt) != "drop":
        wait = lanes.check(record, now, attempt)
    if wait:
        return _drop_or_wait(record, now, attempt, wait)
    if record.lanes:
        lanes.note_start(record, now, attempt)
    turns.note_start(record, now, attempt)
    if attempt.is_main:
        debounce.note_start(record, attempt)
        marks.remove(record, now, attempt.call_id)
        duplicates.note_start(record, attempt)
    evicted = concurrency.make_room(record, now, attempt)
    run = _admit(record, now, attempt, owner)
    if record.lanes:
        lanes.pass_turn_on(record, now, attempt)
    return replace(run, evicted=evicted) if evicted else run


def check_limits(record: LockRecord, now: int, attempt: Attempt) -> Wait | None:
    """Return the refusal of the limit that lasts longest."""
    waits = [wait for limit in (concurrency, interval, rate) if (wait := limit.check(record, now, attempt))]
    return max(waits, key=lambda wait: wait.delay) if waits else None


def note_wait_elsewhere(record: LockRecord, now: int, attempt: Attempt, delay: int) -> None:
    """Keep the marks of a call that another of its keys has refused."""
    if not attempt.is_parked:
        marks.extend(record, now, attempt._replace(on_conflict="defer"), delay)


def _admit(record: LockRecord, now: int, attempt: Attempt, owner: Owner) -> Run:
    start_before = record.start
    if attempt.counts_as_start:
        interval.count_start(record, now, attempt)
        if attempt.limits.rate or record.windows:
            rate.count_start(record, now, attempt.limits.rates, attempt.limits.cost)
    run = concurrency.add_holder(record, now, attempt, owner, start_before)
    if attempt.leaves_trace:
        # The release of a holder that is not recorded never reaches the store, so it could not remove its own trace.
        redelivery.note_unfinished(record, now, attempt.call_id if run.recorded else None)
    if (attempt.origin != USUAL_ORIGIN or record.origins) and attempt.is_main:
        record.note_origin(attempt.call_id, attempt.origin)
    return run


def _wait_whatever_the_policy(record: LockRecord, now: int, attempt: Attempt, wait: Wait) -> Decision:
    decision = _drop_or_wait(record, now, attempt._replace(on_conflict="defer"), wait)
    return replace(decision, may_drop_later=attempt.on_conflict == "drop") if isinstance(decision, Wait) else decision


def _on_conflict(record: LockRecord, attempt: Attempt) -> str:
    """Work that may have started is never dropped, and neither is the last call of a debounced burst."""
    must_wait = attempt.is_repeat or attempt.limits.debounce or interval.was_started_by(record, attempt)
    return "defer" if must_wait else attempt.on_conflict


def _drop_or_wait(record: LockRecord, now: int, attempt: Attempt, wait: Wait) -> Drop | Wait:
    """Apply ``lock_on_conflict`` to a call that cannot start."""
    on_conflict, reason, holder = _on_conflict(record, attempt), wait.reason, wait.holder
    if on_conflict == "coalesce" and record.pending and record.pending.task_id != attempt.call_id:
        on_conflict, reason, holder = "drop", "coalesced", record.pending.task_id
    if on_conflict == "drop":
        marks.remove(record, now, attempt.call_id)
        return Drop(reason, holder, wait.retry_after)
    delay, turn = wait.delay, None
    if lanes.join(record, now, attempt, wait):
        delay = max(waiters.time_away(attempt, wait), _LEAST_TIME_IN_BROKER) if attempt.waits_in_broker else delay
    elif attempt.waits_in_broker and on_conflict == "defer" and _comes_back_in_turn(attempt, wait):
        delay, turn = turns.assign(record, now, attempt, now + wait.delay)
    if not attempt.is_parked:
        marks.extend(record, now, attempt, delay)
    return Wait(reason, holder, wait.retry_after, delay, turn)


def _comes_back_in_turn(attempt: Attempt, wait: Wait) -> bool:
    """A line moves at the pace of the limits, so it is of no use while they let nothing through."""
    if attempt.is_manual and attempt.limits.interval and attempt.passes_interval:
        return False
    return not (attempt.limits.debounce or wait.reason == "paused" or attempt.limits.closed_by)
