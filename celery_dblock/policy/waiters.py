"""Keeps a record's list of the lanes that wait for its lock, and calls them when their turn may have come.

To *call* a lane is to start the time that it has for its turn. Whoever stores that wakes the lane's dispatcher.

Any number of lanes may share a limit, so the list has only the first few of each route. The rest are in the lock's
*overflow*, which `waiting.overflow` keeps, and from which they move up.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from celery_dblock.policy.model import Attempt, Wait
from celery_dblock.policy.record import LockRecord, Overflow, Waiter
from celery_dblock.util.units import DAY, MILLISECOND, SECOND

TURN = 1500 * MILLISECOND
"""How long a lane has to use its turn. A worker that is not woken looks for due lanes once a second."""

LISTED = 12
"""How many lanes of one route are listed. Twice as many may be, if lanes with early tickets come from other locks."""

WAITS = "waits"
RESERVES = "reserves"
"""Another lock refuses the lane, but room is kept for it here, since it has found one or the other busy too often."""
CLOSED = "closed"
"""The limits have no room at all for its first call, so none is kept for it."""

_KEEP_LANE = DAY
"""A lane is taken off the list when it is empty. This only has to outlast a time without workers."""

LONGEST_IN_PLACE = SECOND
"""The longest that a caller sleeps between two tries. An operator or a refund may make room sooner than expected."""

_LONGEST_IN_BROKER = 10 * SECOND

_KEEP_CALL = 4 * SECOND
"""A call that waits as a lane of its own is forgotten if it is this late."""


def name_of(attempt: Attempt) -> str:
    return attempt.parking.lane if attempt.parking else attempt.call_id


def find(record: LockRecord, name: str) -> Waiter | None:
    return next((waiter for waiter in record.lanes if waiter.lane == name), None)


def order_of(waiter: Waiter) -> tuple[int, str]:
    return waiter.ticket, waiter.lane


def is_awaited(waiter: Waiter, now: int) -> bool:
    """Whether room is kept for a lane. That ends when it lets its turn pass, and begins again when it is back."""
    return waiter.role != CLOSED and (not waiter.turn_ends or waiter.turn_ends > now)


def next_ticket(record: LockRecord, now: int) -> int:
    return max(now - record.skew, record.lanes[-1].ticket + 1 if record.lanes else 0)


def time_away(attempt: Attempt, wait: Wait) -> int:
    """A call that is listed by itself comes back soon. Room is kept for it until then, even if it has been killed."""
    if attempt.parking:
        return wait.delay
    return min(wait.delay, _LONGEST_IN_BROKER if attempt.waits_in_broker else LONGEST_IN_PLACE)


def entry_for(record: LockRecord, now: int, attempt: Attempt, wait: Wait | None) -> Waiter:
    """Return what the list should say of a call's lane. `wait` is why it cannot start, if it cannot."""
    name, route, limits = name_of(attempt), attempt.parking and attempt.parking.route, attempt.limits
    back, keep = now + (time_away(attempt, wait) if wait else 0), _KEEP_LANE if route else _KEEP_CALL
    own = find(record, name) or Waiter(0, name, route, "held", ticket=attempt.ticket or next_ticket(record, now))
    return own._replace(
        # Extend it only when half of its time is gone, since each change costs a write.
        expires=own.expires if own.expires > back + keep // 2 else back + keep,
        route=route,
        reason=wait.reason if wait else own.reason,
        ticket=max(own.ticket, attempt.ticket),
        cost=limits.cost if limits.rate else 1,
        weight=limits.weight,
        concurrency=limits.concurrency,
        due=now + wait.retry_after if wait and wait.is_timed and not limits.closed_by else 0,
        role=CLOSED if limits.closed_by else WAITS,
    )


def put(record: LockRecord, waiter: Waiter, **changes: Any) -> Waiter:
    """List a lane, in place of any entry that it has."""
    new = waiter._replace(**changes)
    record.lanes = sorted([*(other for other in record.lanes if other.lane != new.lane), new], key=order_of)
    return new


