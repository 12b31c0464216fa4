"""Counts and lists parked calls, at a cost that grows with the lanes and not with the calls."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from celery_dblock.stores.items import CollectionsDenied, Range
from celery_dblock.util.text import shorten
from celery_dblock.waiting.calls import Calls, call_in, lane_name_in
from celery_dblock.waiting.model import Call, State, spelled, time_of


class Backlog(NamedTuple):
    """The calls that wait in one lane."""

    first: Call
    waiting: int

    @property
    def since(self) -> int:
        return time_of(self.first.place)


def of_prefix(calls: Calls, prefix: str) -> Iterator[Backlog]:
    """Yield the backlogs of the keys that start with `prefix`."""
    return _backlogs(calls, calls.within(State.WAITING, spelled(prefix)))


def of_key(calls: Calls, key: str) -> Iterator[Backlog]:
    return _backlogs(calls, calls.within(State.WAITING, _start_of_lanes(key)))


def of_pattern(calls: Calls, pattern: str | None) -> Iterator[Backlog]:
    """A pattern is a key, "NAME:*" for a name and all of its keys, or None for every key."""
    for start in _starts_for(pattern):
        yield from _backlogs(calls, calls.within(State.WAITING, start))


def taken(calls: Calls, pattern: str | None) -> Iterator[Call]:
    """Yield the calls that are running or being ended, or were when their worker died."""
    with contextlib.suppress(CollectionsDenied):
        for start in _starts_for(pattern):
            yield from calls.each(calls.within(State.TAKEN, start))


def _starts_for(pattern: str | None) -> list[str]:
    if pattern is None:
        return [""]
    key = pattern.removesuffix(":*")
    return [_start_of_lanes(key), *([] if key == pattern else [spelled(f"{key}:")])]


def _start_of_lanes(key: str) -> str:
    return f"{spelled(shorten(key))} "


def _backlogs(calls: Calls, within: Range) -> Iterator[Backlog]:
    collections = calls.store.collections
    while True:
        try:
            [items], _ = collections.read(within)
        except CollectionsDenied:
            return  # No call can have been parked with these rights.
        lanes = [list(lane) for _, lane in itertools.groupby(items, lane_name_in)]
        cut_short = lanes.pop() if len(items) == within.limit else None
        yield from (Backlog(call_in(lane[0]), len(lane)) for lane in lanes)
        if cut_short is None:
            return
        whole = calls.in_lane(State.WAITING, (first := call_in(cut_short[0])).lane)
        yield Backlog(first, collections.count(whole))
        within = within.past(whole.first)
