"""Decides whether a call may start. All limits are judged first, so a refused call uses up none of them."""

from celery_dblock.locks import marks, rates, turns
from celery_dblock.locks.calls import Call, Grant, Obstacle, Refusal
from celery_dblock.locks.holders import oust
from celery_dblock.locks.state import Holder, LockState, Start
from celery_dblock.util.units import MILLISECOND

_MOMENT = 20 * MILLISECOND

_MOST_UNLIMITED_HOLDERS = 16
"""Without a concurrency limit, holders are recorded only up to this number, to bound the record."""


def admit(state: LockState, now: int, call: Call, host: str, pid: int) -> Grant | Refusal:
    if not vars(state) and not call.limits.debounce:
        return _start(state, now, call, host, pid)
    if holder := state.holder(call.owner):
        return Grant(holder, recorded=True)
    if refusal := _check_copies(state, now, call):
        return refusal
    # A message that the broker hands back may be a superseded one that only waited for its ETA.
    is_debounced = call.limits.debounce and not call.is_retry and not (call.resumed and call.slot)
    if is_debounced and (refusal := marks.check_burst(state, now, call)):
        return refusal
    if obstacle := _obstacle(state, now, call):
        return _refuse(state, now, call, obstacle)
    if state.burst and state.burst.task_id == call.name:
        state.overdue = None
    marks.withdraw(state, now, call.name)
    turns.note_start(state, now, call)
    _forget_later_attempts(state, call)
    limit = call.limits.concurrency
    crowded = len(state.holders) >= (limit or _MOST_UNLIMITED_HOLDERS)
    oust(state, now, lambda holder: holder.expires <= now and (crowded or holder.task_id == call.name))
    return _start(state, now, call, host, pid)


def _check_copies(state: LockState, now: int, call: Call) -> Refusal | None:
    """A message waits while its own id holds the lock, and is discarded if this very attempt has finished."""
    if call.task_id is None:
        return None
    for holder in state.live_holders(now):
        if holder.task_id == call.task_id:
            delay = turns.likely_end(holder, None, now) - now
            if holder.attempt == call.attempt:
                state.replace_holder(holder, holder._replace(watched=True))
            elif call.patience > _MOMENT:
                # A retry is published just before the attempt that made it releases.
                delay = _MOMENT
            return Refusal("defer", "copy", holder.task_id, holder.expires - now, delay, call.turn)
    # An id that the user gives to one call after another is no copy, unless the interval would refuse it anyway.
    if not call.rerun and (call.resumed or _began_interval(state, call)):
        for ending in state.endings:
            if ending.task_id == call.task_id and ending.attempt == call.attempt:
                marks.withdraw(state, now, call.name)
                # The copy may have to come back, while it waits to learn whether the result was stored.
                kept = ending._replace(expires=max(ending.expires, now + call.limits.max_delay))
                state.endings = [kept if other is ending else other for other in state.endings]
                age = ending.result_at and now - ending.result_at
                return Refusal("discard", "finished", ending.task_id, 0, result_age=age)
    return None


def _forget_later_attempts(state: LockState, call: Call) -> None:
    """An attempt that runs again makes its retries again, and those are no copies."""
    for ending in state.endings:
        if ending.task_id == call.task_id and _comes_after(ending.attempt, call.attempt):
            state.endings = [other for other in state.endings if other is not ending]


def _comes_after(attempt: str, other: str) -> bool:
    retries, nesting, *slot = map(int, attempt.split("."))
    other_retries, other_nesting, *other_slot = map(int, other.split("."))
    return slot == other_slot and (nesting, retries) > (other_nesting, other_retries)


def _obstacle(state: LockState, now: int, call: Call) -> Obstacle | None:
    """Whichever limit stands in the way for longest."""
    limits, found = call.limits, []
    live = state.live_holders(now)
    if limits.concurrency and len(live) >= limits.concurrency:
        opening = min(turns.likely_end(holder, state.line, now) for holder in live)
        found.append(Obstacle("held", live[0].task_id, min(live).expires, opening))
    if limits.interval and state.start and not _continues(state, call):
        until = state.start.at + limits.interval
        if _counts_as(state, now, call) < until:
            found.append(Obstacle("interval", state.start.task_id, max(until, now), max(until, now)))
    if limits.rate and (until := rates.next_start(state.windows, limits.rate)) > now:
        found.append(Obstacle("rate", None, until, until))
    return max(found, key=lambda obstacle: obstacle.opening, default=None)


def _began_interval(state: LockState, call: Call) -> bool:
    # An entry may give all its slots one id.
    return state.start is not None and state.start.task_id == call.name and state.start.at >= (call.slot or 0)


def _continues(state: LockState, call: Call) -> bool:
    """Whether the call carries on a run that the interval has already counted."""
    return call.is_retry or _began_interval(state, call)


def _counts_as(state: LockState, now: int, call: Call) -> int:
    """The time that the interval takes for the call's start: its slot, if it has one and has not had to outwait it."""
    if call.slot is None:
        return now
    if _began_interval(state, call):
        return min(call.slot, now)
    too_soon = state.start and call.slot < state.start.at + (call.limits.interval or 0)
    return now if too_soon and (call.policy != "drop" or call.resumed) else min(call.slot, now)


def _refuse(state: LockState, now: int, call: Call, obstacle: Obstacle) -> Refusal:
    reason, holder, retry_after = obstacle.reason, obstacle.holder, obstacle.until - now
    policy = call.policy
    if call.resumed or call.limits.debounce or _began_interval(state, call):
        policy = "defer"
    elif policy == "coalesce" and state.pending and state.pending.task_id != call.name:
        policy, reason, holder = "drop", "coalesced", state.pending.task_id
    if policy == "drop":
        marks.withdraw(state, now, call.name)
        return Refusal("drop", reason, holder, retry_after)
    delay, turn = obstacle.opening - now, None
    if call.queues and policy == "defer" and not call.limits.debounce:
        delay, turn = turns.wait(state, now, call, obstacle.opening)
    marks.keep(state, now, call, delay)
    return Refusal("defer", reason, holder, retry_after, delay, turn)


def _start(state: LockState, now: int, call: Call, host: str, pid: int) -> Grant:
    limits = call.limits
    # A call that begins anew, after a kill or a lost reply, begins its interval anew.
    if (limits.interval or state.start) and call.counts and not call.is_retry:
        # A task that shares the lock may have a longer interval, and needs to see this start too.
        before = state.start or Start(0, 0, 0, None)
        expires = max(before.expires, now + (limits.interval or 0))
        state.start = Start(expires, _counts_as(state, now, call), limits.interval or before.interval, call.task_id)
    if (limits.rate or state.windows) and call.counts:
        state.windows = rates.with_start(state.windows, limits.rate, now)
    holder = Holder(now + limits.ttl, call.owner, now, call.task_id, call.attempt, host, pid, limits.concurrency)
    recorded = limits.concurrency is not None or len(state.holders) < _MOST_UNLIMITED_HOLDERS
    if recorded:
        state.holders = [*state.holders, holder]
    return Grant(holder, recorded)
