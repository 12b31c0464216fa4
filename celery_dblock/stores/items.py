"""Ordered collections: the second thing that each kind of store provides, beside records.

A collection keeps its items in the order of their positions. Each operation is one round trip, and is atomic across all
the collections of a namespace. None costs more as a collection grows, except counting and skipping.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from celery_dblock.errors import ConfigurationError, StoreUnavailable

_BEFORE_ANY_CHARACTER, _AFTER_ANY_CHARACTER = "\x01", "\x7f"


class CollectionsDenied(ConfigurationError):
    """The store's user may use records, but no collections."""


STORE_ERRORS = (StoreUnavailable, CollectionsDenied)
"""What work with collections raises while the store is down, or while its user lacks the rights."""


class Collection(NamedTuple):
    namespace: str
    name: str
    lifetime: int | None = None
    """If set, the store may forget the items this long after the last was added. Otherwise it never does."""

    def item(self, position: str, body: str = "") -> "Item":
        return Item(self, position, body)

    def starting_with(self, prefix: str, limit: int = 1) -> "Range":
        return Range(self, prefix, prefix + _AFTER_ANY_CHARACTER, limit)


class Item(NamedTuple):
    collection: Collection
    position: str
    """Printable ASCII, of at most 750 characters. No two items of a collection have the same."""
    body: str


class Range(NamedTuple):
    """The first `limit` items whose positions are from `first` up to, but not including, `end`, after `skip` others."""

    collection: Collection
    first: str
    end: str
    limit: int
    skip: int = 0

    def after(self, position: str) -> "Range":
        return self._replace(first=max(self.first, position + _BEFORE_ANY_CHARACTER), skip=0)

    def past(self, prefix: str) -> "Range":
        """Leave out all positions up to the last that starts with `prefix`."""
        return self._replace(first=max(self.first, prefix + _AFTER_ANY_CHARACTER), skip=0)


class Listing(NamedTuple):
    """The items of each of some ranges, and the store's time when they were read."""

    ranges: list[list[Item]]
    now: int


class ItemConnection(ABC):
    """What a `Connection` does with collections."""

    @abstractmethod
    def add_items(self, items: Sequence[Item]) -> bool:
        """Add all of the items, or none if one's position is taken. Returns whether it added them."""

    @abstractmethod
    def replace_item(self, old: Item, new: Item) -> bool:
        """Replace an item, if it is still there with the same body and no other item has the new position."""

    @abstractmethod
    def remove_items(self, items: Sequence[Item]) -> None:
        """Remove whatever is at the positions of these items."""

    @abstractmethod
    def read_items(self, ranges: Sequence[Range]) -> Listing: ...

    @abstractmethod
    def count_items(self, within: Range) -> int:
        """Count the items in a range, whatever its `limit` and `skip`."""
