"""How the lanes that wait for one lock take turns, and why a newcomer does not pass them.

The record lists the waiting lanes, next first, and a lane goes to the back when one of its calls starts. The calls
themselves are elsewhere. A call may only start if that leaves room for the first call of each lane ahead of it, so a
costly call is not starved by cheap ones.

A lane that is in the way has a moment to use its turn, or to say that it still waits. One that does neither, because no
worker serves it, keeps its place but holds up nobody.

While any lane waits, a call that cannot be parked waits as a lane of its own, so that a backlog does not starve it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from celery_dblock.policy import rate, waiters
from celery_dblock.policy.model import WAKES_LANES, Attempt, Wait
from celery_dblock.policy.record import LockRecord, Waiter
from celery_dblock.policy.waiters import CLOSED, RESERVES, TURN, WAITS, is_awaited, name_of
from celery_dblock.util.units import HOUR, MILLISECOND, SECOND

LONGEST_SLEEP = HOUR
"""How long a lane is left alone if it is sure to be called. This only covers a call that gets lost."""

_MOST_CALLS = 8
_NO_LIMIT = 2**63
_WHILE_ANOTHER_WATCHES = 30 * SECOND
_POLL = 25 * MILLISECOND


class Advice(NamedTuple):
    """What a lock has to say to the dispatcher of one lane."""

    starts: int
    """How many calls like the lane's first could start now."""
    wait: Wait | None
    """Why that is none."""
    is_shared: bool = False
    """Whether other lanes are waiting too."""
    sleep: int = 0
    """How long to leave the lane if it must wait, unless it is called."""


class _Room(NamedTuple):
    """How much of one limit is free, and how much of that the call needs."""

    reason: str
    free: int
    need: int
    now: int

    def used_by(self, lanes: Sequence[Waiter]) -> int:
        """Return how much to keep for some lanes. That is none for one that another of the limits will refuse."""
        lanes = [waiter for waiter in lanes if waiter.reason == self.reason or waiter.due <= self.now]
        if self.reason == "interval":
            return len(lanes)
        return sum(waiter.weight if self.reason == "held" else waiter.cost for waiter in lanes)


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | None:
    """Make a call that the limits would admit wait for those that are ahead of it."""
    own, parking = waiters.find(record, name_of(attempt)), attempt.parking
    is_newcomer = parking and not parking.is_parked
    if parking and is_newcomer and parking.is_joint and waiters.overflow_of(record, parking.route):
        return Wait(record.lanes[0].reason if record.lanes else "held")
    # A retry passes the interval, so it takes nothing away from calls that wait for that.
    rivals = (waiter for waiter in record.lanes if not (attempt.passes_interval and waiter.reason == "interval"))
    if not any(map(_is_backlog, rivals)):
        return None
    if own and is_newcomer:
        # A function may have opened a limit that was closed to the lane.
        waiters.call(record, now, [own] if own.role == CLOSED else [])
        return Wait(own.reason)
    return _wait_for_those_ahead(record, now, attempt, waiters.entry_for(record, now, attempt, None))


