"""A stored entry as it is typed into a form: all text, and not saved yet."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from celery import Celery
from celery.schedules import solar

from celery_dblock.beat import cron_text, forecast
from celery_dblock.beat.sources.store import StoredEntry
from celery_dblock.beat.stored import definitions
from celery_dblock.control.entries import Entries, unknown
from celery_dblock.control.schedules import Schedules
from celery_dblock.errors import ConfigurationError
from celery_dblock.util.text import digest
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
    version: str = ""
    """A digest of the entry as it was when the form was filled in from it."""


class Outdated(ConfigurationError):
    """Somebody else has changed the entry. A draft that has this `version` replaces their change."""

    def __init__(self, version: str) -> None:
        super().__init__("This entry has been changed since you opened this form. Save again to replace that change")
        self.version = version


def parse_json(label: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise ConfigurationError(f"{label} is not JSON, in which text has double quotes: {error}") from None


def of_entry(app: Celery, name: str) -> Draft:
    entry = _stored(app, name)
    task, _, zone, args, kwargs, options = entry.saved.definition
    args_text, kwargs_text = (_as_json(each) if each else "" for each in (args, kwargs))
    queue = options.get("queue") or ""
    return Draft(name, task, _schedule_text(entry), zone, args_text, kwargs_text, queue, False, _version_of(entry))


def save(app: Celery, draft: Draft) -> None:
    if draft.is_new and Entries(app).stored.has(draft.name):
        raise ConfigurationError(f"There is already an entry {draft.name}: edit that one, or choose another name")
    old = None if draft.is_new else _stored(app, draft.name)
    if old and draft.version not in ("", _version_of(old)):
        raise Outdated(_version_of(old))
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
    """A solar schedule cannot be typed, and nor can a crontab that restricts both day fields. So they are kept."""
    if old is None or draft.schedule.strip() != (text := _schedule_text(old)):
        return draft.schedule
    kind, *values = old.saved.definition.schedule
    if kind == "cron" and "*" not in text.split()[2::2]:
        return cron_text.to_crontab(text)
    return solar(*values) if kind == "solar" else text


def _schedule_text(entry: StoredEntry) -> str:
    """A time for one run has no offset, so that it follows the form's zone, unless the clocks repeat that time."""
    kind, *values = entry.saved.definition.schedule
    if kind == "at":
        local = to_datetime(values[0]).astimezone(entry.zone)
        if local.replace(fold=0).utcoffset() == local.replace(fold=1).utcoffset():
            return local.replace(tzinfo=None).isoformat(" ")
    return forecast.describe(entry)


def _as_json(value: object) -> str:
    readable = json.dumps(value, ensure_ascii=False)
    return readable if readable.isprintable() else json.dumps(value)


def _version_of(entry: StoredEntry) -> str:
    return digest(json.dumps(entry.saved.definition, sort_keys=True))


def _stored(app: Celery, name: str) -> StoredEntry:
    if (found := Entries(app).find(name)) is None:
        raise unknown(name)
    if not isinstance(entry := found[1], StoredEntry):
        raise ConfigurationError(f"Entry {name} is not in the store, so it can only be changed where it is defined")
    return entry
