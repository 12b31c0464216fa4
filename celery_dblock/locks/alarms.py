"""Alarms say when a lane of parked calls is due for another look. Workers sweep the alarms of their own routes.

A lane that has calls always has an alarm. So whoever removes one has read it first, has then looked at the lane, and
has set the next. An alarm too many costs only a look.
"""

import contextlib
import json
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from celery_dblock.policy.record import Waiter
from celery_dblock.stores.items import STORE_ERRORS, Item, Range
from celery_dblock.stores.store import Store
from celery_dblock.util.text import digest

ANY_WORKER = "*"
"""The route of an alarm that any worker may answer."""

dispatchers: "WeakKeyDictionary[Store, Callable[[str, str], bool]]" = WeakKeyDictionary()
"""Wakes this worker's own dispatcher for a lane and route, which is quicker than an alarm. Says whether it could."""


class Alarm(NamedTuple):
    route: str
    due: int
    name: str
    """Tells it from others that are due at the same time. Alarms that agree in all of these three are one."""
    lane: str
    place: str | None = None
    """Set if it is for the expiry of one call in the lane."""
    set_at: int = 0
    task: str | None = None
    limits: str | None = None
    """A digest of the limits of that task, from which the time was worked out."""

    @classmethod
    def at(cls, due: int, route: str, lane: str) -> "Alarm":
        return cls(route, due, digest(lane), lane)

    @classmethod
    def at_once(cls, store: Store, route: str, lane: str) -> "Alarm":
        """It has a name of its own. Otherwise a worker that is about to remove an equal alarm would swallow it."""
        return cls(route, store.clock(), os.urandom(8).hex(), lane, set_at=store.clock())

    @classmethod
    def of(cls, item: Item) -> "Alarm":
        route, due, name = item.position.split(" ")
        return cls(route, int(due, 16), name, *json.loads(item.body)[: len(cls._fields) - 3])

    def item(self, store: Store) -> Item:
        return store.collections.named("alarms").item(f"{self.route} {self.due:016x} {self.name}", json.dumps(self[3:]))


def of_route(store: Store, route: str, limit: int, until: int | None = None) -> Range:
    """The range of a route's alarms, the earliest first."""
    within = store.collections.named("alarms").starting_with(f"{route} ", limit)
    return within if until is None else within._replace(end=f"{route} {until:016x}")


def ring(store: Store, route: str, lane: str) -> None:
    """Have a worker of the route look at a lane within a second."""
    store.collections.add(Alarm.at_once(store, route, lane).item(store))


def ring_all(store: Store, waiters: Iterable[Waiter], delay: int = 0) -> None:
    """Do as `ring` does for some of a lock's lanes, in one round trip, and after `delay` microseconds."""
    rung = [Alarm.at_once(store, waiter.route, waiter.lane) for waiter in waiters if waiter.route]
    if rung:
        store.collections.add(*(alarm._replace(due=alarm.due + delay).item(store) for alarm in rung))


def wake(store: Store, route: str, lane: str) -> None:
    """Say that a lane's lock has come free. If that fails, the lane still has its alarm for the end of the lease."""
    if not ((dispatcher := dispatchers.get(store)) and dispatcher(route, lane)):
        with contextlib.suppress(*STORE_ERRORS):
            ring(store, route, lane)
