"""Reminders say when a stored entry is due for a visit. They are an index by time, which any beat reads.

An entry that has slots to come always has a reminder. So whoever removes one has visited the entry after reading it,
and has set the next. A reminder too many costs only a visit, and equal ones become one.
"""

import json
from typing import NamedTuple
from urllib.parse import unquote

from celery_dblock.stores.items import Item, Range
from celery_dblock.stores.store import Store
from celery_dblock.waiting.model import spelled


class Reminder(NamedTuple):
    due: int
    revision: str
    """That of the entry's schedule. So whoever tidies up after one schedule cannot remove a reminder of the next."""
    name: str
    set_at: int
    late_since: int = 0
    """When it was first due, if it has been put off because the slot could not be sent."""
    cursor: int = 0
    """That of the entry's ledger, so that no slot is sent again if the store loses that."""

    @classmethod
    def of(cls, item: Item) -> "Reminder":
        due, revision, name = item.position.split(" ")
        return cls(int(due, 16), revision, unquote(name), *map(int, json.loads(item.body)[:3]))

    @property
    def waits_since(self) -> int:
        return self.late_since or max(self.due, self.set_at)

    def item(self, store: Store) -> Item:
        position = f"{self.due:016x} {self.revision} {spelled(self.name)}"
        return store.collections.named("reminders").item(position, json.dumps(self[3:]))

    def put_off(self, until: int, now: int) -> "Reminder":
        return self._replace(due=until, set_at=now, late_since=self.waits_since)


def earliest(store: Store, limit: int, until: int | None = None) -> Range:
    within = store.collections.named("reminders").starting_with("", limit)
    return within if until is None else within._replace(end=f"{until:016x}")


def move(store: Store, old: Item, new: Reminder | None) -> None:
    """Set the next reminder, if there is one, and only then remove the old one."""
    item = new and new.item(store)
    if item and store.collections.replace(old, item):
        return
    if item:
        store.collections.add(item)
    if not item or item.position != old.position:
        store.collections.remove([old])
