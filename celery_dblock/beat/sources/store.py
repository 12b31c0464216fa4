"""Entries that `Schedules.save` has put into the store."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from celery import Celery
from celery.beat import ScheduleEntry

from celery_dblock.beat.entries import Entry, with_options
from celery_dblock.beat.slots import Clocked
from celery_dblock.beat.sources.base import ReportProblem, Source
from celery_dblock.beat.stored import schedules
from celery_dblock.beat.stored.catalog import Catalog, Saved, first_cursor, name_in
from celery_dblock.beat.stored.definitions import LONGEST_NAME
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.items import CollectionsDenied, Item
from celery_dblock.util.text import to_bytes
from celery_dblock.util.times import zone_named

_SEARCH_AT_ONCE = 5000


@dataclass(eq=False, kw_only=True)
class StoredEntry(Entry):
    item: Item
    saved: Saved


class StoreSource(Source):
    kind = "store"

    def __init__(self, app: Celery, report_problem: ReportProblem, entry_class: type[Any] = ScheduleEntry) -> None:
        super().__init__(app, report_problem, entry_class)
        self.catalog = Catalog(store_for(app))

    def has(self, name: str) -> bool:
        return self._find(name)[0] is not None

    def get(self, name: str) -> Entry | None:
        item, now = self._find(name)
        return item and self.load(item, now)

    def each(self, prefix: str = "") -> Iterator[Entry]:
        items = self.catalog.each(prefix) if _could_be_stored(prefix) else ()
        return filter(None, (self.load(item, 0) for item in items))

    def containing(self, text: str, after: str, page: int) -> Iterator[Entry]:
        """Yield the entries that follow the name `after`, and whose names have a text in any letter case."""
        items = self.catalog.each("", after, _SEARCH_AT_ONCE if text else page) if _could_be_stored(after) else ()
        wanted = text.casefold()
        return filter(None, (self.load(item, 0) for item in items if wanted in name_in(item).casefold()))

    def load(self, item: Item, read_at: int) -> StoredEntry | None:
        """Return None, and report the problem, if the entry cannot be read."""
        name = name_in(item)
        try:
            saved = Saved.of(item)
            task, stored, zone_name, args, kwargs, options = saved.definition
            schedule, current = schedules.load(stored, zone := zone_named(zone_name))
            fields = {"task": task, "schedule": schedule, "args": args, "kwargs": kwargs, "options": options}
            message = self.entry_class(name=name, app=self.app, **fields)
            entry = StoredEntry(name, message, saved.with_edits(current), zone=zone, item=item, saved=saved)
            with_options(entry, store_for(self.app).settings.catchup)
        except Exception as error:
            self.report(name, error)
            return None
        entry.one_off = current.definition if isinstance(current, Clocked) else None
        entry.begins_after, entry.read_at = read_at and first_cursor(read_at), read_at
        return entry

    def on_ended(self, entry: Entry, last: int | None, is_paused: bool) -> None:
        """Remove an entry that has had its one run, unless it has been saved again. A paused one stays for now."""
        if isinstance(entry, StoredEntry) and not is_paused:
            self.catalog.remove_if_unchanged(entry.item)

    def _find(self, name: str) -> tuple[Item | None, int]:
        # Nobody can have saved an entry without the rights.
        with contextlib.suppress(CollectionsDenied):
            return self.catalog.find(name) if _could_be_stored(name) else (None, 0)
        return None, 0


def _could_be_stored(name: str) -> bool:
    return len(to_bytes(name)) <= LONGEST_NAME
