"""Notes about calls that have not started, for ``lock_unique``, "coalesce" and ``lock_debounce``.

Each note expires, so that a lost message cannot block a key for good.
"""

from typing import NamedTuple

from celery_dblock.locks.calls import Call, Limits, Refusal
from celery_dblock.locks.state import Burst, LockState, Mark
from celery_dblock.util.units import MINUTE

_LATE = MINUTE
"""How long after it is due a call that stands in for others is still counted on."""


class Sending(NamedTuple):
    """A call that is about to be published."""

    limits: Limits
    task_id: str
    delay: int
    may_merge: bool = False
    drops: bool = False
    coalesces: bool = False


def enqueue(state: LockState, now: int, sending: Sending) -> Refusal | None:
    """Mark a unique call as queued, or name the earlier call that makes it needless."""
    if state.queued and state.queued.task_id == sending.task_id:
        return None
    if sending.may_merge and (earlier := _earlier_call(state, now, sending)):
        return earlier
    if not state.queued:
        state.queued = Mark(now + sending.delay + sending.limits.unique_ttl, sending.task_id)
    return None


def _earlier_call(state: LockState, now: int, sending: Sending) -> Refusal | None:
    if state.queued:
        return Refusal("drop", "queued", state.queued.task_id, state.queued.expires - now)
    if sending.coalesces:
        return None
    for holder in state.live_holders(now):
        if holder.task_id:
            return Refusal("drop", "held", holder.task_id, holder.expires - now)
    start, interval = state.start, sending.limits.interval
    if sending.drops and interval and start and start.task_id and start.at + interval > now + sending.delay:
        return Refusal("drop", "interval", start.task_id, start.at + interval - now)
    return None


def join_burst(state: LockState, now: int, sending: Sending) -> tuple[int, Burst | None]:
    """Make a call the latest of its burst. Returns how long it must wait, and the burst as it was."""
    limits, before = sending.limits, state.burst
    if before and before.task_id == sending.task_id and before.began:
        return max(before.due - now, 0), None
    began = before.began if before and before.began else now
    due = now + (limits.debounce or 0)
    if limits.debounce_max:
        if before and began + limits.debounce_max <= now:
            # Its last call may still be in the queue. A stream must not keep superseding it there.
            state.overdue = state.overdue or Mark(now + limits.debounce_max + _LATE, before.task_id)
            began = now
        due = min(due, began + limits.debounce_max)
    state.burst = Burst(max(due, now + sending.delay) + limits.unique_ttl, sending.task_id, began, due)
    return due - now, before


def check_burst(state: LockState, now: int, call: Call) -> Refusal | None:
    """Refuse a debounced call that is superseded, or early."""
    if not call.noted:
        join_burst(state, now, Sending(call.limits, call.name, 0))
    burst = state.burst
    if burst is None or (state.overdue and state.overdue.task_id == call.name):
        return None
    if burst.task_id != call.name:
        return Refusal("drop", "superseded", burst.task_id, 0)
    if burst.due > now:
        return Refusal("defer", "debounce", None, burst.due - now, burst.due - now)
    return None


def keep(state: LockState, now: int, call: Call, delay: int) -> None:
    """A deferred call's notes last until it is back."""
    back = now + min(delay, call.limits.max_delay)
    if call.policy == "coalesce" and not call.resumed:
        state.pending = Mark(back + _LATE, call.name)
    if state.queued and state.queued.task_id == call.name:
        state.queued = Mark(back + call.limits.unique_ttl, call.name)
    if state.overdue and state.overdue.task_id == call.name:
        state.overdue = Mark(back + _LATE, call.name)
    if state.burst and state.burst.task_id == call.name:
        state.burst = state.burst._replace(expires=back + call.limits.unique_ttl)


def withdraw(state: LockState, now: int, task_id: str, burst_before: Burst | None = None) -> None:
    """Forget a call that no longer waits. If it was never sent, its burst goes back to what it was."""
    if state.queued and state.queued.task_id == task_id:
        state.queued = None
    if state.pending and state.pending.task_id == task_id:
        state.pending = None
    if state.overdue and state.overdue.task_id == task_id:
        state.overdue = None
    if state.burst and state.burst.task_id == task_id:
        # The burst stays on record, so that its earlier calls are dropped however late they arrive.
        state.burst = burst_before or state.burst._replace(began=0)
