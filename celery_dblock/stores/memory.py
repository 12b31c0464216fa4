"""A store inside one process, for tests and eager mode."""

import bisect
import time
from collections.abc import Sequence
from typing import Any

from celery_dblock.stores.base import NO_RECORD, Backend, Connection, Page, Reading, Record
from celery_dblock.stores.items import Collection, Item, Listing, Range
from celery_dblock.util.threads import native


class MemoryBackend(Backend, Connection):
    label = "memory://"

    def __init__(self) -> None:
        self._records: dict[bytes, Record] = {}
        self._items: list[tuple[str, str]] = []
        """The name and body of every item of every collection, in order. None expires."""
        self._mutex = native("_thread", "allocate_lock")()

    def now(self) -> int:
        return time.time_ns() // 1000

    def connect(self, deadline: float) -> Connection:
        return self

    def read(self, key: bytes) -> Reading:
        return Reading(self._records.get(key, NO_RECORD), self.now())

    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | Reading:
        with self._mutex:
            record, now = self.read(key)
            if record.version == version and earliest <= now <= latest:
                self._records[key] = new
                return now
            return Reading(record, now)

    def page(self, prefix: bytes, cursor: Any) -> Page:
        records = sorted(item for item in self._records.copy().items() if item[0].startswith(prefix))
        return Page(records, self.now(), None)

    def keys(self, prefix: bytes, cursor: Any) -> tuple[list[bytes], Any]:
        records, now, _ = self.page(prefix, None)
        return [key for key, record in records if record.expires > now], None

    def delete(self, records: list[tuple[bytes, Record]]) -> int:
        with self._mutex:
            unchanged = [key for key, record in records if self._records.get(key) == record]
            for key in unchanged:
                del self._records[key]
            return len(unchanged)

    def add_items(self, items: Sequence[Item]) -> bool:
        with self._mutex:
            if any(self._body_at(item) is not None for item in items):
                return False
            for item in items:
                bisect.insort(self._items, (_name(item.collection, item.position), item.body))
            return True

    def replace_item(self, old: Item, new: Item) -> bool:
        with self._mutex:
            if self._body_at(old) != old.body or (new[:2] != old[:2] and self._body_at(new) is not None):
                return False
            del self._items[self._index(old.collection, old.position)]
            bisect.insort(self._items, (_name(new.collection, new.position), new.body))
            return True

    def remove_items(self, items: Sequence[Item]) -> None:
        with self._mutex:
            for item in items:
                if self._body_at(item) is not None:
                    del self._items[self._index(item.collection, item.position)]

    def read_items(self, ranges: Sequence[Range]) -> Listing:
        with self._mutex:
            return Listing([self._read_range(each) for each in ranges], self.now())

    def count_items(self, within: Range) -> int:
        with self._mutex:
            return max(self._index(within.collection, within.end) - self._index(within.collection, within.first), 0)

    def close(self) -> None:
        """There is no connection, and the records must stay."""

    def _read_range(self, each: Range) -> list[Item]:
        first, end = self._index(each.collection, each.first), self._index(each.collection, each.end)
        found = self._items[first + each.skip : min(end, first + each.skip + each.limit)]
        return [each.collection.item(name.partition("\0")[2], body) for name, body in found]

    def _index(self, collection: Collection, position: str) -> int:
        return bisect.bisect_left(self._items, (_name(collection, position),))

    def _body_at(self, item: Item) -> str | None:
        index, wanted = self._index(item.collection, item.position), _name(item.collection, item.position)
        return next((body for name, body in self._items[index : index + 1] if name == wanted), None)


def _name(collection: Collection, position: str) -> str:
    return f"{collection.namespace}{collection.name}\0{position}"
