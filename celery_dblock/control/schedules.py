"""Looks at an app's schedule entries as a beat would, without writing or sending anything."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from celery import Celery

from celery_dblock.beat import Scheduler, ledger
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.slots import Interval, RelativeInterval, UserWritten
from celery_dblock.beat.sources.config import ConfigSource
from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import LONGEST, to_datetime, to_moment
from celery_dblock.worker.patches import lock_annotated_tasks


@dataclass(frozen=True)
class EntryStatus:
    name: str
    last: datetime | None
    next: list[datetime]


class Schedules:
    """Imports the app's tasks, since their modules may add entries."""

    def __init__(self, app: Celery) -> None:
        app.loader.import_default_modules()
        app.finalize()
        lock_annotated_tasks(app)
        self._app = app
        self.problems: dict[str, str] = {}
        """What is wrong with each entry that a beat would leave out."""
        if "django" in str(app.conf.beat_scheduler).lower():
            from celery_dblock.beat.sources.django import DjangoSource

            entries = DjangoSource(app, self.problems.__setitem__).changed_entries()
        else:
            entries = ConfigSource(Scheduler(app), self.problems.__setitem__).changed_entries()
        if entries is None:
            raise ConfigurationError("django-celery-beat's tables cannot be read: check DATABASES, and run migrate")
        self._entries = entries

    def list(self, after: datetime | None = None, count: int = 1) -> Iterator[EntryStatus]:
        """Yield each entry with its last slot, and its next `count` slots after a time, which by default is now."""
        for entry in self._entries:
            data, now = store_for(self._app).read(ledger.key_of(entry.name))
            record = ledger.Ledger(data, now)
            cursor = record.cursor or (entry.timetable.resume_after(entry.last_run_at, now) if entry.last_run_at else 0)
            upcoming = _upcoming(entry, cursor, now if after is None else to_moment(after))
            slots = list(map(to_datetime, itertools.islice(upcoming, 1 if entry.one_off else count)))
            yield EntryStatus(entry.name, to_datetime(record.sent) if record.sent else None, slots)


def _upcoming(entry: Entry, cursor: int, after: int) -> Iterator[int]:
    timetable = entry.timetable
    # A user's own schedule class can only say whether it is due now.
    if isinstance(timetable, UserWritten):
        return
    last = max(after, entry.not_before - 1, cursor if entry.last_run_at else 0)
    if isinstance(timetable, Interval) and (grid := max(cursor, entry.not_before)):
        last -= (last - grid) % timetable.period
    elif isinstance(timetable, RelativeInterval) and 0 < cursor < last:
        last = [cursor, *timetable.due(cursor, last)[0]][-1]
    end = entry.not_after or after + LONGEST
    while (slot := timetable.next_after(last)) is not None and slot < end:
        yield (last := slot)
