"""Stands in for a beat under the test fixture: it works out which slots would have been sent, and sends none."""

import itertools
from collections.abc import Iterator

from celery import Celery

from celery_dblock.beat import forecast, pauses
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.ledger import Ledger
from celery_dblock.beat.sources.store import StoredEntry
from celery_dblock.control.entries import CELERYS_OWN_ENTRY, Entries
from celery_dblock.errors import ConfigurationError

_MOST_SLOTS = 100_000


def due_entries(app: Celery, began: int, since: int, now: int) -> list[str]:
    """Return an entry's name for each slot after `since` and up to `now`, for a beat that started at `began`."""
    app.finalize()
    entries, sent = Entries(app), []
    for source, entry in list(entries.each()):
        ledger, _ = entries.ledger_of(entry.name)
        ledger.cursor = began
        slots = list(itertools.islice(itertools.takewhile(now.__ge__, _slots(entry, ledger, since)), _MOST_SLOTS))
        if len(slots) == _MOST_SLOTS:
            raise ConfigurationError(f"Entry {entry.name} has had {_MOST_SLOTS:,} slots or more: advance by less")
        sent += [(slot, entry.name) for slot in slots if not pauses.covers(ledger, slot)]
        if slots and entry.one_off and source is entries.stored:
            source.on_ended(entry, None, ledger.is_paused)
    if entries.problems:
        raise ConfigurationError(". ".join(entries.problems.values()))
    return [name for _, name in sorted(sent) if name != CELERYS_OWN_ENTRY]


def _slots(entry: Entry, ledger: Ledger, since: int) -> Iterator[int]:
    if isinstance(entry, StoredEntry):
        # Its own timetable has the slots of its earlier schedules too, and one run is due however late it is.
        slot = 0 if entry.one_off else since
        while slot := entry.timetable.next_after(slot) or 0:
            yield slot
    elif entry.one_off:
        yield from filter(since.__lt__, itertools.islice(forecast.slots_after(entry, ledger, since, ledger.cursor), 1))
    else:
        yield from forecast.slots_after(entry, ledger, since, since)
