"""How the lanes that wait for one lock take turns, and why a newcomer does not pass them.

The record lists the waiting lanes, next first, and a lane goes to the back when one of its calls starts. The calls
themselves are elsewhere. Once the lock is free, each lane has a moment to use its turn. One that does not, because no
worker serves it, keeps its place but holds up nobody.

While any lane waits, a call that cannot be parked waits as a lane of its own, so that a backlog does not starve it.
"""

from collections.abc import Callable
from typing import NamedTuple

from celery_dblock.policy import rate
from celery_dblock.policy.model import Attempt, Limits, Wait
from celery_dblock.policy.record import LockRecord, Waiter
from celery_dblock.util.units import DAY, MILLISECOND, SECOND

TURN = 1500 * MILLISECOND
"""How long a lane has to use its turn. A worker that is not woken looks for due lanes once a second."""

_KEEP_LANE = DAY
"""A lane is taken off the list when it is empty. This only has to outlast a time without workers."""

_KEEP_CALL = 2 * SECOND
"""A call that waits as a lane of its own is forgotten if it is this late."""

_MOST_CALLS = 8
_NO_LIMIT = 2**31
_POLL = 25 * MILLISECOND


class Advice(NamedTuple):
    """What a lock has to say to the dispatcher of one lane."""

    starts: int
    """How many of the lane's calls could start now."""
    wait: Wait | None
    """Why that is none."""
    is_shared: bool
    """Whether other lanes are waiting too."""


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | None:
    """Make a call that the limits would admit wait for those that are ahead of it."""
    # A retry passes the interval, so it takes nothing away from calls that wait for that.
    if not any(waiter.route and not (attempt.retries and waiter.reason == "interval") for waiter in record.lanes):
        return None
    own = _find(record, _name(attempt))
    if own and attempt.parking and not attempt.parking.is_parked:
        return Wait(own.reason)
    ahead = _call_those_ahead(record, now, own)
    if len(ahead) < _room(record, now, attempt.limits):
        return None
    return Wait(ahead[0].reason, None, ahead[0].turn_ends - now, _POLL)


def advise(record: LockRecord, now: int, attempt: Attempt, refusal: Wait | None, has_offers: bool) -> Advice:
    """Enrol the lane whose first call is `attempt`, and share out what the limits allow. `refusal` is from them."""
    own = _enrol(record, now, attempt, refusal)
    # A lane whose offered call is stuck behind other tasks must not get a new turn to waste each time that it looks.
    if refusal and not has_offers:
        own = _replace(record, own, turn_ends=0)
    others = sum(waiter is not own and _is_awaited(waiter, now) for waiter in record.lanes)
    if refusal:
        return Advice(0, refusal, bool(others))
    ahead = _call_those_ahead(record, now, own)
    starts = (_room(record, now, attempt.limits) + others - len(ahead)) // (others + 1)
    return Advice(
        starts, None if starts else Wait(ahead[0].reason, None, ahead[0].turn_ends - now, _POLL), bool(others)
    )


def join(record: LockRecord, now: int, attempt: Attempt, wait: Wait) -> bool:
    """Note that a refused call waits. Returns False if it has no lane, and needs none."""
    if attempt.parking is None:
        others = [waiter for waiter in record.lanes if waiter.lane != attempt.call_id]
        has_backlog = any(waiter.route and _is_awaited(waiter, now) for waiter in others)
        if not has_backlog or sum(not waiter.route for waiter in others) >= _MOST_CALLS:
            return False
    # What a newcomer has found out changes nothing for a lane that is already waiting.
    elif not attempt.parking.is_parked and _find(record, attempt.parking.lane):
        return True
    own = _enrol(record, now, attempt, wait)
    if attempt.parking is None:
        _replace(record, own, turn_ends=0)
    elif attempt.parking.lateness > TURN:
        # Its worker was too busy to use the turn in time. Unless the next is longer, other lanes would starve this one.
        _replace(record, own, turn_ends=0, extra_time=min(2 * attempt.parking.lateness, attempt.limits.ttl))
    return True


def leave(record: LockRecord, now: int, name: str) -> None:
    if _find(record, name):
        record.lanes = [waiter for waiter in record.lanes if waiter.lane != name]


def note_start(record: LockRecord, now: int, attempt: Attempt) -> None:
    """Send the call's lane to the back. The others get a whole new turn, since this start may have used up theirs."""
    if own := _find(record, _name(attempt)):
        others = [waiter for waiter in record.lanes if waiter is not own]
        others = [waiter._replace(turn_ends=0) if waiter.turn_ends > now else waiter for waiter in others]
        record.lanes = [*others, own._replace(turn_ends=0, extra_time=0)]


def begin_turns(record: LockRecord, now: int, is_chosen: Callable[[Waiter], bool]) -> None:
    """Start the time that lanes have to take a lock that has come free. Whoever stores that wakes their dispatchers."""
    for waiter in record.lanes:
        if not waiter.turn_ends and is_chosen(waiter):
            _replace(record, waiter, turn_ends=now + TURN + waiter.extra_time)


def _call_those_ahead(record: LockRecord, now: int, own: Waiter | None) -> list[Waiter]:
    """Return the lanes for which room must be left, because they come first and still have time to use their turn."""
    place = record.lanes.index(own) if own else len(record.lanes)
    begin_turns(record, now, record.lanes[:place].__contains__)
    return [waiter for waiter in record.lanes[:place] if waiter.turn_ends > now]


def _room(record: LockRecord, now: int, limits: Limits) -> int:
    """How many calls could start now, if the first of them can."""
    return min(
        limits.concurrency - len(record.live_holders(now)) if limits.concurrency else _NO_LIMIT,
        rate.starts_left(record.windows, now, limits.rate) if limits.rate else _NO_LIMIT,
        1 if limits.interval else _NO_LIMIT,
    )


def _enrol(record: LockRecord, now: int, attempt: Attempt, wait: Wait | None) -> Waiter:
    name, route = _name(attempt), attempt.parking and attempt.parking.route
    back, keep = now + (wait.delay if wait else 0), _KEEP_LANE if route else 2 * _KEEP_CALL
    if (own := _find(record, name)) is None:
        record.lanes = [*record.lanes, own := Waiter(back + keep, name, route, wait.reason if wait else "held")]
    # Extend it only when half of its time is gone, since each change costs a write.
    expires = own.expires if own.expires > back + keep // 2 else back + keep
    return _replace(record, own, expires=expires, route=route, reason=wait.reason if wait else own.reason)


def _is_awaited(waiter: Waiter, now: int) -> bool:
    return not waiter.turn_ends or waiter.turn_ends > now


def _name(attempt: Attempt) -> str:
    return attempt.parking.lane if attempt.parking else attempt.call_id


def _find(record: LockRecord, name: str) -> Waiter | None:
    return next((waiter for waiter in record.lanes if waiter.lane == name), None)


def _replace(record: LockRecord, old: Waiter, **changes: object) -> Waiter:
    new = old._replace(**changes)  # type: ignore[arg-type]
    record.lanes = [new if waiter.lane == old.lane else waiter for waiter in record.lanes]
    return new
