"""Tells deferred calls when to come back, one after another, so that a backlog costs about two deliveries a call."""

from celery_dblock.locks import rates
from celery_dblock.locks.calls import Call, Limits, Turn
from celery_dblock.locks.state import Holder, Line, LockState
from celery_dblock.util.units import MILLISECOND, SECOND

NEARLY = 250 * MILLISECOND
"""A call this close to its turn waits in place."""

_FIRST_GUESS = 100 * MILLISECOND
_HANDOVER = 10 * MILLISECOND
_LULL = 200 * MILLISECOND
_SCOUTS = 20


def likely_end(holder: Holder, line: Line | None, now: int) -> int:
    """When a holder will probably release. One that has outlasted recent runs gets half as long again."""
    usual = holder.token + (line.run_time if line else 0)
    guess = usual if usual > now else now + (now - usual) // 2
    return min(max(guess, now + _HANDOVER), holder.expires)


def wait(state: LockState, now: int, call: Call, opening: int) -> tuple[int, Turn]:
    """How long a refused call should stay away, and the turn that it holds."""
    line, turn = state.line, call.turn
    step = _step(call.limits, line)
    silence = SECOND + 3 * step
    if line is None or now > line.heard + silence:
        # Nobody came for the last turns: those calls were revoked, expired or purged.
        line = Line(0, opened=now, next_turn=0, heard=0, joined=now, scouts=0, run_time=line.run_time if line else 0)
    if turn and turn.line == line.opened and turn.at > now + _HANDOVER:
        return _delay(turn, now, silence), turn
    if turn and opening - now <= call.patience:
        return opening - now, turn

    at = max(line.next_turn, opening)
    heard = at if line.next_turn <= now else max(line.heard, now) if turn else line.heard
    # A line that has just died still looks alive. So the first calls after a lull check on it while they wait,
    # which the bulk of a backlog need not.
    scouts = 0 if turn or line.next_turn <= now else _SCOUTS if now - line.joined > _LULL else line.scouts
    state.line = line._replace(
        expires=at + step + silence,
        next_turn=at + step,
        heard=heard,
        joined=line.joined if turn else now,
        scouts=max(scouts - 1, 0),
    )
    turn = Turn(line.opened, at, now if scouts else 0)
    return _delay(turn, now, silence), turn


def note_start(state: LockState, now: int, call: Call) -> None:
    if state.line and call.turn and call.turn.line == state.line.opened and call.turn.at <= now + NEARLY:
        state.line = state.line._replace(heard=max(state.line.heard, now))


def note_run(state: LockState, run_time: int) -> None:
    if line := state.line:
        # It falls faster than it rises: too long a guess leaves the lock idle, too short a one costs a delivery.
        weight = 1 if not line.run_time else 2 if run_time < line.run_time else 3
        state.line = line._replace(run_time=max(line.run_time + (run_time - line.run_time) // weight, 1))


def _step(limits: Limits, line: Line | None) -> int:
    run_time = line.run_time + _HANDOVER if line and line.run_time else _FIRST_GUESS
    return max(
        limits.interval or 0,
        rates.spacing(limits.rate) if limits.rate else 0,
        run_time // limits.concurrency if limits.concurrency else 0,
    )


def _delay(turn: Turn, now: int, silence: int) -> int:
    if turn.scouting_since:
        return min(turn.at - now, max(silence + NEARLY, now - turn.scouting_since))
    return turn.at - now
