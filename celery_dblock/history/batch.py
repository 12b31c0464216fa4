"""Writes the events that a process has collected, and turns repeats on one key into a storm, which counts them."""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace

from celery_dblock.errors import Contended
from celery_dblock.history import trimming
from celery_dblock.history.layout import STORM, Layout, event_in, rank_of_time, subject
from celery_dblock.history.model import STORM_LENGTH, Category, Event
from celery_dblock.stores.items import Item, Range

MOST_EVENTS = 10_000
"""A batch keeps no more than this of each category in memory. It still counts the repeats of those that it has."""

BEFORE_A_STORM = 4
"""This many repeats in `STORM_LENGTH` are listed one by one."""

FOUND_IN_A_STORM = 1000
"""The first so many calls of a storm can be found by their task ids."""

_EVENTS_AT_ONCE = 100
_KEYS_AT_ONCE = 160
_RECENT_EVENTS = 64
_TRIES = 5
_MOST_WRITERS = 100


@dataclass
class Repeats:
    """The events of one kind on one key. Only the first of them are kept."""

    last: Event
    events: list[Event] = field(default_factory=list)
    count: int = 0

    def as_storm(self) -> Event:
        first, last = self.events[0], self.last
        return replace(first, task_id=None, holder=last.holder, count=self.count, until=max(first.at, last.at))


class Batch:
    def __init__(self) -> None:
        self._sizes: Counter[Category] = Counter()
        self._repeats: dict[tuple[str | None, str, int], Repeats] = {}
        self._storms: list[tuple[Item | None, Repeats]] = []
        """Each has the index's item for the storm that the repeats go on with, if there is one."""
        self._events: list[Event] = []

    def add(self, event: Event) -> None:
        has_room = self._sizes[event.category] < MOST_EVENTS
        if event.category is Category.REFUSED and event.key is not None:
            # In an outage, one batch may cover hours.
            series = event.key, event.kind, event.at // STORM_LENGTH
            if (repeats := self._repeats.get(series)) is None:
                if not has_room:
                    return
                repeats = Repeats(event)
            if has_room and len(repeats.events) < FOUND_IN_A_STORM:
                repeats.events.append(event)
                self._sizes[event.category] += 1
            repeats.last, repeats.count = event, repeats.count + 1
            self._repeats[series] = repeats
        elif has_room:
            self._events.append(event)
            self._sizes[event.category] += 1

    def write(self, layout: Layout) -> None:
        """After a failure this can be called again. It goes on with the same write, which does no harm twice."""
        while some := dict(itertools.islice(self._repeats.items(), _KEYS_AT_ONCE)):
            recent = layout.collections.read_many([_recent(layout, repeats.events[0]) for repeats in some.values()])
            for series, items in zip(some, recent, strict=True):
                self._sort(self._repeats.pop(series), items)
        while self._storms:
            going_on, repeats = self._storms[-1]
            room = max(FOUND_IN_A_STORM - _count_in(layout, going_on, repeats.as_storm()), 0)
            self._events += (
                replace(each, category=Category.IN_STORM) for each in repeats.events[:room] if each.task_id
            )
            self._storms.pop()
        while events := self._events[:_EVENTS_AT_ONCE]:
            layout.collections.add(*(item for event in events for item in layout.items_of(event)))
            del self._events[:_EVENTS_AT_ONCE]
            trimming.keep_bounds(layout, events)

    def _sort(self, repeats: Repeats, recent: list[Item]) -> None:
        """Decide whether repeats are a storm, given the index's recent items for their key."""
        kind = repeats.last.kind
        going_on = next((item for item in recent if item.body == kind + STORM), None)
        is_few = sum(item.body == kind for item in recent) + repeats.count <= BEFORE_A_STORM
        if is_few and not going_on and len(repeats.events) == repeats.count:
            self._events += repeats.events
        else:
            self._storms.append((going_on, repeats))


def _recent(layout: Layout, first: Event) -> Range:
    """Another process may already have written a storm that began a little later."""
    since, before = first.at - STORM_LENGTH, rank_of_time(first.at + STORM_LENGTH // 10)
    return layout.newest(subject("key", str(first.key)), Category.REFUSED, _RECENT_EVENTS, since, before)


def _count_in(layout: Layout, going_on: Item | None, more: Event) -> int:
    """Add to a storm, or else begin one. Returns how many calls it had before."""
    for _ in range(_TRIES):
        item = next(iter(layout.look_up([going_on] if going_on else [])), None)
        if item is None or (storm := event_in(item)) is None:
            layout.collections.add(*layout.items_of(more))
            trimming.keep_bounds(layout, [more])
            return 0
        if more.serial in storm.additions:
            return storm.count - more.count
        latest = max(storm, more, key=lambda each: each.until)
        others = [serial for serial in storm.additions.split() if serial[-6:] != more.serial[-6:]]
        additions = " ".join([*others, more.serial][-_MOST_WRITERS:])
        new = replace(
            storm, count=storm.count + more.count, holder=latest.holder, until=latest.until, additions=additions
        )
        if layout.collections.replace(item, layout.item_of(new)):
            return storm.count
    raise Contended("other processes keep adding to the same storm")
