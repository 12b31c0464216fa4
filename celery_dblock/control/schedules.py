"""Adds, changes and steers an app's schedule entries while its beats are running."""

import builtins
import itertools
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, tzinfo
from typing import Any

from celery import Celery
from celery.result import AsyncResult

from celery_dblock.beat import forecast, manual, paused_entries
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.slots import MOST_SLOTS, UserWritten
from celery_dblock.beat.sources.base import log_problem
from celery_dblock.beat.stored import definitions
from celery_dblock.control.entries import Entries, EntryStatus, unknown
from celery_dblock.errors import ConfigurationError, DblockError
from celery_dblock.history.recorder import note_action
from celery_dblock.settings import checked
from celery_dblock.stores.connect import store_for
from celery_dblock.util.times import parse_time
from celery_dblock.util.units import brief, to_datetime

_PLACES = {"config": "beat_schedule", "django": "django-celery-beat or beat_schedule"}


class Schedules:
    """An app's entries: those that you save in its store, and those of ``beat_schedule`` or django-celery-beat.

    Every beat follows a change within two seconds. This imports no tasks, so an entry that a module adds is only seen
    once that module is imported.

    Args:
        app: The app whose store and entries to use.

    Example::

        Schedules(app).save("report-42", "tasks.report", "0 9 * * mon-fri", timezone="Europe/Paris", args=[42])
    """

    def __init__(self, app: Celery) -> None:
        self._app = app

    def save(
        self,
        name: str,
        task: Any,
        schedule: object,
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Mapping[str, Any] | None = None,
        timezone: str | tzinfo | None = None,
    ) -> None:
        """Create or replace a stored entry. Saving the same again changes nothing, and no save ends a pause.

        Args:
            name: At most 200 bytes of text, which no entry of another source has.
            task: A task, or its name.
            schedule: A duration, five-field cron text, a ``crontab``, a ``solar``, or a time for one run. That is an
                aware datetime or ISO 8601 text, and the entry is removed afterwards.
            args, kwargs: The task's arguments, which must be JSON. The whole entry may have 64 KiB.
            options: Those of ``apply_async``, such as ``queue``, and ``dblock_catchup``.
            timezone: The zone of cron text, and of a time that names none. The default is the app's, as it is now.

        Example::

            Schedules(app).save("digest-7", "tasks.digest", "@daily", kwargs={"user": 7}, options={"queue": "mail"})
        """
        name, entries = checked(f"The name {brief(name)}", name, definitions.parse_name), Entries(self._app)
        definition = definitions.define(self._app, name, task, schedule, args, kwargs, options, timezone)
        if entries.own.has(name):
            place = _PLACES[entries.own.kind]
            raise ConfigurationError(f"Entry {name} is not saved: {place} has that name, so choose another")
        if entries.stored.catalog.save(name, definition):
            note_action(entries.store, "saved", entry=name)

    def get(self, name: str) -> EntryStatus | None:
        """Return an entry of any source, or None if there is none.

        Args:
            name: The entry's name.

        Example::

            if entry := Schedules(app).get("report-42"):
                print("the next report is at", entry.next)
        """
        entries = Entries(self._app)
        return entries.outlook(*found).status if (found := entries.find(_text(name))) else None

    def list(self, prefix: str = "") -> Iterator[EntryStatus]:
        """Yield the entries of every source, reading a page at a time. One that is not valid is logged and left out.

        Args:
            prefix: Yield only those whose names start with this.

        Example::

            paused = [entry.name for entry in Schedules(app).list("report-") if entry.paused]
        """
        self._app.finalize()
        entries = Entries(self._app, log_problem)
        return (outlook.status for outlook in entries.outlooks(entries.each(_text(prefix)), None, 1))

    def delete(self, name: str) -> bool:
        """Remove a stored entry with its pause, and return whether there was one. Calls that were sent still run.

        Args:
            name: The entry's name.

        Example::

            Schedules(app).delete("report-42")
        """
        entries = Entries(self._app)
        is_taken = entries.own.has(_text(name))
        if is_taken and not entries.stored.has(name):
            raise ConfigurationError(f"Entry {name} is from {_PLACES[entries.own.kind]}: remove it there, or pause it")
        if was_there := entries.stored.catalog.delete(name, keeps_ledger=is_taken):
            note_action(entries.store, "removed", entry=name)
        return was_there

    def pause(self, name: str) -> None:
        """Skip the slots of an entry of any source, until `resume`.

        Args:
            name: The entry's name.

        Example::

            Schedules(app).pause("nightly")
        """
        entries = _entries_with(self._app, name)
        if entries.source_of(_text(name)):
            paused_entries.pause(entries.store, name)
            if entries.source_of(name):
                note_action(entries.store, "paused", entry=name)
                return
            # It has been deleted meanwhile, and its pause would stay for ever.
            entries.stored.catalog.retire(name, entries.ledger_of(name)[1])
        raise unknown(name)

    def resume(self, name: str) -> bool:
        """End an entry's pause, and return whether it had one. This also works for an entry that is gone.

        Args:
            name: The entry's name.

        Example::

            Schedules(app).resume("nightly")
        """
        entries = _entries_with(self._app, name)
        source, was_paused = entries.source_of(_text(name)), entries.ledger_of(name)[0].is_paused
        if not (source or was_paused):
            raise unknown(name)
        paused_entries.resume(entries.store, name)
        if was_paused:
            note_action(entries.store, "resumed", entry=name)
        if source is entries.stored:
            entries.stored.catalog.remind(name)
        return was_paused

    def run_now(self, name: str) -> "AsyncResult[Any]":
        """Send an entry's call, even if it is paused. Its ``dblock_slot`` is the present time.

        The call waits for a busy lock, and neither obeys nor uses up ``lock_interval``.

        Args:
            name: The entry's name.

        Example::

            print("sent as", Schedules(app).run_now("nightly").id)
        """
        entries = _entries_with(self._app, name)
        result = manual.send(_existing(entries, name), entries.ledger_of(name)[1])
        note_action(entries.store, "run", entry=name, task_id=result.id)
        return result

    def backfill(self, name: str, start: date | str, end: date | str) -> "builtins.list[AsyncResult[Any]]":
        """Send a call for each slot in a range, whether or not it has run before, on the terms of `run_now`.

        The results are in the order of the slots. A range with more than 1,000 is an error, and sends nothing.

        Args:
            name: The entry's name.
            start, end: Each is a datetime, a date or ISO 8601 text, and is in the entry's zone unless it has its own.
                A slot at `start` is sent, and one at `end` is not.

        Example::

            print(len(Schedules(app).backfill("nightly", "2026-03-01", "2026-03-04")), "calls are sent")
        """
        return send_slots(*slots_to_backfill(self._app, name, start, end))


