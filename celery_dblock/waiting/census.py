"""Counts and lists parked calls, at a cost that grows with the lanes and not with the calls.

A lane that has one key is found by it. Those that have several are all read, and so need no index to be kept up.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from celery_dblock.policy.steering import EVERY_KEY, covers
from celery_dblock.stores.items import CollectionsDenied, Range
from celery_dblock.util.text import shorten
from celery_dblock.waiting.calls import Calls, call_in, lane_position_in
from celery_dblock.waiting.model import JOINT, Call, State, spelled, time_of


class Backlog(NamedTuple):
    """The calls that wait in one lane."""

    first: Call
    waiting: int

    @property
    def since(self) -> int:
        return time_of(self.first.place)


def of_prefix(calls: Calls, prefix: str) -> Iterator[Backlog]:
    """Yield the backlogs of the keys that start with `prefix`."""
    yield from _backlogs(calls, calls.within(State.WAITING, spelled(prefix)))
    if prefix:
        yield from _backlogs(calls, calls.within(State.WAITING, JOINT), lambda key: key.startswith(prefix))


def of_key(calls: Calls, key: str) -> Iterator[Backlog]:
    yield from _backlogs(calls, calls.within(State.WAITING, _start_of_lanes(key)))
    yield from _backlogs(calls, calls.within(State.WAITING, JOINT), shorten(key).__eq__)


def of_pattern(calls: Calls, pattern: str | None) -> Iterator[Backlog]:
    """A pattern is a key, "NAME:*" for a name and all of its keys, or None for every key."""
    for start in _starts_for(pattern):
        yield from _backlogs(calls, calls.within(State.WAITING, start), _matcher(pattern))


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


def _backlogs(calls: Calls, within: Range, is_wanted: Callable[[str], bool] = bool) -> Iterator[Backlog]:
    collections = calls.store.collections
    while True:
        try:
            [items], _ = collections.read(within)
        except CollectionsDenied:
            return  # No call can have been parked with these rights.
        lanes = [list(lane) for _, lane in itertools.groupby(items, lane_position_in)]
        cut_short = lanes.pop() if len(items) == within.limit else None
        backlogs = (Backlog(call_in(lane[0]), len(lane)) for lane in lanes)
        yield from (backlog for backlog in backlogs if any(map(is_wanted, backlog.first.lane.keys)))
        if cut_short is None:
            return
        whole = calls.in_lane(State.WAITING, (first := call_in(cut_short[0])).lane)
        if any(map(is_wanted, first.lane.keys)):
            yield Backlog(first, collections.count(whole))
        within = within.past(whole.first)
