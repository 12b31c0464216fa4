"""``schedule``."""

from collections.abc import Iterator
from datetime import datetime, timezone

import click
from celery import Celery
from dateutil.parser import isoparse

from celery_dblock.beat import Scheduler, ledger
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.slots import Interval, RelativeInterval, UserWritten
from celery_dblock.beat.sources.base import ConfiguredDefinitions
from celery_dblock.cli.output import clock, print_json_array, print_table, say
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.util.units import LONGEST, to_datetime, to_moment


def load_entries(app: Celery) -> tuple[list[Entry], list[str]]:
    """The entries that a beat would schedule, and what is wrong with the others. It writes nothing."""
    problems: dict[str, str] = {}
    if "django" in str(app.conf.beat_scheduler).lower():
        from celery_dblock.beat.sources.django import RowDefinitions

        entries = RowDefinitions(app, problems.__setitem__).changed_entries()
    else:
        entries = ConfiguredDefinitions(Scheduler(app), problems.__setitem__).changed_entries()
    if entries is None:
        raise click.ClickException("django-celery-beat's tables cannot be read: check DATABASES, and run migrate")
    return entries, list(problems.values())


def show_schedule(app: Celery, after: str | None, count: int, as_json: bool) -> None:
    start = None if after is None else _parse_time(after)
    entries, problems = load_entries(app)
    for problem in problems:
        say(problem, err=True)
    described = ((entry.name, *_slots(store_for(app), entry, start, count)) for entry in entries)
    if as_json:
        print_json_array({"name": name, "last": last, "next": upcoming} for name, last, upcoming in described)
    else:
        rows = ([name, clock(last), " ".join(map(clock, upcoming)) or "-"] for name, last, upcoming in described)
        print_table(("Entry", "Last slot", "Next slots"), rows, "There are no entries.")


def _parse_time(text: str) -> int:
    try:
        parsed = isoparse(text.strip())
    except ValueError:
        raise click.ClickException(f"--after {text!r} is not valid: give a time such as 2030-01-31T09:00Z") from None
    return to_moment(parsed if parsed.tzinfo else parsed.replace(tzinfo=timezone.utc))


def _slots(store: Store, entry: Entry, after: int | None, count: int) -> tuple[datetime | None, list[datetime]]:
    data, now = store.read(ledger.key_of(entry.name))
    record = ledger.Ledger(data, now)
    upcoming = _upcoming(entry, record.cursor, now if after is None else after)
    slots = [to_datetime(slot) for _, slot in zip(range(1 if entry.one_off else count), upcoming, strict=False)]
    return to_datetime(record.sent) if record.sent else None, slots


def _upcoming(entry: Entry, cursor: int, after: int) -> Iterator[int]:
    timetable = entry.timetable
    # It can only be asked about the present.
    if isinstance(timetable, UserWritten):
        return
    last = max(after, entry.not_before - 1)
    if isinstance(timetable, Interval) and (grid := max(cursor, entry.not_before)):
        last -= (last - grid) % timetable.period
    elif isinstance(timetable, RelativeInterval) and 0 < cursor < last:
        last = [cursor, *timetable.due(cursor, last)[0]][-1]
    end = entry.not_after or after + LONGEST
    while (slot := timetable.next_after(last)) is not None and slot < end:
        yield (last := slot)