def send_slots(entry: Entry, slots: list[int]) -> "list[AsyncResult[Any]]":
    results: list[AsyncResult[Any]] = []
    try:
        for slot in slots:
            results.append(manual.send(entry, slot))
    except Exception as error:
        if not results:
            raise
        done = f"Only {len(results)} of the {len(slots)} slots of {entry.name} are sent"
        raise DblockError(
            f"{done}: go on from {to_datetime(slot).isoformat()}. The cause is {type(error).__name__}"
        ) from error
    finally:
        if results:
            note_action(store_for(entry.message.app), "backfilled", entry=entry.name, count=len(results))
    return results


def slots_to_backfill(app: Celery, name: str, start: object, end: object) -> tuple[Entry, list[int]]:
    entries = _entries_with(app, name)
    entry = _existing(entries, name)
    if isinstance(entry.timetable, UserWritten):
        raise ConfigurationError(f"Entry {name} has no known slots, since your own code says when it is due: run it")
    first, stop = (
        checked(f"The {label} {brief(value)}", value, lambda each: parse_time(each, entry.zone))
        for label, value in (("start", start), ("end", end))
    )
    if stop <= first:
        raise ConfigurationError("The range is empty: give an end that is after the start. The end is not included")
    in_range = itertools.takewhile(stop.__gt__, forecast.slots_after(entry, *entries.ledger_of(name), first - 1))
    if len(slots := list(itertools.islice(in_range, MOST_SLOTS + 1))) > MOST_SLOTS:
        latest = to_datetime(slots[-1]).isoformat()
        raise ConfigurationError(
            f"The range has more than {MOST_SLOTS:,} slots of {name}: end it at {latest} or before"
        )
    return entry, slots


def _entries_with(app: Celery, name: str) -> Entries:
    """Finalizing an app may add entries. Do it only if need be, since receivers that connect later would miss it."""
    if not (app.finalized or Entries(app).source_of(_text(name))):  # type: ignore[attr-defined]
        app.finalize()
    return Entries(app)


def _existing(entries: Entries, name: str) -> Entry:
    if (found := entries.find(_text(name))) is None:
        raise (
            ConfigurationError(f"Entry {name} is disabled: enable its row") if entries.own.has(name) else unknown(name)
        )
    return found[1]


def _text(name: object) -> str:
    if not isinstance(name, str):
        raise ConfigurationError(f"The name {brief(name)} is not valid: give it as text")
    return name
