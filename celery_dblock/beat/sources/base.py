"""Where a beat's entries come from."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from celery import Celery, beat

from celery_dblock.beat.entries import Entry, entry_of
from celery_dblock.beat.ledger import Claim
from celery_dblock.stores.connect import store_for
from celery_dblock.telemetry import logs

Complain = Callable[[str, str], object]
"""Is given an entry's name, and a sentence on what is wrong with it."""


def log_complaint(name: str, problem: str) -> None:
    logs.remind(f"entry {name}", logging.ERROR, "entry_invalid", problem, entry=name)


class Definitions(ABC):
    def __init__(self, app: Celery, complain: Complain) -> None:
        self.app = app
        self._complain = complain

    @abstractmethod
    def changed_entries(self) -> list[Entry] | None:
        """All entries, or None if there is no news. One that is unchanged is the same object as before."""

    def on_claimed(self, entry: Entry, claim: Claim) -> None:  # noqa: B027
        """A slot is about to be published by this replica."""

    def on_over(self, entry: Entry, last: int | None) -> None:  # noqa: B027
        """An entry will have no more slots. `last` is the slot of a one-off that was sent."""

    def report(self, name: str, error: Exception) -> None:
        self._complain(name, f"Entry {name} is not scheduled: {error}")

    def _entry(self, message: Any) -> Entry | None:
        try:
            return entry_of(self.app, message, store_for(self.app).settings.catchup)
        except Exception as error:
            self.report(message.name, error)
            return None


class ConfiguredDefinitions(Definitions):
    """What Celery's scheduler has read from ``beat_schedule``, or was given since."""

    def __init__(self, scheduler: beat.Scheduler, complain: Complain) -> None:
        super().__init__(scheduler.app, complain)
        self._scheduler = scheduler
        self._known: dict[int, tuple[Any, Entry | None]] = {}

    def changed_entries(self) -> list[Entry] | None:
        messages = self._scheduler.schedule.values()
        if list(map(id, messages)) == list(self._known) and self._known:
            return None
        self._known = {
            id(message): self._known.get(id(message)) or (message, self._entry(message)) for message in messages
        }
        return [entry for _, entry in self._known.values() if entry]
