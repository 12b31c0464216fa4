"""Lets beats and workers say that they are alive, at the cost of one write every few seconds."""

import contextlib
import json
import math
import os
import socket
import time
from typing import NamedTuple

from celery_dblock.stores.items import STORE_ERRORS, Collection, Item
from celery_dblock.stores.retrying import within
from celery_dblock.stores.store import Store
from celery_dblock.util.units import DAY, SECOND

LATELY = 30 * SECOND
"""A process that has said nothing for this long is taken to be dead."""

_EVERY = 10.0
_LONGEST_WRITE = 1.0
_KEEP = DAY
_PAGE = 200


class Sighting(NamedTuple):
    at: int
    host: str
    pid: int
    serves: list[str]
    """For a worker, the routes whose parked calls it takes."""


class Presence:
    """One process's item in the collection of its kind, which is "beats" or "workers"."""

    def __init__(self, kind: str) -> None:
        self._kind, self._id = kind, os.urandom(8).hex()
        self._item: Item | None = None
        self._serves: list[str] = []
        self._due = -math.inf

    def renew(self, store: Store, serves: list[str]) -> None:
        """Write the item if it is time to, or if there is news."""
        if time.monotonic() < self._due and serves == self._serves:
            return
        self._serves, self._due = serves, time.monotonic() + _EVERY / 2
        # A store that refuses this write must not hold up the process's real work for long.
        with contextlib.suppress(*STORE_ERRORS), within(_LONGEST_WRITE):
            self._write(store, serves)
            self._due += _EVERY / 2

    def _write(self, store: Store, serves: list[str]) -> None:
        collection, collections = _collection(store, self._kind), store.collections
        if self._item is None:
            _remove_the_dead(store, collection)
        now = store.clock() or collections.read(collection.starting_with("?")).now
        new = collection.item(self._id, json.dumps(Sighting(now, socket.gethostname(), os.getpid(), serves)))
        if not (self._item and collections.replace(self._item, new)):
            collections.remove([new])
            collections.add(new)
        self._item = new


def sightings(store: Store, kind: str) -> tuple[list[Sighting], int]:
    """Return the last sighting of each process, the latest first, and the store's time."""
    items = _collection(store, kind).starting_with("", _PAGE)
    found = sorted(map(_sighting, store.collections.each(items)), reverse=True)
    return found, store.collections.read(items._replace(limit=1)).now


def is_recent(sighting: Sighting, now: int) -> bool:
    """One that lies ahead was written before the store's clock went back, and a live process has since replaced it."""
    return abs(now - sighting.at) <= LATELY


def _remove_the_dead(store: Store, collection: Collection) -> None:
    """Each process that starts does this, so that restarts cannot make the collection grow."""
    [items], now = store.collections.read(collection.starting_with("", _PAGE))
    store.collections.remove([item for item in items if not is_recent(_sighting(item), now)])


def _collection(store: Store, kind: str) -> Collection:
    return store.collections.named(kind, _KEEP)


def _sighting(item: Item) -> Sighting:
    """One that is damaged counts as long dead."""
    try:
        at, host, pid, serves, *_ = json.loads(item.body)
        return Sighting(int(at), str(host), int(pid), list(serves))
    except (TypeError, ValueError):
        return Sighting(0, "", 0, [])
