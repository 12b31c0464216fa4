"""Entries from the app's configuration."""

import contextlib
import operator
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from celery import beat

from celery_dblock.beat.entries import Entry
from celery_dblock.beat.sources.base import LoadedSource, ReportProblem

_NOT_THE_PRESENT = 60.0


class _Loaded(NamedTuple):
    """Celery's entry and its parts as they were when it was loaded. `entry` is None if it is not valid."""

    message: object
    schedule: object
    options: object
    entry: Entry | None


class ConfigSource(LoadedSource):
    """The entries that Celery's scheduler has read from ``beat_schedule``, and any that were added to it since."""

    kind = "config"

    def __init__(self, scheduler: beat.Scheduler, report_problem: ReportProblem) -> None:
        super().__init__(scheduler.app, report_problem, scheduler.Entry)
        self._scheduler = scheduler
        self._known: dict[str, _Loaded] | None = None

    def has(self, name: str) -> bool:
        return name in self._messages()

    def get(self, name: str) -> Entry | None:
        message = self._messages().get(name)
        return None if message is None else self._load(message, None).entry

    def each(self, prefix: str = "") -> Iterator[Entry]:
        messages = (message for name, message in self._messages().items() if name.startswith(prefix))
        return filter(None, (self._load(message, None).entry for message in messages))

    def _messages(self) -> dict[str, beat.ScheduleEntry]:
        """A key of ``beat_schedule`` need not be text."""
        return {str(name): message for name, message in self._scheduler.schedule.items()}

    def changed_entries(self) -> list[Entry] | None:
        before = self._known or {}
        current = {name: self._load(each, before.get(name)) for name, each in self._scheduler.schedule.items()}
        if self._known is not None and _are_same(current.values(), before.values()):
            return None
        self._known = current
        return [each.entry for each in current.values() if each.entry]

    def _load(self, message: beat.ScheduleEntry, known: _Loaded | None) -> _Loaded:
        # Celery's `reserve` replaces an entry after each slot, and its `update` replaces an entry's parts in place.
        is_known = known and (known.entry.message if known.entry else known.message) is message
        if known and is_known and known.schedule is message.schedule and known.options == message.options:
            return known
        return _Loaded(message, message.schedule, message.options, self._entry(message, self._last_run_at(message)))

    def _last_run_at(self, message: Any) -> object:
        """Return the last run that the user gave. Celery fills in the present for an entry that has none."""
        if given := self._configured(message.name).get("last_run_at"):
            return given
        # An entry that code has added to the scheduler shows no other sign of having been given one.
        with contextlib.suppress(Exception):
            if abs(message.default_now().timestamp() - message.last_run_at.timestamp()) > _NOT_THE_PRESENT:
                return message.last_run_at
        return None


def _are_same(these: Collection[object], those: Collection[object]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))
