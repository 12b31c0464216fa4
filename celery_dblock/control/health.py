"""Finds out whether slots are being sent and parked calls are being served, and if not, says why."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime

from celery import Celery

from celery_dblock.beat import forecast
from celery_dblock.beat.stored import reminders
from celery_dblock.beat.stored.agenda import NAME_IS_TAKEN
from celery_dblock.beat.stored.reminders import Reminder
from celery_dblock.control.entries import CELERYS_OWN_ENTRY, Entries
from celery_dblock.stores import presence
from celery_dblock.stores.items import STORE_ERRORS
from celery_dblock.util.units import MINUTE, SECOND, spell_duration, to_datetime
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.census import Backlog
from celery_dblock.waiting.choice import broker_name
from celery_dblock.waiting.model import route_of, whole_broker

_OVERDUE = MINUTE
_MOST = 5000
"""Only the earliest reminders are read. If more are due, beats are behind, and these are the first to be late."""
_EXAMPLES = 3


@dataclass(frozen=True)
class LiveBeat:
    host: str
    pid: int
    seen: datetime


@dataclass
class Health:
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What an operator should know, although nothing is wrong."""
    beats: list[LiveBeat] = field(default_factory=list)


def examine(app: Celery, backlogs: Iterable[Backlog] | None = None) -> Health:
    """`backlogs` are all that there are, if the caller has read them."""
    health, entries = Health(), Entries(app)
    try:
        _examine_beats(entries, health)
        health.problems += _overdue_slots(entries)
        calls = Calls(entries.store)
        _examine_lanes(app, calls, census.of_prefix(calls, "") if backlogs is None else backlogs, health)
    except STORE_ERRORS as error:
        health.problems.append(str(error))
    health.problems += entries.problems.values()
    return health


def _examine_beats(entries: Entries, health: Health) -> None:
    seen, now = presence.sightings(entries.store, "beats")
    live = [each for each in seen if presence.is_recent(each, now)]
    health.beats = [LiveBeat(each.host, each.pid, to_datetime(each.at)) for each in live]
    if live or all(entry.name == CELERYS_OWN_ENTRY for _, entry in entries.each()):
        return
    if seen:
        since = f"for {_age(seen[0].at, now)}, although there are entries. The last was on {seen[0].host}"
    else:
        since = "lately, although there are entries. Start one with celery-dblock's scheduler, and the same store"
    health.problems.append(f"No beat has been seen {since}")


def _overdue_slots(entries: Entries) -> Iterator[str]:
    now = Calls(entries.store).now()
    # A reminder whose slot cannot be sent is put off again and again, so it is never far ahead.
    [items], _ = entries.store.collections.read(reminders.earliest(entries.store, _MOST, now + MINUTE))
    due = {each.name: each.waits_since for each in map(Reminder.of, items) if each.waits_since < now - _OVERDUE}
    for entry in entries.own.each():
        if entry.name in due and entries.stored.has(entry.name):
            entries.stored.report(entry.name, ValueError(NAME_IS_TAKEN))
        due[entry.name] = forecast.earliest_unsent(entry, *entries.ledger_of(entry.name)) or now
    overdue = {name: at for name, at in due.items() if at < now - _OVERDUE}
    # A paused entry is not late, and a reminder may outlast its entry.
    names = (name for name in sorted(overdue, key=overdue.__getitem__) if entries.source_of(name))
    late = list(itertools.islice((name for name in names if not entries.ledger_of(name)[0].is_paused), _EXAMPLES + 1))
    for name in late[:_EXAMPLES]:
        yield f"A slot of {name} is overdue by {_age(overdue[name], now)}: if a beat is running, its log says why"
    if late[_EXAMPLES:]:
        yield "The slots of further entries are overdue too"


def _examine_lanes(app: Celery, calls: Calls, everywhere: Iterable[Backlog], health: Health) -> None:
    of_route: dict[str, list[Backlog]] = defaultdict(list)
    for backlog in everywhere:
        of_route[backlog.route].append(backlog)
    if not of_route:
        return
    # Read these last, since a worker may have started and parked calls meanwhile.
    workers, now = presence.sightings(calls.store, "workers")
    served = {route for each in workers if presence.is_recent(each, now) for route in each.serves}
    name = broker_name(app)
    for route, backlogs in of_route.items():
        oldest = min(backlogs, key=lambda backlog: backlog.since)
        calls_wait = f"{sum(each.waiting for each in backlogs)} call(s) of the queue {oldest.first.queue} are parked"
        calls_wait += f", the oldest for {_age(oldest.since, now)} on {oldest.first.key}"
        is_ours = whole_broker(route) == whole_broker(route_of(name, ""))
        if not is_ours:
            calls_wait += f". They belong to another broker than {name}"
        if route not in served:
            remedy = "start a worker for that queue" if is_ours else "start its workers, or set dblock_broker_name"
            health.problems.append(f"{calls_wait}, and no worker serves them: {remedy}, or run `dblock requeue`")
        elif not is_ours:
            health.notes.append(f"{calls_wait}, whose workers serve them")


def _age(moment: int, now: int) -> str:
    return spell_duration(max(now - moment, 0) // SECOND * SECOND)
