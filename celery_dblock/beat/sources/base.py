"""What each source of entries must provide."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from celery import Celery, beat

from celery_dblock.beat.entries import Entry, entry_of
from celery_dblock.beat.ledger import Claim
from celery_dblock.stores.connect import store_for
from celery_dblock.telemetry import logs

ReportProblem = Callable[[str, str], object]
"""Takes an entry's name, and a sentence that says what is wrong with it."""


def log_problem(name: str, problem: str) -> None:
    logs.log_trouble(f"entry {name}", logging.ERROR, "entry_invalid", problem, entry=name)


class Source(ABC):
    """An entry that is not valid is reported and left out, so that it never stops the others."""

    kind: ClassVar[str]

    def __init__(self, app: Celery, report_problem: ReportProblem, entry_class: type[Any]) -> None:
        self.app, self.entry_class = app, entry_class
        self._report_problem = report_problem

    @abstractmethod
    def has(self, name: str) -> bool:
        """Return whether the name is taken, if only by an entry that is disabled or not valid."""

    @abstractmethod
    def get(self, name: str) -> Entry | None: ...

    @abstractmethod
    def each(self, prefix: str = "") -> Iterator[Entry]: ...

    def on_claimed(self, entry: Entry, claim: Claim) -> None:  # noqa: B027
        """Hear that this replica is about to publish a slot."""

    def on_ended(self, entry: Entry, last: int | None, is_paused: bool) -> None:  # noqa: B027
        """Hear that an entry will have no more slots. For a one-off that was sent, `last` is its slot."""

    def report(self, name: str, error: Exception) -> None:
        self._report_problem(name, f"Entry {name} is not scheduled: {error}")


class LoadedSource(Source):
    """A source whose entries a beat keeps in memory."""

    is_always_asked = False
    """The scheduler has an ``is_due`` of its own, which decides for every entry."""

    @abstractmethod
    def changed_entries(self) -> list[Entry] | None:
        """Return all entries, or None if none has changed. An unchanged entry must be the same object as before."""

    def _configured(self, name: str) -> dict[str, Any]:
        """Return the fields that ``beat_schedule`` has for an entry, if it has that entry."""
        return dict(self.app.conf.beat_schedule.get(name) or {})

    def _entry(self, message: beat.ScheduleEntry, last_run_at: object) -> Entry | None:
        try:
            catchup = store_for(self.app).settings.catchup
            return entry_of(self.app, message, catchup, last_run_at, self.is_always_asked)
        except Exception as error:
            self.report(str(message.name), error)
            return None
