"""Where events are in the store.

An event is an item of the collection "history", at its category and its *rank*, which puts the newest first. For each
of its *subjects* (its key, its entry and its task id) it has an item in "history-index" too. One write adds or removes
them all.
"""

import dataclasses
import json
import operator
from collections.abc import Sequence

from celery_dblock.history.model import Category, Event
from celery_dblock.stores.collections import Collections
from celery_dblock.stores.items import Item, Range
from celery_dblock.util.text import digest

STORM = " storm"
"""The body of an item in the index is its event's `kind`, and for a storm this follows."""

_END_OF_TIME = 2**60 - 1
_TIME_DIGITS = 15
_CATEGORIES = {category.letter: category for category in Category}
_STORED = [field.name for field in dataclasses.fields(Event)][3:]
_stored_fields = operator.attrgetter(*_STORED)
_encode = json.JSONEncoder(separators=(",", ":")).encode


def subject(field: str, value: str) -> str:
    """`field` is "key", "entry" or "task_id"."""
    return field[0] + digest(value)[:20]


def subjects_of(event: Event, fields: Sequence[str] = ("key", "entry", "task_id")) -> list[str]:
    return [subject(field, value) for field in fields if (value := getattr(event, field)) is not None]


def rank_of_time(at: int) -> str:
    """Return how the ranks of the events of one microsecond start."""
    return f"{_END_OF_TIME - min(max(at, 0), _END_OF_TIME):0{_TIME_DIGITS}x}"


def rank_of(event: Event) -> str:
    return rank_of_time(event.at) + event.serial


def rank_in(item: Item) -> str:
    return item.position.rpartition(" ")[2]


def event_in(item: Item) -> Event | None:
    """Return None for an item that is damaged. History is not worth an error."""
    rank = rank_in(item)
    try:
        at = _END_OF_TIME - int(rank[:_TIME_DIGITS], 16)
        return Event(_CATEGORIES[item.position[0]], at, rank[_TIME_DIGITS:], *json.loads(item.body)[: len(_STORED)])
    except (LookupError, TypeError, ValueError):
        return None


class Layout:
    def __init__(self, collections: Collections, keep: int, share: float = 1) -> None:
        self.collections, self.keep = collections, keep
        self.share = share
        """How much of its bounds in all history may use."""
        # If nobody is left to trim them, they go by themselves.
        self._events, self._index = collections.named("history", keep), collections.named("history-index", keep)

    def item_of(self, event: Event) -> Item:
        return Item(self._events, f"{event.category.letter} {rank_of(event)}", _encode(_stored_fields(event)))

    def items_of(self, event: Event) -> list[Item]:
        own = self.item_of(event)
        body = event.kind + (STORM if event.until else "") if event.category is Category.REFUSED else ""
        return [own, *(Item(self._index, f"{each} {own.position}", body) for each in subjects_of(event))]

    def newest(self, subject: str | None, category: Category, limit: int, since: int = 0, before: str = "") -> Range:
        """The range of a subject's events, or of all, that are from `since` on and come after the rank `before`."""
        collection, start = (self._index, f"{subject} ") if subject else (self._events, "")
        start += f"{category.letter} "
        return (
            collection.starting_with(start, limit).after(start + before)._replace(end=start + rank_of_time(since - 1))
        )

    def look_up(self, items: Sequence[Item]) -> list[Item]:
        """Return the items in "history" for those of one range. An event that has just been removed is left out."""
        if not items or items[0].collection == self._events:
            return list(items)
        ranges = [self._events.starting_with(item.position.partition(" ")[2]) for item in items]
        return [item for found in self.collections.read_many(ranges) for item in found]