def advise(record: LockRecord, now: int, attempt: Attempt, refusal: Wait | None) -> Advice:
    """Share out what the limits allow, for the lane whose first call is `attempt`. `refusal` is from the limits."""
    own = waiters.entry_for(record, now, attempt, refusal)
    others = [waiter for waiter in record.lanes if waiter.lane != own.lane and is_awaited(waiter, now)]
    ahead = _ahead_of(record, now, own)
    if refusal:
        return Advice(0, refusal, bool(others), _sleep_after(record, now, attempt, refusal, ahead))
    is_joint = attempt.parking and attempt.parking.is_joint
    if is_joint and waiters.is_behind_overflow(record, own):
        return Advice(0, Wait(ahead[0].reason if ahead else "held"), True, TURN)
    if wait := _wait_for_those_ahead(record, now, attempt, own):
        return Advice(0, wait, True, _sleep_behind(record, now, attempt, own, wait))
    rooms = _rooms(record, now, attempt)
    more = ((room.free - room.used_by(ahead) - room.need) // (room.used_by(others) + room.need) for room in rooms)
    starts = 1 if waiters.overflow_of(record, own.route) else 1 + min(more, default=_NO_LIMIT)
    return Advice(starts, None, bool(others))


def enrol(record: LockRecord, now: int, attempt: Attempt, wait: Wait | None, has_offers: bool, reserves: bool) -> bool:
    """List a lane whose dispatcher has looked. Returns False if the list is too long for it."""
    own = waiters.entry_for(record, now, attempt, wait)
    if attempt.parking and attempt.parking.is_joint and not waiters.has_room_for(record, own):
        return False
    # A lane whose offered call is stuck behind other tasks must not get a new turn to waste each time that it looks.
    turn_ends = 0 if (wait or reserves) and not has_offers else own.turn_ends
    own = waiters.put(record, own, turn_ends=turn_ends, role=RESERVES if reserves and own.role == WAITS else own.role)
    if not is_awaited(own, now):
        waiters.call_next(record, now)
    return True


def join(record: LockRecord, now: int, attempt: Attempt, wait: Wait) -> bool:
    """Note that a refused call waits. Returns False if it has no lane, and needs none."""
    own, parking = waiters.entry_for(record, now, attempt, wait), attempt.parking
    if parking is None:
        others = [waiter for waiter in record.lanes if waiter.lane != attempt.call_id]
        has_backlog = any(_is_backlog(waiter) and is_awaited(waiter, now) for waiter in [own, *others])
        if not has_backlog or own.role == CLOSED or sum(not waiter.route for waiter in others) >= _MOST_CALLS:
            return False
        waiters.put(record, own, turn_ends=0)
        return True
    is_listed = waiters.find(record, parking.lane) is not None
    # What a newcomer has found out changes nothing for a lane that is already waiting.
    if (is_listed and not parking.is_parked) or (parking.is_joint and not is_listed):
        return True
    if parking.lateness > TURN:
        # Its worker was too busy to use the turn in time. Unless the next is longer, other lanes would starve this one.
        own = own._replace(turn_ends=0, extra_time=min(2 * parking.lateness, attempt.limits.ttl))
    waiters.put(record, own)
    return True


def note_start(record: LockRecord, now: int, attempt: Attempt) -> None:
    """Send the call's lane to the back, which is behind any overflow."""
    if (own := waiters.find(record, name_of(attempt))) is None:
        return
    if attempt.parking is None or (attempt.parking.is_joint and waiters.overflow_of(record, own.route)):
        record.lanes = [waiter for waiter in record.lanes if waiter is not own]
    else:
        waiters.put(record, own, turn_ends=0, extra_time=0, role=WAITS, ticket=waiters.next_ticket(record, now))


def pass_turn_on(record: LockRecord, now: int, attempt: Attempt) -> None:
    """After a start, lanes that it has left no room for get a whole new turn later, and the next are called."""
    rooms = _rooms(record, now, attempt._replace(retries=0, back_offs=0))
    for waiter in record.lanes:
        if waiter.turn_ends > now and any(
            room.reason == "interval" or room.used_by([waiter]) > room.free for room in rooms
        ):
            waiters.put(record, waiter, turn_ends=0)
    waiters.call_next(record, now, besides=name_of(attempt))


def undo_start(record: LockRecord, attempt: Attempt) -> None:
    if attempt.ticket and (own := waiters.find(record, name_of(attempt))):
        waiters.put(record, own, ticket=attempt.ticket)


def _is_backlog(waiter: Waiter) -> bool:
    """Calls that have no lanes do not queue up among themselves, except for one that cheaper ones would starve."""
    return bool(waiter.route) or waiter.cost > 1 or waiter.weight > 1


def _ahead_of(record: LockRecord, now: int, own: Waiter) -> list[Waiter]:
    before = (waiter for waiter in record.lanes if waiters.order_of(waiter) < waiters.order_of(own))
    return [waiter for waiter in before if waiter.lane != own.lane and is_awaited(waiter, now)]


def _wait_for_those_ahead(record: LockRecord, now: int, attempt: Attempt, own: Waiter) -> Wait | None:
    """If the lanes ahead leave no room, call as few of them as it takes to learn whether they are still there."""
    ahead, rooms = _ahead_of(record, now, own), _rooms(record, now, attempt)
    for count in range(1, len(ahead) + 1):
        if short := [room for room in rooms if room.used_by(ahead[:count]) + room.need > room.free]:
            # If a route has no worker, all of its lanes must lose their turns at once, and not one after another.
            routes = {waiter.route for waiter in ahead[:count]} - {own.route}
            waiters.call(record, now, [*ahead[:count], *(each for each in ahead[count:] if each.route in routes)])
            turn_ends = min(waiter.turn_ends for waiter in _ahead_of(record, now, own)[:count])
            return Wait(short[0].reason, None, turn_ends - now, _POLL)
    return None


def _rooms(record: LockRecord, now: int, attempt: Attempt) -> list[_Room]:
    limits = attempt.limits
    rooms = [_Room("rate", rate.starts_left(record.windows, now, each), limits.cost, now) for each in limits.rates]
    if limits.concurrency:
        rooms.insert(0, _Room("held", limits.concurrency - len(record.live_holders(now)), limits.weight, now))
    if limits.interval and not attempt.passes_interval:
        rooms.append(_Room("interval", 1, 1, now))
    return [room for room in rooms if room.need]


def _sleep_after(record: LockRecord, now: int, attempt: Attempt, refusal: Wait, ahead: list[Waiter]) -> int:
    if refusal.reason != "paused" and attempt.limits.closed_by:
        return LONGEST_SLEEP
    if refusal.reason == "held":
        # A holder calls the lane when it releases. Only one that dies, or is of an earlier release, must be watched.
        wakes = all(holder.owner.endswith(WAKES_LANES) for holder in record.live_holders(now))
        return min(refusal.retry_after, attempt.limits.max_delay if wakes else SECOND // 2)
    # A lane behind another of its route is called when that one starts, so it need not look at the same moment.
    route = attempt.parking and attempt.parking.route
    is_second = any(waiter.route == route and waiter.role == WAITS for waiter in ahead)
    sleep = refusal.retry_after + (TURN if is_second else 0)
    return min(sleep, LONGEST_SLEEP) if refusal.reason == "paused" else sleep


def _sleep_behind(record: LockRecord, now: int, attempt: Attempt, own: Waiter, wait: Wait) -> int:
    """One lane of a route is enough to keep asking those in the way whether they are still there."""
    ahead = _ahead_of(record, now, own)
    is_watched = any(each.route == own.route and each.role == WAITS and not each.turn_ends for each in ahead)
    # A lane ahead may start meanwhile and be killed, so this must not outlast its lease.
    sleep = min(_WHILE_ANOTHER_WATCHES, attempt.limits.ttl) if is_watched else wait.retry_after
    affordable = rate.time_to_afford(record, now, attempt.limits, own.cost + sum(each.cost for each in ahead))
    return min(sleep, affordable or sleep)
