"""Looks at an app's entries of every source as a beat would, without writing or sending anything."""

import itertools
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import NamedTuple

from celery import Celery

from celery_dblock.beat import Scheduler, forecast
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.ledger import Ledger, key_of
from celery_dblock.beat.sources.base import LoadedSource, ReportProblem, Source
from celery_dblock.beat.sources.config import ConfigSource
from celery_dblock.beat.sources.store import StoreSource
from celery_dblock.beat.stored.agenda import NAME_IS_TAKEN
from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import brief, to_datetime

CELERYS_OWN_ENTRY = "celery.backend_cleanup"
"""Celery adds this entry to almost every app, so it is no sign that the app should have a beat."""


@dataclass(frozen=True)
class EntryStatus:
    """A schedule entry, as `Schedules` returns it. Times are in UTC.

    Attributes:
        name: The entry's name.
        task: The name of its task.
        source: "config" for ``beat_schedule``, "django" for django-celery-beat, or "store".
        paused: Whether it is paused.
        last: The latest slot that a beat has sent, or None. Manual runs do not count.
        next: Its next slot. That is None while it is paused, and for your own schedule class.
        schedule: Its schedule as text, such as "0 9 * * mon-fri" or "1h30m".
        timezone: The name of the zone in which that is read.

    Example::

        for entry in Schedules(app).list():
            print(entry.name, "runs next at", entry.next)
    """

    name: str
    task: str
    source: str
    paused: bool
    last: datetime | None
    next: datetime | None
    schedule: str
    timezone: str


class Outlook(NamedTuple):
    status: EntryStatus
    slots: list[datetime]
    """The next few, in UTC."""
    zone: tzinfo


def load_tasks(app: Celery) -> None:
    """Import the app's tasks as a beat does, since their modules may add entries. Under Django this sets Django up."""
    app.loader.import_default_modules()
    app.finalize()


def unknown(name: str) -> ConfigurationError:
    return ConfigurationError(f"There is no entry {brief(name)}: `dblock schedule` lists them")


class Entries:
    """If both sources have a name, the entry in the store is the one that does not count."""

    def __init__(self, app: Celery, report_problem: ReportProblem | None = None) -> None:
        self.store = store_for(app)
        self.problems: dict[str, str] = {}
        """What is wrong with each of the entries so far that a beat would leave out."""
        report = report_problem or self.problems.__setitem__
        self.own, self.stored = _own_source(app, report), StoreSource(app, report)

    def source_of(self, name: str) -> Source | None:
        return next((source for source in (self.own, self.stored) if source.has(name)), None)

    def find(self, name: str) -> tuple[Source, Entry] | None:
        """This raises for an entry that is there, but is not valid."""
        source = self.own if self.own.has(name) else self.stored
        if entry := source.get(name):
            return source, entry
        if name in self.problems:
            raise ConfigurationError(self.problems[name])
        return None

    def each(self, prefix: str = "") -> Iterator[tuple[Source, Entry]]:
        names = set()
        for entry in self.own.each(prefix):
            names.add(entry.name)
            yield self.own, entry
        for entry in self.stored.each(prefix):
            if entry.name in names:
                self.stored.report(entry.name, ValueError(NAME_IS_TAKEN))
            else:
                yield self.stored, entry

    def ledger_of(self, name: str) -> tuple[Ledger, int]:
        """Also return the store's time."""
        data, now = self.store.read(key_of(name))
        return Ledger(data, now), now

    def outlook(self, source: Source, entry: Entry, after: int | None = None, count: int = 1) -> Outlook:
        """It has the next `count` slots after a time, which by default is now."""
        ledger, now = self.ledger_of(entry.name)
        coming = forecast.slots_to_come(entry, ledger, now, now if after is None else after)
        slots = list(map(to_datetime, itertools.islice(coming, count)))
        status = EntryStatus(
            name=entry.name,
            task=str(entry.message.task),
            source=source.kind,
            paused=ledger.is_paused,
            last=to_datetime(ledger.sent) if ledger.sent else None,
            next=next(iter(slots), None),
            schedule=forecast.describe(entry),
            timezone=str(entry.zone),
        )
        return Outlook(status, slots, entry.zone)

    def outlooks(self, found: Iterable[tuple[Source, Entry]], after: int | None, count: int) -> Iterator[Outlook]:
        for source, entry in found:
            try:
                yield self.outlook(source, entry, after, count)
            except (ConfigurationError, TypeError, ValueError) as error:
                source.report(entry.name, error)


def ignores_django_rows(app: Celery) -> bool:
    """Whether django-celery-beat is installed, and no setting says to read it. A beat may be told so by ``-S``."""
    return "django_celery_beat.models" in sys.modules and not _uses_django(app)


def _uses_django(app: Celery) -> bool:
    return "django" in str(app.conf.beat_scheduler).lower()


def _own_source(app: Celery, report_problem: ReportProblem) -> LoadedSource:
    if _uses_django(app):
        from celery_dblock.beat.sources.django import DjangoSource

        return DjangoSource(app, report_problem)
    return ConfigSource(Scheduler(app), report_problem)
