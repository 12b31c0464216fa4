"""One look at a lane: it recovers what dead workers left, offers the calls that could start, and sets the next alarm.

An offer is only advice. The lock decides whether the call is admitted, and `Calls.take` that it runs once. So any
number of workers may review a lane at the same time, and any of them may die at any point.
"""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from celery_dblock.locks import alarms, steering
from celery_dblock.locks.alarms import Alarm
from celery_dblock.locks.needs import Needs
from celery_dblock.policy.lanes import Advice
from celery_dblock.policy.model import Limits, Wait
from celery_dblock.stores.items import Item
from celery_dblock.util.text import digest
from celery_dblock.util.units import SECOND
from celery_dblock.waiting import asking, order
from celery_dblock.waiting.asking import SOON
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.model import Call, Lane, State, whole_broker
from celery_dblock.waiting.needs import recalled

OFFER = SECOND
"""How long a call that is offered to one worker is left to it, by another that has an idle slot."""

_WINDOW = 16
"""How many calls are read beyond those that the worker has room for."""

_MOST_OFFERS = 100
_MOST_TAKEN = 1000


class Worker(Protocol):
    """What a review needs of the worker that makes it."""

    route: str
    """Any route of its broker."""

    def serves(self, route: str) -> bool: ...

    def room(self) -> tuple[int, bool]:
        """Return how many calls it can be offered, and whether they would find idle slots."""

    def limits_of(self, task: str) -> Limits | None:
        """Return None for a task that has no limits, or no longer exists."""

    def is_throttling(self, task: str) -> bool:
        """Whether it has enough calls of a task that wait for Celery's own ``rate_limit``."""

    def has(self, call: Call) -> bool:
        """Whether it has been offered the call and is not done with it."""

    def offer(self, call: Call) -> None: ...

    def end(self, call: Call, reason: str) -> None: ...


class Findings(NamedTuple):
    """What a review has found."""

    again_in: int | None = None
    """When the worker should look again by itself, if that is sooner than an alarm can say."""
    lacks_room: bool = False
    """More calls could have started."""
    wait: Wait | None = None
    """Why the first call that has not been offered must wait."""
    waiting: int = 0
    """How many calls were seen waiting. If `has_more`, that is not all."""
    has_more: bool = False
    is_shared: bool = False
    """The lock is being passed between lanes or routes, which other workers may serve."""
    alarm: Alarm | None = None
    """The lane's next alarm, as far as is known."""


def digest_of(limits: Limits | None) -> str:
    return digest(repr(limits and (limits.concurrency, limits.interval, limits.rate, limits.definition)))[:8]


def review(calls: Calls, lane: Lane, worker: Worker, rung: Sequence[Item] = (), alarm: Alarm | None = None) -> Findings:
    """`rung` has the lane's alarms that are due, and `alarm` is from the worker's last review of the lane."""
    return _Review(calls, lane, worker, rung).run(alarm)


