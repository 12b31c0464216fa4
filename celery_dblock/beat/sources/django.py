"""Entries from django-celery-beat's tables. The rows are definitions only: the store decides what is due."""

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from celery import Celery
from celery.beat import ScheduleEntry
from celery.schedules import crontab
from django.conf import settings
from django.db import Error, InterfaceError, OperationalError, ProgrammingError, connections
from django.db.models import F, Q
from django.utils import timezone
from django_celery_beat.models import ClockedSchedule, PeriodicTask, PeriodicTasks
from django_celery_beat.schedulers import ModelEntry
from kombu import Exchange, Queue
from kombu.utils.json import loads

from celery_dblock.beat import entries, ledger
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.sources.base import LoadedSource, ReportProblem
from celery_dblock.errors import ConfigurationError
from celery_dblock.telemetry import logs
from celery_dblock.util import jitter
from celery_dblock.util.units import to_datetime, to_moment

# A full reload catches edits that bypass the models' save(), and so leave no trace in PeriodicTasks.
_FULL_RELOAD_EVERY = 60.0
# ProgrammingError is what tables that have not been migrated yet raise.
_OUTAGES = (InterfaceError, OperationalError, ProgrammingError)
_MOST_WRITES = 10_000
"""While this many writes are waiting for the database, further slots are not counted in their rows."""
_IGNORED_FIELDS = ("last_run_at", "total_run_count", "date_changed", "description")
_STORED_OPTIONS = ("queue", "exchange", "routing_key", "priority", "headers", "expire_seconds", *entries.OPTIONS)


