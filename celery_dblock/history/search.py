"""Finds events, the newest first."""

import heapq
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from celery_dblock.history import recorder
from celery_dblock.history.layout import Layout, event_in, rank_in, subject
from celery_dblock.history.model import STORM_LENGTH, Category, Event
from celery_dblock.policy.steering import EVERY_KEY, covers
from celery_dblock.stores.items import Item, Range
from celery_dblock.stores.store import Store

_LARGEST_PAGE = 2000
_LOOK_UP_AT_ONCE = 16


@dataclass(frozen=True)
class Query:
    """What is None does not narrow the search."""

    key: str | None = None
    """A key, or "NAME:*"."""
    task_id: str | None = None
    entry: str | None = None
    since: int = 0
    before: str = ""
    """A rank. Only older events are wanted."""

    @property
    def name(self) -> str | None:
        return self.key.removesuffix(EVERY_KEY) if self.key and self.key.endswith(EVERY_KEY) else None

    @property
    def subject(self) -> str | None:
        """The subject in the index that is likely to have the fewest events."""
        given = {"task_id": self.task_id, "entry": self.entry, "key": None if self.name else self.key}
        return next((subject(field, value) for field, value in given.items() if value is not None), None)

    def matches(self, event: Event) -> bool:
        has_key = self.key is None or (event.key is not None and covers(self.key, event.key))
        return has_key and self.task_id in (None, event.task_id) and self.entry in (None, event.entry)


def find(store: Store, query: Query, page: int) -> Iterator[Event]:
    """Yield the events that match, including those that this process has yet to write. `page` is how many to expect."""
    if not store.settings.history:
        return
    recorder.flush(store)
    layout = Layout(store.collections, store.settings.history)
    since = max(query.since, (store.clock() or store.read("")[1]) - layout.keep)
    categories = [each for each in Category if each is not Category.IN_STORM or query.task_id is not None]
    page = min(page, _LARGEST_PAGE) if query.subject or not query.name else _LARGEST_PAGE
    # A storm that began earlier may have lasted until then.
    ranges = [layout.newest(query.subject, each, page, since - 2 * STORM_LENGTH, query.before) for each in categories]
    items = _merged(layout, ranges)
    # Decoding is most of what a search by name costs, and most events can be ruled out without it.
    sign = json.dumps(query.name)[:-1] if query.name else ""
    while some := list(itertools.islice(items, _LOOK_UP_AT_ONCE)):
        events = (event_in(item) for item in layout.look_up(some) if sign in item.body)
        yield from (event for event in events if event and max(event.at, event.until) >= since and query.matches(event))


def _merged(layout: Layout, ranges: Sequence[Range]) -> Iterator[Item]:
    """The first page of each range comes in one round trip, and further ones only when they are needed."""
    streams = []
    for within, items in zip(ranges, layout.collections.read_many(ranges), strict=True):
        rest = layout.collections.each(within.after(items[-1].position)) if len(items) == within.limit else ()
        streams.append(itertools.chain(items, rest))
    return iter(heapq.merge(*streams, key=rank_in))
