"""Saves and removes stored entries. Each step is one atomic write, so a crash can only come between steps.

An entry is an item of the collection "entries". When its schedule changes, the new reminder is added first, then the
entry is replaced, and last the old reminder is removed.
"""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from celery_dblock.beat import ledger, paused_entries
from celery_dblock.beat.ledger import Ledger
from celery_dblock.beat.slots import Clocked, Timetable
from celery_dblock.beat.stored import schedules
from celery_dblock.beat.stored.definitions import Definition
from celery_dblock.beat.stored.reminders import Reminder
from celery_dblock.errors import ConfigurationError, Contended
from celery_dblock.stores.items import CollectionsDenied, Item
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.util import jitter
from celery_dblock.util.times import zone_named
from celery_dblock.util.units import DAY, LONGEST, MINUTE, SECOND, to_datetime
from celery_dblock.waiting.model import spelled

LONGEST_SAVE = MINUTE
"""For this long, a beat keeps a reminder whose entry has not been replaced yet."""

_LATEST_ONE_OFF = DAY
"""A time that is further back is refused. So the ledger still knows whether an accepted one has had its run."""

_PAGE = 100


class Saved(NamedTuple):
    """An entry as it is stored."""

    definition: Definition
    revision: str
    """It changes with the slots, and sorts after the one before. It is a time, and a random part."""
    since: int
    grid: int
    owed: list[int]
    """These three are for `schedules.Edited`."""

    @classmethod
    def of(cls, item: Item) -> "Saved":
        try:
            fields = json.loads(item.body)
            saved = cls(Definition(*(fields[name] for name in Definition._fields)), *map(fields.get, cls._fields[1:]))
            time_of(saved.revision)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
            raise ValueError("it is damaged in the store: save it again, or delete it") from None
        return saved

    def encode(self) -> str:
        fields = self.definition._asdict() | dict(zip(self._fields[1:], self[1:], strict=True))
        return json.dumps(fields, separators=(",", ":"))

    def with_edits(self, current: Timetable) -> Timetable:
        return current if isinstance(current, Clocked) else schedules.Edited(current, self.since, self.grid, self.owed)


def time_of(revision: str) -> int:
    return int(revision.partition("-")[0], 16)


def first_cursor(now: int) -> int:
    """Where an entry without a ledger goes on from. Had any later slot been sent, the ledger would still be there."""
    return now - ledger.KEEP // 2


def _position_of(name: str) -> str:
    """It ends in a space, so that a search for one name does not find those that start with it."""
    return f"{spelled(name)} "


def name_in(item: Item) -> str:
    return unquote(item.position.rstrip())


