"""Counts and lists parked calls, at a cost that grows with the lanes and not with the calls.

A lane that has one key is found by it. Those that have several are all read, and so need no index to be kept up.
"""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from celery_dblock.policy.steering import EVERY_KEY, covers
from celery_dblock.stores.items import CollectionsDenied, Item
from celery_dblock.util.text import shorten
from celery_dblock.waiting.calls import Calls, call_in, keys_in, lane_position_in
from celery_dblock.waiting.model import JOINT, ORDERED, Call, State, spelled, time_of

_FIRST_PAGE, _LARGEST_PAGE = 200, 5000

Tally = tuple[int, int]
"""How many calls wait, and since when the oldest has."""


class Backlog(NamedTuple):
    """The calls that wait in one lane. There may be very many, so each part is decoded only if it is asked for."""

    item: Item
    waiting: int

    @property
    def first(self) -> Call:
        return call_in(self.item)

    @property
    def keys(self) -> Sequence[str]:
        return keys_in(self.item)

    @property
    def place(self) -> str:
        return self.item.position.rpartition(" ")[2]

    @property
    def route(self) -> str:
        route = self.item.position.split(" ")[2]
        return self.first.route if route == ORDERED else route

    @property
    def since(self) -> int:
        return time_of(self.place)


def of_prefix(calls: Calls, prefix: str) -> Iterator[Backlog]:
    """Yield the backlogs of the keys that start with `prefix`."""
    yield from _backlogs(calls, spelled(prefix))
    if prefix:
        yield from _joint(calls, prefix, lambda key: key.startswith(prefix))


def of_key(calls: Calls, key: str) -> Iterator[Backlog]:
    yield from _backlogs(calls, _start_of_lanes(key))
    yield from _joint(calls, shorten(key), shorten(key).__eq__)


def of_pattern(calls: Calls, pattern: str | None) -> Iterator[Backlog]:
    """A pattern is a key, "NAME:*" for a name and all of its keys, or None for every key."""
    for start in _starts_for(pattern):
        if pattern and start == JOINT:
            yield from _joint(calls, shorten(pattern.removesuffix(EVERY_KEY)), _matcher(pattern))
        else:
            yield from _backlogs(calls, start)


def tally_by_key(backlogs: Iterable[Backlog]) -> dict[str, Tally]:
    """A lane counts under each of its keys. This keeps no backlog, which makes it twice as fast for very many."""
    tallies: dict[str, Tally] = {}
    for backlog in backlogs:
        own = backlog.waiting, backlog.since
        for key in backlog.keys:
            so_far = tallies.get(key)
            tallies[key] = (so_far[0] + own[0], min(so_far[1], own[1])) if so_far else own
    return tallies


def tally(backlogs: Iterable[Backlog]) -> Tally | None:
    found = list(backlogs)
    return (sum(each.waiting for each in found), min(each.since for each in found)) if found else None


def taken(calls: Calls, pattern: str | None) -> Iterator[Call]:
    """Yield the calls that are running or being ended, or were when their worker died."""
    with contextlib.suppress(CollectionsDenied):
        for start in _starts_for(pattern):
            found = calls.each(calls.within(State.TAKEN, start))
            yield from (call for call in found if any(map(_matcher(pattern), call.lane.keys)))


def _starts_for(pattern: str | None) -> list[str]:
    if pattern is None:
        return [""]
    key = pattern.removesuffix(EVERY_KEY)
    return [_start_of_lanes(key), *([] if key == pattern else [spelled(f"{key}:")]), JOINT]


def _matcher(pattern: str | None) -> Callable[[str], bool]:
    return lambda key: pattern is None or covers(pattern, key) or key == shorten(pattern.removesuffix(EVERY_KEY))


def _start_of_lanes(key: str) -> str:
    return f"{spelled(shorten(key))} "


def _joint(calls: Calls, start: str, is_wanted: Callable[[str], bool]) -> Iterator[Backlog]:
    """Every key that is wanted has that start, so most lanes are ruled out without being decoded."""
    sign = json.dumps(start)[:-1]
    return (each for each in _backlogs(calls, JOINT) if sign in each.item.body and any(map(is_wanted, each.keys)))


def _backlogs(calls: Calls, start: str) -> Iterator[Backlog]:
    """Pages grow while they have many lanes. The rest of a lane that is longer than a page is counted, and not read."""
    collections, within = calls.store.collections, calls.within(State.WAITING, start, _FIRST_PAGE)
    while True:
        try:
            [items], _ = collections.read(within)
        except CollectionsDenied:
            return  # No call can have been parked with these rights.
        lanes = [list(lane) for _, lane in itertools.groupby(items, lane_position_in)]
        cut_short = lanes.pop() if len(items) == within.limit else None
        yield from (Backlog(lane[0], len(lane)) for lane in lanes)
        if cut_short is None:
            return
        whole = calls.within(State.WAITING, f"{lane_position_in(cut_short[0])} ")
        yield Backlog(cut_short[0], collections.count(whole))
        has_short_lanes = len(lanes) * _FIRST_PAGE > 2 * within.limit
        limit = min(2 * within.limit, _LARGEST_PAGE) if has_short_lanes else _FIRST_PAGE
        within = within.past(whole.first)._replace(limit=limit)
