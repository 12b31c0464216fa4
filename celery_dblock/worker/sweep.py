"""Finds the alarms that are due for one worker, with one small query."""

import time
from collections import deque
from collections.abc import Callable, Collection

from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.stores.base import CLOCK_STEP
from celery_dblock.stores.items import Item, Range
from celery_dblock.stores.store import Store
from celery_dblock.util.units import SECOND

PAGE = 100

_SLOWEST, _FASTEST = 1.0, 0.02
_PATROL, _FIRST_PATROL = 20, 500


class Sweep:
    """It also patrols the alarms that are not due, a few at a time, and brings forward those that can't be trusted.

    Such an alarm comes from limits that a deploy has changed, or was set before the store's clock stepped back.
    `digest_of` gives the digest of a task's limits in this worker.
    """

    def __init__(self, digest_of: Callable[[str], str]) -> None:
        self.due = 0.0
        """When to sweep next, on the monotonic clock."""
        self.has_more = False
        """The last sweep left alarms behind that were due."""
        self._digest_of = digest_of
        self._now = 0
        self._hurried_at = -float("inf")
        self._patrolled: set[str] = set()
        self._patrols: deque[tuple[str, Range]] = deque()

    def hurry(self) -> None:
        """Sweep more often for a while, since a release in another worker can only be heard of in this way."""
        self._hurried_at = time.monotonic()
        self.due = min(self.due, self._hurried_at + _FASTEST)

    def run(self, store: Store, routes: Collection[str], served: Collection[str]) -> list[Item]:
        """Return the due alarms of `routes`, and patrol those of `served`."""
        began = time.monotonic()
        self.due = began + min(max((began - self._hurried_at) / 10, _FASTEST), _SLOWEST)
        until = (store.clock() or self._now) + SECOND
        patrol = self._next_patrol(store, served)
        ranges = [alarms.of_route(store, route, PAGE, until) for route in routes]
        found, self._now = store.collections.read(*ranges, *(within for _, within in patrol))
        if patrol:
            self._inspect(store, *patrol[0], found.pop())
        due = [[item for item in items if Alarm.of(item).due <= self._now] for items in found]
        coming = [Alarm.of(items[len(rung)]).due for items, rung in zip(found, due, strict=True) if items != rung]
        if coming or self._now > until:
            self.due = min(self.due, time.monotonic() + (min(coming, default=self._now) - self._now) / SECOND)
        self.has_more = any(len(items) == PAGE for items in due)
        return [item for items in due for item in items]

    def _next_patrol(self, store: Store, served: Collection[str]) -> list[tuple[str, Range]]:
        for route in set(served) - self._patrolled:
            self._patrolled.add(route)
            self._patrols.appendleft((route, alarms.of_route(store, route, _FIRST_PATROL)))
        return [self._patrols[0]] if self._patrols else []

    def _inspect(self, store: Store, route: str, within: Range, items: list[Item]) -> None:
        """A route's first round is made in haste, since a worker that has just started may have new limits."""
        for item in items:
            alarm = Alarm.of(item)
            is_outdated = alarm.task is not None and alarm.limits != self._digest_of(alarm.task)
            if alarm.due > self._now and (is_outdated or alarm.set_at > self._now + CLOCK_STEP):
                store.collections.replace(item, Alarm.at_once(store, route, alarm.lane).item(store))
                self.due = 0
        self._patrols.popleft()
        if len(items) < within.limit:
            self._patrols.append((route, alarms.of_route(store, route, _PATROL)))
        else:
            self._patrols.append((route, within.after(items[-1].position)))
        if any(each.limit == _FIRST_PATROL for _, each in self._patrols):
            self.due = min(self.due, time.monotonic() + _FASTEST)