class _Review:
    def __init__(self, calls: Calls, lane: Lane, worker: Worker, rung: Sequence[Item]) -> None:
        self._calls, self._store, self._lane, self._worker, self._rung = calls, calls.store, lane.home, worker, rung
        self._listed_as = lane
        """The name under which a lock has called the lane."""
        self._times: list[int] = []
        """When the lane needs another look. The earliest counts."""
        self._route = lane.route or alarms.ANY_WORKER
        self._first: Call | None = None
        room, self._is_idle = worker.room()
        self._room = min(room, _MOST_OFFERS)
        self._read()

    def run(self, alarm: Alarm | None) -> Findings:
        if self._recover():
            self._read()
        seen = Findings(waiting=len(self._waiting), has_more=len(self._waiting) == self._room + _WINDOW)
        findings = self._dispatch(seen, self._candidates())
        findings = findings._replace(alarm=self._set_alarm(alarm))
        if self._first is None and self._has_changed():
            # A call was parked meanwhile. Its own review may have relied on what this one has just removed.
            alarms.ring(self._store, self._route, self._lane.name)
            return findings._replace(again_in=0)
        soon = min(self._times, default=self._now + SECOND) - self._now
        return findings._replace(again_in=soon if 0 < soon < SECOND else None)

    def _read(self) -> None:
        """Read the calls that have been taken only when needed, since there may be many."""
        calls, lane = self._calls, self._lane
        ranges = [calls.in_lane(State.WAITING, lane, self._room + _WINDOW)]
        ranges += [calls.in_lane(State.TAKEN, lane, _MOST_TAKEN)] if self._rung or lane.is_ordered else []
        ranges += [calls.in_lane(State.EXPECTED, lane, _WINDOW)] if lane.is_ordered else []
        found, self._now = calls.read(*ranges)
        self._waiting, self._taken, self._expected = [*found, [], []][:3]
        if len(self._taken) == _MOST_TAKEN:
            self._taken = list(calls.each(ranges[1]))
            self._times.append(self._now + SECOND)

    def _recover(self) -> bool:
        """Deal with the leases that have ended and the places that are no longer held. Returns whether any were."""
        arrived = {call.place for call in (*self._waiting, *self._taken)}
        over = [call for call in self._expected if call.place in arrived or (call.expires or 0) <= self._now]
        self._calls.finish(over)
        lapsed = [call for call in self._taken if call.lapses_at <= self._now]
        for call in lapsed:
            if not call.doubted_at:
                self._calls.change(call, call._replace(doubted_at=self._now))
            elif call.ending:
                self._end(call, call.ending)
            else:
                self._calls.recover(call)
        return bool(over or lapsed)

    def _candidates(self) -> list[Call]:
        """Return the calls that are to start next, in order, and note when any other may become one."""
        now = self._now
        self._times += [max(call.lapses_at, now + SECOND) for call in self._taken]
        waiting = self._waiting
        if self._lane.is_ordered and waiting:
            first = order.next_call(self._expected, waiting, self._taken, self._concurrency_of(waiting[0]))
            waiting = waiting[:1] if first is waiting[0] else []
            self._times += [max(call.expires or 0, now + SOON) for call in self._expected[:1]]
        candidates = []
        for call in waiting:
            if call.expires and call.expires <= now:
                self._end(call, "expired")
            elif call.not_before > now:
                self._times.append(call.not_before)
            else:
                candidates.append(call)
        return candidates

    def _concurrency_of(self, call: Call) -> int | None:
        if self._worker.limits_of(call.task) is None:
            return None
        if self._rung:
            steering.read(self._store)  # An operator may have rung.
        return (
            steering.in_force(self._store, call.key, needs.limits).concurrency if (needs := self._needs_of(call)) else 1
        )

    def _needs_of(self, call: Call) -> Needs | None:
        limits = self._worker.limits_of(call.task)
        return limits and recalled(call, limits)

    def _end(self, call: Call, reason: str) -> None:
        """Only a worker of the call's own broker has its result backend."""
        self._times.append(self._now + SECOND)
        if whole_broker(call.route) == whole_broker(self._worker.route):
            self._worker.end(call, reason)

    def _dispatch(self, findings: Findings, candidates: list[Call]) -> Findings:
        if not candidates:
            for lane in {self._lane, self._listed_as}:
                asking.leave(self._store, lane)
            return findings._replace(wait=Wait("order") if self._lane.is_ordered and self._waiting else None)
        self._first = first = candidates[0]
        self._route = first.route
        if not self._worker.serves(first.route):
            self._times.append(self._now)
            return findings._replace(is_shared=self._lane.is_ordered, wait=Wait("order"))
        offered = [call for call in candidates if self._is_offered(call)]
        advice, judged = self._ask_locks(first, has_offers=bool(offered))
        affordable = self._affordable(candidates, advice.starts)
        could_start = [call for call in affordable if call not in offered][: max(advice.starts - len(offered), 0)]
        if could_start and self._worker.is_throttling(first.task):
            could_start = []
            self._times.append(self._now + SECOND)
        if judged != first and first not in (*offered, *could_start[: self._room]):
            self._calls.change(first, judged._replace(may_drop=first.may_drop))
        offers = (self._offer(call, judged if call is first else call) for call in could_start[: self._room])
        offered += [new for new in offers if new]
        lacks_room = len(could_start) > self._room
        if lacks_room:
            self._times.append(self._now)
        elif offered or could_start:
            # Nobody says when an offered call has been admitted. Look less often the longer that takes.
            age = self._now - max((call.owned_at for call in offered), default=self._now)
            self._times.append(self._now + min(max(age, SOON), 2 * OFFER))
        if advice.wait:
            self._times.append(self._now + advice.sleep)
        return findings._replace(lacks_room=lacks_room, wait=advice.wait, is_shared=advice.is_shared)

    def _is_offered(self, call: Call) -> bool:
        """A worker without an idle slot could start a call no sooner, so it leaves it to the other for much longer."""
        length = OFFER if self._is_idle else call.ttl
        return self._worker.has(call) or (call.owner is not None and abs(self._now - call.owned_at) < length)

    def _ask_locks(self, first: Call, has_offers: bool) -> tuple[Advice, Call]:
        """Also return the first call as it should now be stored."""
        if self._worker.limits_of(first.task) is None:
            return Advice(len(self._waiting), None), first
        if (needs := self._needs_of(first)) is None:
            return Advice(1, None), first
        if self._lane.is_ordered and self._listed_as != Lane.of(needs.keys, None):
            asking.leave(self._store, self._listed_as)
        return asking.ask(self._store, first, needs, has_offers, self._now)

    def _affordable(self, candidates: list[Call], starts: int) -> list[Call]:
        """There is room for so many calls like the first. If a costlier one were refused, the next would pass it."""
        if not (candidates[0].needs and (first := self._needs_of(candidates[0]))):
            return candidates
        left = {name: starts * amount for name, amount in _amounts(first).items()}
        for count, call in enumerate(candidates):
            if (needs := self._needs_of(call)) is None:
                return candidates[:count]
            left = {name: left.get(name, 0) - amount for name, amount in _amounts(needs).items()}
            if min(left.values()) < 0:
                return candidates[:count]
        return candidates

    def _offer(self, call: Call, judged: Call) -> Call | None:
        ttl = limits.ttl if (limits := self._worker.limits_of(call.task)) else self._store.settings.ttl
        offered = judged._replace(owner=os.urandom(8).hex(), owned_at=self._now, ttl=ttl)
        if not self._calls.change(call, offered):
            return None
        self._worker.offer(offered)
        return offered

    def _set_alarm(self, known: Alarm | None) -> Alarm | None:
        """Set the next alarm and return it. Only then are those that have rung removed."""
        own, rung = None, self._rung
        if self._times:
            due = min(self._times)
            if self._now < due < self._now + SECOND:
                # The worker's own timer is more exact. This is for its death, and one a second is enough for that.
                due = (self._now // SECOND + 1) * SECOND
            # Only an alarm that is not due yet is sure to be there still.
            if known and known.route == self._route and self._now < known.due <= due:
                if not rung:
                    return known
                # A patrol may have rung it early, so set it again. A second alarm would have successors for ever.
                due = known.due
            own = self._alarm(due)
            self._store.collections.add(item := own.item(self._store))
            # If the store's clock has gone back, the next alarm may be one that has rung.
            rung = [each for each in rung if each.position != item.position]
        self._store.collections.remove(rung)
        return own

    def _alarm(self, due: int) -> Alarm:
        task = self._first.task if self._first and self._worker.serves(self._route) else None
        limits = task and digest_of(self._worker.limits_of(task))
        route, lane = self._route, self._lane.name
        alarm = Alarm.at(due, route, lane) if due > self._now else Alarm.at_once(self._store, route, lane)
        return alarm._replace(due=due, set_at=self._now, task=task, limits=limits)

    def _has_changed(self) -> bool:
        before = {call.place for call in (*self._waiting, *self._taken)}
        self._read()
        return any(call.place not in before for call in (*self._waiting, *self._taken))


def _amounts(needs: Needs) -> dict[tuple[str, str], int]:
    return {(key, name): getattr(limits, name) for key, limits in needs.at_each_key for name in ("cost", "weight")}
