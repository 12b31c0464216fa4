"""Removes the events that are too old, and the oldest of those that are too many. Whoever writes history does this."""

import math
from collections import Counter
from collections.abc import Sequence

from celery_dblock.history.layout import Layout, event_in, rank_of_time, subjects_of
from celery_dblock.history.model import BYTES_WHEN_FULL, Category, Event
from celery_dblock.stores.items import Item, Range
from celery_dblock.util import jitter

_AT_ONCE = 100
_SHARE_OF_MEMORY = 0.1
_SLACK = 0.05
"""A bound is checked whenever about this share of it has been written."""


def share_that_fits(memory_limit: int | None) -> float:
    """Return by how much to scale the bounds in all, so that history cannot fill a small server and so stop calls."""
    return min(memory_limit * _SHARE_OF_MEMORY / BYTES_WHEN_FULL, 1) if memory_limit else 1


def keep_bounds(layout: Layout, written: Sequence[Event]) -> None:
    """Chance decides when to check, because a short-lived process would never count up to its turn."""
    series = ((each, event.category) for event in written for each in (None, *subjects_of(event, ("key", "entry"))))
    for (subject, category), count in Counter(series).items():
        most = category.for_one if subject else math.ceil(category.in_all * layout.share)
        if jitter.chance(count / (most * _SLACK)):
            excess = layout.newest(subject, category, _AT_ONCE)._replace(skip=most)
            _remove(layout, excess, layout.collections.read(excess).ranges[0])


def expire(layout: Layout) -> None:
    now = layout.collections.read(layout.newest(None, Category.ACTION, 1)).now
    ranges = [layout.newest(None, each, _AT_ONCE, before=rank_of_time(now - layout.keep)) for each in Category]
    for within, items in zip(ranges, layout.collections.read_many(ranges), strict=True):
        _remove(layout, within, items)


def _remove(layout: Layout, within: Range, items: list[Item]) -> None:
    """Remove the events in a range, given its first page."""
    while items:
        events = filter(None, map(event_in, layout.look_up(items)))
        layout.collections.remove([*{*items, *(item for event in events for item in layout.items_of(event))}])
        is_full = len(items) == within.limit
        items = layout.collections.read(within.after(items[-1].position)).ranges[0] if is_full else []
