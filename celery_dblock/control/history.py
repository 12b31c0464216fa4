"""Searches history, and puts what it finds into words."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone

from celery import Celery

from celery_dblock.control.steering import pattern_of
from celery_dblock.errors import ConfigurationError
from celery_dblock.history import recorder, search
from celery_dblock.history.layout import rank_of, rank_of_time
from celery_dblock.history.model import Event
from celery_dblock.history.search import Query
from celery_dblock.settings import checked
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.items import CollectionsDenied
from celery_dblock.telemetry import logs
from celery_dblock.util.text import shorten
from celery_dblock.util.times import DATE_OR_TIMESTAMP, is_like_a_date, parse_time
from celery_dblock.util.units import brief, measure, parse_duration, to_datetime

acting = recorder.acting

_WORDS = {
    ("backed_off", "paused"): "it has paused the key, and waits",
    ("ignored", None): "its task raised Ignore, and has no result",
    ("ignored", "replaced"): "its task handed over to another, which history does not follow",
    ("killed", "died"): "its process died",
    ("killed", "time_limit"): "it passed its time limit",
    ("killed", "terminated"): "it was terminated",
    ("killed", "lapsed"): "it stopped renewing its lease, and another run took over",
    ("lost", None): "its lease was taken away, so another run may have overlapped it",
    ("missed", "catchup"): "no beat sent it before a later slot was due",
    ("missed", "late"): "no beat sent it in time",
    ("missed", "paused"): "the entry was paused",
    ("revoked", "expired"): "it expired",
    ("revoked", "purged"): "an operator purged it",
    ("revoked", "revoked"): "Celery was told to revoke it",
    ("revoked", "terminated"): "Celery was told to terminate it",
    ("sent", "manual"): "at an operator's request",
    ("sent", "takeover"): "by a beat that took over from another",
}


@dataclass(frozen=True)
class HistoryLine:
    """Something that has happened, as `Locks.history` returns it. It never has a call's arguments. Times are in UTC.

    Attributes:
        time: When it happened, or when a storm began.
        action: What happened, such as "dropped", "lost", "missed" or "paused". docs/history.md lists them.
        key: The lock's key, or None.
        task_id: The call, or None.
        reason: Why, such as "held" or "interval". For an operator's action, its details and who it was.
        holder: The id of the task that was in the way, or None.
        count: How many calls or slots the line stands for.
        entry: The name of the schedule entry, or None.
        slot: The scheduled time, or the latest of those that the line stands for, or None.
        until: For a storm, the time of its last call. Otherwise it is None.

    Example::

        for line in Locks(app).history(entry="nightly"):
            print(line.slot, line.action)
    """

    time: datetime
    action: str
    key: str | None
    task_id: str | None
    reason: str | None
    holder: str | None
    count: int
    entry: str | None = None
    slot: datetime | None = None
    until: datetime | None = None


def query_of(
    app: Celery, key: object, task_id: object, entry: object, since: object, until: object = None, after: str = ""
) -> Query:
    """Check a search as it was typed. `after` is from `page`."""
    start, end = (
        0 if value is None else checked(f"{name}={brief(value)}", value, lambda each: _parse_moment(app, each))
        for name, value in (("since", since), ("until", until))
    )
    if not re.fullmatch("[0-9a-f]{0,40}", after):
        raise ConfigurationError("That page of history does not exist: start again from the first")
    key, before = None if key is None else pattern_of(key), max(after, rank_of_time(end) if end else "")
    return Query(key, _text("task_id", task_id), _text("entry", entry), start, before)


def page(app: Celery, query: Query, limit: int) -> tuple[list[HistoryLine], str | None]:
    """Return the newest lines, and where the next page starts if there is one."""
    events = list(itertools.islice(search.find(store_for(app), query, limit + 1), limit + 1))
    if not events and query.task_id and (as_celery_spells := query.task_id.strip().lower()) != query.task_id:
        return page(app, replace(query, task_id=as_celery_spells), limit)
    return list(map(line_of, events[:limit])), rank_of(events[limit - 1]) if events[limit:] else None


def latest(app: Celery, expected: int, *, key: str | None = None, entry: str | None = None) -> Iterator[HistoryLine]:
    """Yield lines to show beside other things, the newest first. There are none if the store's rights allow none."""
    with contextlib.suppress(CollectionsDenied):
        yield from map(line_of, search.find(store_for(app), query_of(app, key, None, entry, None), expected))


def kept_for(app: Celery) -> int:
    """Return for how many microseconds history is kept, which is zero if it is off."""
    return store_for(app).settings.history


def why(line: HistoryLine) -> str:
    """Put a line's reason into words. It may be from a later release, whose words are not known here."""
    if line.action in ("dropped", "missed") and (line.action, line.reason) not in _WORDS:
        return logs.REASONS.get(str(line.reason), line.reason or "")
    return _WORDS.get((line.action, line.reason), line.reason or "")


def line_of(event: Event) -> HistoryLine:
    about = (event.action, event.key, event.task_id, event.reason, event.holder, event.count, event.entry)
    slot, until = (to_datetime(moment) if moment else None for moment in (event.slot, event.until))
    return HistoryLine(to_datetime(event.at), *about, slot, until)


def _text(name: str, value: object) -> str | None:
    if not (value is None or isinstance(value, str)):
        raise ConfigurationError(f"{name}={brief(value)} is not valid: give it as text")
    return None if value is None else shorten(value)


def _parse_moment(app: Celery, value: object) -> int:
    if math.isnan(measure(value)):
        if isinstance(value, str) and not is_like_a_date(value):
            raise ValueError('give how long ago, such as "1d" or "90m", or a time such as 2030-01-31T09:00Z')
        return parse_time(value, timezone.utc)
    if re.fullmatch(DATE_OR_TIMESTAMP, str(value).strip()):
        raise ValueError("it could be seconds or a time: add a unit, or give a time such as 2030-01-31")
    length = parse_duration(value)
    return max(store_for(app).read("")[1] - length, 1)
