"""A stored entry as it is typed into a form: all text, and not saved yet."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery import Celery

from celery_dblock.beat import forecast
from celery_dblock.beat.sources.store import StoredEntry
from celery_dblock.beat.stored import definitions
from celery_dblock.control.entries import Entries, unknown
from celery_dblock.control.schedules import Schedules
from celery_dblock.errors import ConfigurationError
from celery_dblock.util.times import zone_named
from celery_dblock.util.units import to_datetime


@dataclass(frozen=True)
class Draft:
    name: str = ""
    task: str = ""
    schedule: str = ""
    timezone: str = ""
    args: str = ""
    kwargs: str = ""
    queue: str = ""
    is_new: bool = True
    """If not, it replaces the entry of its name, whose other options are kept."""


def parse_json(label: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ConfigurationError(f"{label} is not JSON, in which text has double quotes: {error}") from None


def of_entry(app: Celery, name: str) -> Draft:
    entry = _stored(app, name)
    task, _, zone, args, kwargs, options = entry.saved.definition
    args_text, kwargs_text = (json.dumps(each) if each else "" for each in (args, kwargs))
    return Draft(name, task, forecast.describe(entry), zone, args_text, kwargs_text, options.get("queue") or "", False)


def save(app: Celery, draft: Draft) -> None:
    if draft.is_new and Entries(app).stored.has(draft.name):
        raise ConfigurationError(f"There is already an entry {draft.name}: edit that one, or choose another name")
    old = None if draft.is_new else _stored(app, draft.name)
    args, kwargs = parse_json("args", draft.args.strip() or "[]"), parse_json("kwargs", draft.kwargs.strip() or "{}")
    options = {name: value for name, value in old.saved.definition.options.items() if name != "queue"} if old else {}
    options |= {"queue": draft.queue.strip()} if draft.queue.strip() else {}
    schedule, zone = _schedule(draft, old), draft.timezone.strip() or None
    Schedules(app).save(draft.name, draft.task, schedule, args=args, kwargs=kwargs, options=options, timezone=zone)


def preview(app: Celery, draft: Draft, count: int) -> list[datetime]:
    """Return the next slots that a draft would have, in its zone. Only its schedule and its zone are checked."""
    old = None if draft.is_new else _stored(app, draft.name)
    try:
        when, zone = definitions.parse_when(app, _schedule(draft, old), draft.timezone.strip() or None, {})
    except ValueError as error:
        raise ConfigurationError(str(error)) from None
    definition = definitions.Definition("", when, zone, [], {}, {})
    timetable, now = Entries(app).stored.catalog.preview(draft.name if old else "", definition)
    # A time for one run is due however late it is.
    last = 0 if when[0] == "at" else now
    slots: list[datetime] = []
    while len(slots) < count and (last := timetable.next_after(last) or 0):
        slots.append(to_datetime(last).astimezone(zone_named(zone)))
    return slots


def _schedule(draft: Draft, old: StoredEntry | None) -> object:
    """A solar schedule cannot be typed, so it is kept for as long as its description is."""
    is_kept = old and old.saved.definition.schedule[0] == "solar" and draft.schedule.strip() == forecast.describe(old)
    return old.message.schedule if old and is_kept else draft.schedule


def _stored(app: Celery, name: str) -> StoredEntry:
    if (found := Entries(app).find(name)) is None:
        raise unknown(name)
    if not isinstance(entry := found[1], StoredEntry):
        raise ConfigurationError(f"Entry {name} is not in the store, so it can only be changed where it is defined")
    return entry
