"""The scheduler that Celery's beat runs. There is no leader: every replica does the same, and the store decides."""

import logging
import time
from typing import Any

from celery import beat

from celery_dblock import logs
from celery_dblock.beat import entries, ledger
from celery_dblock.beat.agenda import Agenda
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.sender import Sender
from celery_dblock.stores.connect import announce, store_for
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.stores.store import Store

_RELOAD_EVERY = 1.0
_LONGEST_TICK = 0.5


class Scheduler(beat.Scheduler):
    """Sends each slot of ``beat_schedule`` once, however many replicas there are."""

    def __init__(self, app: Any, *args: Any, **kwargs: Any) -> None:
        self._sender = Sender(app)
        self._agendas: tuple[Agenda, Agenda] | None = None
        self._known: dict[int, tuple[Any, Entry | None]] = {}
        self._reload_at = 0.0
        super().__init__(app, *args, **kwargs)

    def setup_schedule(self) -> None:
        # The other order, which is the base class's, loses celery.backend_cleanup.
        self.merge_inplace(self.app.conf.beat_schedule)
        self.install_default_entries(self.schedule)

    def tick(self, *args: Any, **kwargs: Any) -> float:
        shared, own = self._agendas = self._agendas or self._start()
        if time.monotonic() >= self._reload_at:
            self._reload_at = time.monotonic() + _RELOAD_EVERY
            if (current := self._changed_entries()) is not None:
                shared.load(entry for entry in current if not entry.every_replica)
                own.load(entry for entry in current if entry.every_replica)
        more_at = min(self._reload_at, *(agenda.work(time.monotonic() + _LONGEST_TICK) for agenda in (own, shared)))
        return float(min(max(more_at - time.monotonic(), 0), self.max_interval))

    def close(self) -> None:
        self._sender.close()
        super().close()

    @property
    def info(self) -> str:
        return f"    . store -> {store_for(self.app).backend.label}"

    def _start(self) -> tuple[Agenda, Agenda]:
        store = store_for(self.app)
        announce(store)
        private = Store(MemoryBackend(), store.settings)
        return Agenda(store, self._sender, self), Agenda(private, self._sender, self)

    def _changed_entries(self) -> list[Entry] | None:
        """All entries, or None if they are the same as last time."""
        messages = self.schedule.values()
        if list(map(id, messages)) == list(self._known) and self._known:
            return None
        self._known = {
            id(message): self._known.get(id(message)) or (message, self._entry(message)) for message in messages
        }
        return [entry for _, entry in self._known.values() if entry]

    def _entry(self, message: Any) -> Entry | None:
        try:
            return entries.entry_of(self.app, message, store_for(self.app).settings.catchup)
        except Exception as error:
            self._report(message.name, error)
            return None

    def _report(self, name: str, error: Exception) -> None:
        message = f"Entry {name} is not scheduled: {error}"
        logs.remind(f"entry {name}", logging.ERROR, "entry_invalid", message, entry=name)

    def _on_claimed(self, entry: Entry, claim: ledger.Claim) -> None:
        """A slot is about to be published by this replica."""

    def _on_over(self, entry: Entry, last: int | None) -> None:
        """An entry will have no more slots. `last` is the slot of a one-off that was sent."""
