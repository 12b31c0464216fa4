"""A store's ordered collections, with the retries and deadlines that its records have. `items` says what they are."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from celery_dblock.stores.items import Collection, Item, Listing, Range
from celery_dblock.util.text import digest

_LONGEST_NAMESPACE = 64
_RANGES_AT_ONCE = 16
"""SQL has a statement for each number of ranges, and a process keeps all those that it has used."""


class Collections:
    """`retrying` is `Store.retrying`, and `set_clock` is told the store's time whenever an answer has it.

    If the reply to a write is lost, the write is tried again, and then finds its own change. So False from `add` or
    `replace` may mean that it worked. A caller that needs to know puts something of its own into the item.
    """

    def __init__(self, namespace: str, retrying: Callable[..., Any], set_clock: Callable[[int], None]) -> None:
        self._namespace = namespace if len(namespace) <= _LONGEST_NAMESPACE else digest(namespace)
        self._retrying = retrying
        self._set_clock = set_clock

    def named(self, name: str, lifetime: int | None = None) -> Collection:
        """Refer to a collection. Its name is printable ASCII, of at most 128 characters."""
        return Collection(self._namespace, name, lifetime)

    def add(self, *items: Item) -> bool:
        return bool(self._retrying(lambda connection: connection.add_items(items)))

    def replace(self, old: Item, new: Item) -> bool:
        return bool(self._retrying(lambda connection: connection.replace_item(old, new)))

    def remove(self, items: Sequence[Item]) -> None:
        if items:
            self._retrying(lambda connection: connection.remove_items(items))

    def read(self, *ranges: Range) -> Listing:
        listing: Listing = self._retrying(lambda connection: connection.read_items(ranges))
        self._set_clock(listing.now)
        return listing

    def read_many(self, ranges: Sequence[Range]) -> list[list[Item]]:
        """Read any number of ranges, some at a time, and so not all at one moment."""
        groups = (ranges[first : first + _RANGES_AT_ONCE] for first in range(0, len(ranges), _RANGES_AT_ONCE))
        return [items for group in groups for items in self.read(*group).ranges]

    def first(self, within: Range) -> Item | None:
        return next(iter(self.read(within._replace(limit=1)).ranges[0]), None)

    def each(self, within: Range) -> Iterator[Item]:
        """Yield all the items in a range, reading as many at a time as its limit says."""
        while True:
            [items], _ = self.read(within)
            yield from items
            if len(items) < within.limit:
                return
            within = within.after(items[-1].position)

    def count(self, within: Range) -> int:
        return int(self._retrying(lambda connection: connection.count_items(within)))
