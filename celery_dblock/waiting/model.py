"""The words of waiting: a *call* has a *place* in a *lane*, and a *route* names the workers that may run it."""

import enum
import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from celery_dblock.util.text import digest
from celery_dblock.util.units import SECOND

_TIME_TO_ANSWER = 3 * SECOND
JOINT = "+"
"""The positions of the lanes that have several keys start with this, which no key does once it is `spelled`."""

ORDERED = "ordered"
"""This stands for the route in the name of an ordered lane."""

_NEEDS_NO_QUOTING = re.compile(r"[\w.:#-]*", re.ASCII)
"""Every call spells its keys, and this test is several times faster than quoting one."""

_HEAD_START = 2**50
"""A call that goes to the front of its lane is placed as if it had come this long ago, which is 35 years."""

_PLACE = "[0-9a-f]{16}-[0-9a-f]{8}-[0-9a-f]{6}"


@functools.lru_cache(maxsize=256)
def route_of(broker: str, queue: str) -> str:
    return digest(broker)[:12] + digest(queue)[:12]


def whole_broker(route: str) -> str:
    """Return the route of all the workers of a route's broker, whatever their queues."""
    return f"{route[:12]}*"


def spelled(key: str) -> str:
    """Spell a key, or the start of one, as it is in a lane's name."""
    return key if _NEEDS_NO_QUOTING.fullmatch(key) else quote(key, safe=":#", errors="surrogatepass")


class Lane(NamedTuple):
    """The calls that wait for the same keys, and have the same route."""

    keys: tuple[str, ...]
    route: str | None
    """None for the calls of ``lock_ordered``, which keep one order whatever their routes."""

    @classmethod
    def of(cls, keys: Sequence[str], route: str | None) -> "Lane":
        """Take a call's keys, the main one first."""
        return cls(tuple(keys if route is None else sorted(keys)), route)

    @classmethod
    def named(cls, name: str) -> "Lane":
        keys, route = name.split(" ")
        return cls(tuple(unquote(key, errors="surrogatepass") for key in keys.split(",")), _unless_ordered(route))

    @property
    def name(self) -> str:
        return f"{','.join(map(spelled, self.keys))} {self.route or ORDERED}"

    @property
    def home(self) -> "Lane":
        """The lane in which its calls are stored. Ordered calls keep one order whatever shared limits each has."""
        return self._replace(keys=self.keys[:1]) if self.is_ordered else self

    @property
    def position(self) -> str:
        """How the positions of its calls start. Several keys would be too long for that."""
        return self.name if len(self.keys) == 1 else f"{JOINT}{digest(self.name)} {self.route}"

    @property
    def is_ordered(self) -> bool:
        return self.route is None


def _unless_ordered(route: str) -> str | None:
    return None if route == ORDERED else route


def new_place(now: int, goes_first: bool = False) -> str:
    """A place is the time of arrival, a random part, and how often it has been passed on. Places sort as text."""
    return f"{now - _HEAD_START * goes_first:016x}-{os.urandom(4).hex()}-000000"


def passed_on(place: str) -> str:
    """Return the place right behind this one, which no other call can have."""
    return f"{place[:-6]}{int(place[-6:], 16) + 1:06x}"


def time_of(place: str) -> int:
    return time + _HEAD_START if (time := int(place[:16], 16)) < _HEAD_START else time


def is_place(text: str) -> bool:
    return re.fullmatch(_PLACE, text) is not None


class State(enum.Enum):
    EXPECTED = "e"
    """The sender of an ordered call has taken its place, and no worker has its message yet."""
    WAITING = "w"
    TAKEN = "t"
    """It has been admitted, or is being ended. It stays in the store until that is over."""


class Call(NamedTuple):
    """All that is known of a parked call without reading its message."""

    state: State
    lane: Lane
    place: str
    task_id: str
    task: str
    queue: str = ""
    route: str = ""
    retries: int = 0
    expires: int | None = None
    names: tuple[str, ...] = ()
    """Digests of what it can be revoked by: its id and its stamps."""
    notes: dict[str, Any] | None = None
    """As in the header of a call that waits in the broker."""
    has_marks: bool = False
    is_redelivered: bool = False
    not_before: int = 0
    """Until then it waits for something of its own, such as a duplicate that is running, and others may pass it."""
    owner: str | None = None
    """Who has taken it or, while it waits, to whom it has been offered. It is random for each offer."""
    owned_at: int = 0
    """When that was, or when the owner last renewed its lease."""
    ttl: int = 0
    """The length of that lease."""
    returns: bool = False
    """Whether it waits again if the lease ends. That is so where a broker would hand it back."""
    ending: str | None = None
    """Why it was taken, if that was to end it: "revoked", "expired" or "purged"."""
    is_sent: bool = False
    """For an expected retry or replacement, whether the broker is known to have its message."""
    doubted_at: int = 0
    """When a worker found that the lease was not being renewed, or else zero."""
    keys: tuple[str, ...] = ()
    needs: list[Any] | None = None
    """These two are empty unless its task has shared limits or functions. See `waiting.needs`."""
    judged_at: int = 0
    """When its functions were last called."""
    may_drop: bool = False
    """See `Wait.may_drop_later`."""
    ticket: int = 0
    refused_by: tuple[str, ...] = ()
    moved_at: int = 0
    """These three are its `Standing`, once it is the first in a lane that has several keys."""
    unknown: tuple[Any, ...] = ()
    """The fields that a later release has added, which are kept as they are."""

    @property
    def key(self) -> str:
        """Its main key."""
        return (self.keys or self.lane.keys)[0]

    @property
    def may_wait_again(self) -> bool:
        """Whether a taken call is handed back if its owner dies."""
        return self.returns and not self.ending

    @property
    def lapses_at(self) -> int:
        """When the owner of a taken call is doubted or, if it has been, is taken to be dead.

        A lease also runs out in a store outage. The doubt gives an owner that is alive the time to say so afterwards.
        """
        if self.doubted_at:
            return self.doubted_at + _TIME_TO_ANSWER
        return self.owned_at + max(self.ttl - _TIME_TO_ANSWER, self.ttl * 2 // 3)

    @property
    def id(self) -> str:
        return digest(f"{self.lane.name} {self.place}")