class Catalog:
    def __init__(self, store: Store) -> None:
        self._store, self._collections = store, store.collections
        self._entries = store.collections.named("entries")

    def find(self, name: str) -> tuple[Item | None, int]:
        """Return an entry's item, and the store's time."""
        [items], now = self._collections.read(self._entries.starting_with(_position_of(name)))
        return next(iter(items), None), now

    def each(self, prefix: str, after: str = "", page: int = _PAGE) -> Iterator[Item]:
        """Yield the entries in the order of their `spelled` names, from the one that follows the name `after`."""
        # Nobody can have saved an entry without the rights.
        with contextlib.suppress(CollectionsDenied):
            within = self._entries.starting_with(spelled(prefix), page)
            yield from self._collections.each(within.after(_position_of(after)))

    def save(self, name: str, definition: Definition) -> bool:
        """Returns False if the entry was like that already."""
        give_up, tries = time.monotonic() + self._store.settings.timeout / SECOND, 0
        while (outcome := self._try_to_save(name, definition)) is False:
            # The next try also finds out if that write has worked, and only its reply was lost.
            if tries and time.monotonic() > give_up:
                raise Contended(f"Entry {name} is not saved, since others keep changing it at the same time")
            time.sleep(jitter.backoff(tries := tries + 1, 0.001, 0.1))
        return bool(outcome or tries)

    def preview(self, name: str, definition: Definition) -> tuple[Timetable, int]:
        """Return the slots that an entry would have if it were saved, and the store's time. Raise as `save` does."""
        item, now = self.find(name)
        old, current = _readable(item) if item else None, _timetable_of(definition)
        if old and old[1].definition == current.definition:
            return old[1], now
        timetable = _successor(definition, old, self._ledger(name), now).with_edits(current)
        _first_slot("It would not be saved", timetable, now)
        return timetable, now

    def delete(self, name: str, keeps_ledger: bool) -> bool:
        """Return whether there was such an entry. If it is not there, this still finishes an earlier try."""
        item, now = self.find(name)
        if item:
            old, cursor = _readable(item), self._ledger(name).cursor
            self._collections.remove([item, *(self._reminders_of(name, *old, cursor, now) if old else ())])
        if not keeps_ledger:
            self.retire(name, now)
        return item is not None

    def retire(self, name: str, gone_at: int) -> None:
        if self._store.update(ledger.key_of(name), as_rule(Ledger, ledger.retire, gone_at))[0]:
            paused_entries.review(self._store, name)

    def begin_now(self, item: Item, saved: Saved, now: int) -> None:
        """Mend an entry that was saved while the store's clock was ahead, and would be silent until that time."""
        mended = saved._replace(since=now, owed=[slot for slot in saved.owed if slot <= now])
        self._collections.replace(item, item._replace(body=mended.encode()))

    def remove_if_unchanged(self, item: Item) -> None:
        """Only a replacement can have a condition. So move the item to where it would expire, and remove it there."""
        moved = self._collections.named("ended-entries", lifetime=MINUTE).item(os.urandom(8).hex())
        self._collections.replace(item, moved)
        self._collections.remove([moved])

    def remind(self, name: str) -> None:
        """Have a beat visit an entry within a second."""
        item, now = self.find(name)
        if item and (found := _readable(item)):
            self._collections.add(Reminder(now, found[0].revision, name, now).item(self._store))

    def _try_to_save(self, name: str, definition: Definition) -> bool | None:
        """Return whether it has worked, or None if there is nothing to change."""
        began, (item, now) = time.monotonic(), self.find(name)
        old = _readable(item) if item else None
        if old and old[0].definition.is_same_as(definition):
            return None
        current, position = _timetable_of(definition), _position_of(name)
        if item and old and old[1].definition == current.definition:
            new = old[0]._replace(definition=definition)
            return self._collections.replace(item, self._entries.item(position, new.encode()))
        record = self._ledger(name) if old else Ledger({}, now)
        new = _successor(definition, old, record, now)
        due = _first_slot(f"Entry {name} is not saved", new.with_edits(current), now)
        first = Reminder(due, new.revision, name, now, cursor=record.cursor).item(self._store)
        new_item = self._entries.item(position, new.encode())
        if item is None:
            return self._collections.add(new_item, first)
        self._collections.add(first)
        if not (self._collections.replace(item, new_item) or self._has_revision(name, new.revision)):
            self._collections.remove([first])
            return False
        if time.monotonic() - began > LONGEST_SAVE / SECOND / 2:
            self._collections.add(first)
        self._collections.remove(self._reminders_of(name, *old, record.cursor, now) if old else [])
        return True

    def _has_revision(self, name: str, revision: str) -> bool:
        item, _ = self.find(name)
        return bool(item and (found := _readable(item)) and found[0].revision == revision)

    def _ledger(self, name: str) -> Ledger:
        return Ledger(*self._store.read(ledger.key_of(name)))

    def _reminders_of(self, name: str, saved: Saved, timetable: Timetable, cursor: int, now: int) -> list[Item]:
        """Guess where an entry's reminder is. One that this misses is removed by a beat, when it is due."""
        times = {timetable.next_after(start) for start in (0, cursor, now)}
        return [Reminder(due, saved.revision, name, 0).item(self._store) for due in times if due]


def _timetable_of(definition: Definition) -> Timetable:
    return schedules.load(definition.schedule, zone_named(definition.timezone))[1]


def _readable(item: Item) -> tuple[Saved, Timetable] | None:
    """An entry that cannot be read can still be replaced or deleted."""
    try:
        saved = Saved.of(item)
        (timetable := saved.with_edits(_timetable_of(saved.definition))).next_after(0)
    except Exception:
        return None
    return saved, timetable


def _successor(definition: Definition, old: tuple[Saved, Timetable] | None, record: Ledger, now: int) -> Saved:
    """The slots that were due under a recurring schedule are still sent. A new interval counts from the last slot."""
    revision = f"{max(now, time_of(old[0].revision) + 1 if old else 0):016x}-{os.urandom(4).hex()}"
    if old is None or isinstance(old[1], Clocked) or definition.schedule[0] == "at":
        return Saved(definition, revision, now, now, [])
    owed = list(old[1].due(record.cursor or first_cursor(now), now)[0])
    return Saved(definition, revision, now, max(old[0].grid, record.sent or 0, *owed[-1:]), owed)


def _first_slot(refusal: str, timetable: Timetable, now: int) -> int:
    if (first := timetable.next_after(0)) is None:
        raise ConfigurationError(f"{refusal}: that event does not happen there within a year")
    if isinstance(timetable, Clocked) and first < now - _LATEST_ONE_OFF:
        when = to_datetime(first).isoformat()
        raise ConfigurationError(f"{refusal}: its time, {when}, is more than a day in the past")
    if first > now + LONGEST:
        raise ConfigurationError(f"{refusal}: its time is more than 100 years away")
    return first