class RowEntry(ScheduleEntry):
    """Celery's entry with its row as ``model``. Unlike django-celery-beat's ``ModelEntry``, it never saves the row."""

    def __init__(self, *args: Any, model: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model = model


class DjangoSource(LoadedSource):
    kind = "django"

    def __init__(self, app: Celery, report_problem: ReportProblem, entry_class: type[Any] = RowEntry) -> None:
        if issubclass(entry_class, ModelEntry):
            remedy = "derive it from celery_dblock.beat.django.DatabaseScheduler.Entry, and not from ModelEntry"
            report_problem(entry_class.__name__, f"The scheduler's Entry class is not used: {remedy}")
            entry_class = RowEntry
        super().__init__(app, report_problem, entry_class)
        self._rows: dict[str, tuple[object, Entry | None]] = {}
        self._loaded_rows: WeakKeyDictionary[Entry, Any] = WeakKeyDictionary()
        self._last_change: object = None
        self._full_reload_at = 0.0
        self._writes: deque[Callable[[], object]] = deque()

    def has(self, name: str) -> bool:
        return name in self.app.conf.beat_schedule or bool(_named(name, PeriodicTask.objects))

    def get(self, name: str) -> Entry | None:
        for row in _named(name, _enabled_rows()):
            return self._load(row)[1]
        return next(self._without_rows([name]), None)

    def each(self, prefix: str = "") -> Iterator[Entry]:
        yield from filter(None, (self._load(row)[1] for row in _read(_enabled_rows()) if row.name.startswith(prefix)))
        yield from self._without_rows(name for name in self.app.conf.beat_schedule if str(name).startswith(prefix))

    def _without_rows(self, names: Iterable[str]) -> Iterator[Entry]:
        """Yield those entries of ``beat_schedule`` that no beat has copied into the tables yet."""
        for name in names:
            if (fields := self._configured(name)) and not _named(name, PeriodicTask.objects):
                options = {**(fields.get("options") or {})}
                options.pop("expire_seconds", None)
                given = {field: fields[field] for field in ("task", "schedule", "args", "kwargs") if field in fields}
                message = ScheduleEntry(name=name, options=options, app=self.app, **given)
                yield from filter(None, [self._entry(message, fields.get("last_run_at"))])

    def copy_beat_schedule(self) -> None:
        """Copy ``beat_schedule`` into the tables, as the stock scheduler does, before they are first read."""
        defined = dict(self.app.conf.beat_schedule)
        if self.app.conf.result_expires:
            cleanup = {"task": "celery.backend_cleanup", "schedule": crontab("0", "4", "*")}
            defined.setdefault("celery.backend_cleanup", {**cleanup, "options": {"expire_seconds": 12 * 3600}})
        self._writes += [partial(self._save, name, fields) for name, fields in defined.items()]

    def _save(self, name: str, fields: dict[str, Any]) -> None:
        # A row has no options of its own, so ours go in its headers.
        given = fields.get("options") or {}
        options = {option: value for option, value in given.items() if option not in _beyond_columns(given)}
        ours = {option: options.pop(option) for option in entries.OPTIONS if option in options}
        options["headers"] = {**(options.get("headers") or {}), **ours}
        for tries_left in (2, 1, 0):
            try:
                ModelEntry.from_entry(name, app=self.app, **{**fields, "options": options})
                return
            except _OUTAGES:
                raise
            except Exception as error:
                # Replicas that start together race to create the row, and the losers fail its validation.
                if not tries_left:
                    self.report(name, error)
                time.sleep(jitter.around(0.05))

    def changed_entries(self) -> list[Entry] | None:
        self._flush()
        with self._database("read"):
            # Compare only for equality, because this time comes from the clock of whichever host wrote last.
            last_change = PeriodicTasks.last_change()
            if last_change == self._last_change and time.monotonic() < self._full_reload_at:
                return None
            self._rows = {row.name: self._load(row) for row in _enabled_rows()}
            self._last_change, self._full_reload_at = last_change, time.monotonic() + _FULL_RELOAD_EVERY
            return [entry for _, entry in self._rows.values() if entry]
        return None

    def _load(self, row: Any) -> tuple[object, Entry | None]:
        """Return what defines a row, and its entry. A row whose definition is unchanged keeps the entry that it had."""
        parts = filter(None, (row, row.interval, row.crontab, row.solar, row.clocked))
        definition = [
            getattr(part, field.attname)
            for part in parts
            for field in part._meta.concrete_fields
            if field.name not in _IGNORED_FIELDS
        ] + [row.one_off and row.total_run_count]
        if (known := self._rows.get(row.name)) and known[0] == definition:
            return known
        try:
            entry = self._entry(self._message(row), self._configured(row.name).get("last_run_at"))
        except Exception as error:
            self.report(row.name, error)
            return definition, None
        if entry:
            entry.not_before = _moment(row.start_time) if row.start_time else 0
            entry.not_after = _moment(row.expires) if row.expires else None
            entry.has_never_run = row.last_run_at is None
            entry.one_off = f"{row.pk} {row.total_run_count} {entry.fingerprint}" if row.one_off else None
            self._loaded_rows[entry] = row
        return definition, entry

    def _message(self, row: Any) -> ScheduleEntry:
        headers = {**loads(row.headers or "{}"), "periodic_task_name": row.name}
        options = {name: getattr(row, name) for name in ("queue", "exchange", "routing_key", "priority")}
        options["expires"] = to_datetime(_moment(row.expires)) if row.expires else row.expire_seconds or None
        options |= {name: headers.pop(name) for name in entries.OPTIONS if name in headers}
        options = {name: value for name, value in options.items() if value is not None and value != ""}
        options = _beyond_columns(self._configured(row.name).get("options") or {}) | options
        schedule = row.schedule
        if row.clocked:
            not_before = filter(None, (row.clocked.clocked_time, row.start_time))
            schedule.clocked_time = to_datetime(max(map(_moment, not_before)))
        args, kwargs, options["headers"] = loads(row.args or "[]"), loads(row.kwargs or "{}"), headers
        fields = {"name": row.name, "task": row.task, "schedule": schedule, "total_run_count": row.total_run_count}
        fields["last_run_at"] = row.last_run_at and to_datetime(_moment(row.last_run_at))
        if issubclass(self.entry_class, RowEntry):
            fields["model"] = row
        message: ScheduleEntry = self.entry_class(**fields, args=args, kwargs=kwargs, options=options, app=self.app)
        return message

    def on_claimed(self, entry: Entry, claim: ledger.Claim) -> None:
        if entry.one_off or len(self._writes) >= _MOST_WRITES:
            return
        # After a takeover, the first replica may already have counted this slot, so count it only if nobody has.
        at = _stored(claim.slot)
        uncounted = ~Q(last_run_at=at) if claim.attempt == 1 else Q(last_run_at__lt=at) | Q(last_run_at=None)
        row = self._row(entry) if entry.every_replica else self._row(entry).filter(uncounted)
        self._write(lambda: row.update(last_run_at=at, total_run_count=F("total_run_count") + 1))

    def on_ended(self, entry: Entry, last: int | None, is_paused: bool) -> None:
        """Disable the row. A one-off stays enabled until now, so that a new replica could still load and send it."""
        row = self._row(entry).filter(enabled=True)
        changes: dict[str, object] = {"enabled": False}
        if entry.one_off and last:
            # Leave the row alone if the user has set it up to fire again in the meantime.
            loaded = self._loaded_rows[entry]
            row = row.filter(total_run_count=loaded.total_run_count)
            if loaded.clocked:
                # A join would make Django move every condition into a subquery, which all racing replicas would pass.
                row = row.filter(clocked__in=ClockedSchedule.objects.filter(clocked_time=loaded.clocked.clocked_time))
            changes |= {"last_run_at": _stored(last), "total_run_count": F("total_run_count") + 1}
        elif entry.not_after:
            row = row.filter(expires=_stored(entry.not_after))
        self._write(lambda: row.update(**changes) and PeriodicTasks.update_changed())

    def _row(self, entry: Entry) -> Any:
        return PeriodicTask.objects.filter(pk=self._loaded_rows[entry].pk)

    def _write(self, write: Callable[[], object]) -> None:
        """Write now, or once the database is back."""
        self._writes.append(write)
        if len(self._writes) == 1:
            self._flush()

    def _flush(self) -> None:
        if self._writes:
            with self._database("write"):
                while self._writes:
                    write = self._writes.popleft()
                    try:
                        write()
                    except _OUTAGES:
                        # Any other error would only come again, and hold up the writes behind it.
                        self._writes.appendleft(write)
                        raise

    @contextlib.contextmanager
    def _database(self, use: str) -> Iterator[None]:
        try:
            yield
        except Error as error:
            message = f"Beat cannot {use} its tables, and goes on with the entries that it has: {error!r}"
            logs.log_trouble(f"{use} tables", logging.WARNING, "tables_failed", message)
            connections.close_all()
        else:
            logs.log_recovery(f"{use} tables", "tables_recovered", f"Beat can {use} its tables again")


def _enabled_rows() -> Any:
    return PeriodicTask.objects.filter(enabled=True).select_related("interval", "crontab", "solar", "clocked")


def _named(name: str, rows: Any) -> list[Any]:
    """MySQL would also find a name in another letter case."""
    return [row for row in _read(rows.filter(name=name)) if row.name == name]


def _read(rows: Any) -> list[Any]:
    try:
        return list(rows)
    except Error:
        problem = "django-celery-beat's tables cannot be read: check DATABASES, and run migrate"
        raise ConfigurationError(problem) from None


def _beyond_columns(options: dict[str, Any]) -> dict[str, Any]:
    """Return those options of a ``beat_schedule`` entry that its row cannot hold, and that are added as it is read."""
    return {
        name: value
        for name, value in options.items()
        if name not in _STORED_OPTIONS or isinstance(value, Exchange | Queue)
    }


def _moment(stored: datetime) -> int:
    return to_moment(stored if timezone.is_aware(stored) else timezone.make_aware(stored))


def _stored(moment: int) -> datetime:
    """Convert a time to the form in which Django stores it."""
    stored: datetime = to_datetime(moment) if settings.USE_TZ else timezone.make_naive(to_datetime(moment))
    return stored