def leave(record: LockRecord, now: int, name: str) -> None:
    if find(record, name):
        record.lanes = [waiter for waiter in record.lanes if waiter.lane != name]
        call_next(record, now)


def call(record: LockRecord, now: int, chosen: Iterable[Waiter]) -> None:
    for waiter in [waiter for waiter in chosen if not waiter.turn_ends]:
        # A call that has no lane cannot be woken, so its turn only begins when it has said that it will be back.
        begins = now if waiter.route else max(now, waiter.expires - _KEEP_CALL)
        put(record, waiter, turn_ends=begins + TURN + waiter.extra_time)


def call_next(record: LockRecord, now: int, reason: str | None = None, besides: str | None = None) -> None:
    """Call the lanes that the concurrency has room for, or only those of them that were refused for some reason.

    The first of each route is called too, since those ahead of it may have no worker. Those behind it are not: each
    start calls the next, so a hand-over costs the same however many lanes wait.
    """
    held = len(record.live_holders(now))
    chosen, firsts, kept = [], set(), 0
    for waiter in record.lanes:
        if waiter.lane == besides or not is_awaited(waiter, now):
            continue
        room = None if waiter.concurrency is None else waiter.concurrency - held - waiter.weight
        fits = room is None or room >= 0
        # A release only calls a lane that the concurrency has refused. So any other must learn that it now would be.
        if waiter.role == WAITS and (fits or waiter.reason != "held"):
            if (waiter.route, fits) not in firsts or (waiter.reason == "held" and room is not None and room >= kept):
                chosen.append(waiter)
            firsts.add((waiter.route, fits))
        kept += waiter.weight if waiter.due <= now else 0
    call(record, now, [waiter for waiter in chosen if reason in (None, waiter.reason)])


def overflow_of(record: LockRecord, route: str | None) -> Overflow | None:
    return next((overflow for overflow in record.overflows if overflow.route == route), None)


def is_behind_overflow(record: LockRecord, waiter: Waiter) -> bool:
    """Whether a lane that is not listed may have a later ticket than one in the overflow."""
    if not overflow_of(record, waiter.route) or find(record, waiter.lane):
        return False
    return all(order_of(other) < order_of(waiter) for other in _listed_like(record, waiter))


def has_room_for(record: LockRecord, waiter: Waiter) -> bool:
    """Whether a lane that has several keys may be listed. A route has only one lane with this key alone."""
    if find(record, waiter.lane):
        return True
    listed = _listed_like(record, waiter)
    if waiter.role == CLOSED:
        return len(listed) < LISTED
    if any(order_of(other) > order_of(waiter) for other in listed):
        return len(listed) < 2 * LISTED
    return len(listed) < LISTED and not overflow_of(record, waiter.route)


def note_overflow(record: LockRecord, now: int, route: str) -> None:
    """A lane has been put into the overflow."""
    others = [overflow for overflow in record.overflows if overflow.route != route]
    record.overflows = [*others, Overflow(now + _KEEP_LANE, route, now)]


def overflows_to_draw_on(record: LockRecord) -> list[Overflow]:
    """Return those whose routes have so few lanes listed that more should move up."""
    routes = [waiter.route for waiter in record.lanes if waiter.role != CLOSED]
    return [overflow for overflow in record.overflows if routes.count(overflow.route) <= LISTED // 2]


def move_up(record: LockRecord, now: int, lanes: Sequence[Waiter], emptied: Overflow | None) -> None:
    """List some lanes from an overflow. `emptied` is that as it was before they were read, if they are all it has."""
    for waiter in lanes:
        if not find(record, waiter.lane):
            put(record, waiter, expires=now + _KEEP_LANE)
    record.overflows = [overflow for overflow in record.overflows if overflow != emptied]
    # They have no alarm for the time when the lock comes free, until they have looked.
    names = {waiter.lane for waiter in lanes}
    call(record, now, [waiter for waiter in record.lanes if waiter.lane in names])


def _listed_like(record: LockRecord, waiter: Waiter) -> list[Waiter]:
    same_route = (other for other in record.lanes if other.route == waiter.route)
    return [other for other in same_route if (other.role == CLOSED) == (waiter.role == CLOSED)]
