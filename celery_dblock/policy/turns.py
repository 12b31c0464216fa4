"""Tells calls that wait in the broker when to come back, one after another, so that each is delivered few times."""

from celery_dblock.policy import rate
from celery_dblock.policy.model import Attempt, Limits, Turn
from celery_dblock.policy.record import Holder, Line, LockRecord
from celery_dblock.util.units import MILLISECOND, SECOND

_NEARLY_FREE = 250 * MILLISECOND
"""A call whose turn has come keeps it, if the lock is expected to be free at most this much later."""

_ASSUMED_RUN_TIME = 100 * MILLISECOND
"""Used until a run has been measured."""

_HANDOVER_TIME = 10 * MILLISECOND

_GAP_BEFORE_PROBES = 200 * MILLISECOND
_PROBES = 20


def likely_end(holder: Holder, line: Line | None, now: int) -> int:
    """Guess when a holder will release. If it has overrun the usual run time, expect half that overrun again."""
    usual = holder.token + (line.run_time if line else 0)
    guess = usual if usual > now else now + (now - usual) // 2
    return min(max(guess, now + _HANDOVER_TIME), holder.expires)


def assign(record: LockRecord, now: int, attempt: Attempt, free_at: int) -> tuple[int, Turn]:
    """Return how long a refused call should stay away, and its turn. The lock is expected to be free at `free_at`."""
    line, turn = record.line, attempt.turn
    step = time_between_turns(attempt.limits, line)
    idle_limit = SECOND + 3 * step
    if line is None or now > line.last_active + idle_limit:
        # Nobody came for the last few turns, so those calls were revoked, expired or purged. Open a new line.
        line = Line(0, now, 0, last_active=0, last_joined=now, probes_left=0, run_time=line.run_time if line else 0)
    if turn and turn.line == line.opened and turn.at > now + _HANDOVER_TIME:
        return _delay(turn, now, idle_limit), turn
    if turn and free_at <= turn.at + min(step // 2, _NEARLY_FREE):
        return free_at - now, turn

    at, is_first = max(line.next_turn, free_at), line.next_turn <= now
    # A line whose calls have just been revoked still looks active. So the first calls to join it after a gap come back
    # early to check on it. The bulk of a backlog, which arrives with no gap, need not.
    probes = 0 if turn or is_first else _PROBES if now - line.last_joined > _GAP_BEFORE_PROBES else line.probes_left
    record.line = line._replace(
        expires=at + step + idle_limit,
        next_turn=at + step,
        last_active=at if is_first else max(line.last_active, now) if turn else line.last_active,
        last_joined=line.last_joined if turn else now,
        probes_left=max(probes - 1, 0),
    )
    turn = Turn(line.opened, at, now if probes else 0)
    return _delay(turn, now, idle_limit), turn


def note_start(record: LockRecord, now: int, attempt: Attempt) -> None:
    """A call that starts on its turn shows that the line is still active."""
    line, turn = record.line, attempt.turn
    if line and turn and turn.line == line.opened and turn.at <= now + _NEARLY_FREE:
        record.line = line._replace(last_active=max(line.last_active, now))


def note_run_time(record: LockRecord, run_time: int) -> None:
    """The estimate falls faster than it rises: too high leaves the lock idle, while too low only costs a delivery."""
    if line := record.line:
        weight = 1 if not line.run_time else 2 if run_time < line.run_time else 3
        record.line = line._replace(run_time=max(line.run_time + (run_time - line.run_time) // weight, 1))


def time_between_turns(limits: Limits, line: Line | None) -> int:
    run_time = line.run_time + _HANDOVER_TIME if line and line.run_time else _ASSUMED_RUN_TIME
    return max(
        limits.interval or 0,
        *(rate.spacing(each) * limits.cost for each in limits.rates),
        run_time * limits.weight // limits.concurrency if limits.concurrency else 0,
    )


def _delay(turn: Turn, now: int, idle_limit: int) -> int:
    """A probing call comes back once an abandoned line would show, and then at doubling intervals."""
    if turn.probing_since:
        return min(turn.at - now, max(idle_limit + _NEARLY_FREE, now - turn.probing_since))
    return turn.at - now
