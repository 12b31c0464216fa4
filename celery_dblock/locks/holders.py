"""What happens to a holder after its start: it renews, releases, dies, or is put out."""

from collections.abc import Callable
from typing import Literal

from celery_dblock.locks import turns
from celery_dblock.locks.state import LINGER, Ending, Holder, LockState, Ousted
from celery_dblock.util.units import HOUR

Outcome = Literal["result", "handed on", "unfinished"]
"""How an attempt ended. Only an unfinished one leaves work for a copy of its message."""

_KEEP_ENDING = HOUR
_MOST_ENDINGS = 100


def renew(state: LockState, now: int, mine: Holder, ttl: int) -> bool:
    """Extend a lease, even one that has lapsed, unless somebody took it over."""
    if stored := state.holder(mine.owner):
        state.replace_holder(stored, stored._replace(expires=now + ttl))
        return True
    if _was_ousted(state, mine) or (mine.limit and len(state.live_holders(now)) >= mine.limit):
        return False
    # Nobody put it out, so the store must have lost its data.
    state.holders = [*state.holders, mine._replace(expires=now + ttl)]
    return True


def release(state: LockState, now: int, owner: str, outcome: Outcome) -> Holder | None:
    if (stored := state.holder(owner)) is None:
        return None
    state.holders = [holder for holder in state.holders if holder is not stored]
    turns.note_run(state, now - stored.token)
    if outcome != "unfinished" and stored.task_id:
        # A copy passes its own interval, so it must find the ending for as long as that lasts.
        until = state.start.expires if state.start and state.start.task_id == stored.task_id else 0
        if until := max(until, now + _KEEP_ENDING if stored.watched else 0):
            ending = Ending(until, stored.task_id, stored.attempt, now if outcome == "result" else 0)
            state.endings = [*state.endings, ending][-_MOST_ENDINGS:]
    return stored


def hand_back(state: LockState, now: int, mine: Holder, outcome: Outcome) -> bool:
    """Release, and tell whether the lease had lasted until now."""
    return release(state, now, mine.owner, outcome) is not None or not _was_ousted(state, mine)


def bury(state: LockState, now: int, task_id: str, host: str, pid: int) -> None:
    """Free what a process held for a task, once it is dead."""
    for holder in state.holders:
        if (holder.task_id, holder.host, holder.pid) == (task_id, host, pid):
            release(state, now, holder.owner, "unfinished")


def clear(state: LockState, now: int, reset: bool) -> bool:
    """Free a key's holders and queued marks, and with `reset` its interval and rate. Tells whether there were any."""
    found = bool(state.live_holders(now) or state.queued or state.pending or state.overdue)
    oust(state, now, lambda holder: True)
    parts = ["queued", "pending", "overdue"]
    if reset:
        found = found or bool(state.start or state.windows)
        parts += ["start", "windows", "line"]
    for part in parts:
        if getattr(state, part):
            setattr(state, part, None)
    return found


def oust(state: LockState, now: int, chosen: Callable[[Holder], bool]) -> None:
    if tokens := [holder.token for holder in state.holders if chosen(holder)]:
        until = max(now, max(state.holders).expires) + LINGER
        state.ousted = Ousted(until, max(*tokens, state.ousted.token if state.ousted else 0))
        state.holders = [holder for holder in state.holders if not chosen(holder)]


def _was_ousted(state: LockState, mine: Holder) -> bool:
    return state.ousted is not None and state.ousted.token >= mine.token
