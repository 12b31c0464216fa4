"""The scheduler that Celery's beat runs. There is no leader: every replica does the same, and the store decides."""

import time
from typing import Any

from celery import beat

from celery_dblock.beat.agenda import Agenda
from celery_dblock.beat.sender import Sender
from celery_dblock.beat.sources.base import ConfiguredDefinitions, Definitions, log_complaint
from celery_dblock.stores.connect import announce, store_for
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.stores.store import Store

_RELOAD_EVERY = 1.0
_LONGEST_TICK = 0.5


class Scheduler(beat.Scheduler):
    """Sends each slot of ``beat_schedule`` once, however many replicas there are."""

    def __init__(self, app: Any, *args: Any, **kwargs: Any) -> None:
        self._sender = Sender(app)
        self._running: tuple[Definitions, Agenda, Agenda] | None = None
        self._reload_at = 0.0
        super().__init__(app, *args, **kwargs)

    def setup_schedule(self) -> None:
        # The other order, which is the base class's, loses celery.backend_cleanup.
        self.merge_inplace(self.app.conf.beat_schedule)
        self.install_default_entries(self.schedule)

    def tick(self, *args: Any, **kwargs: Any) -> float:
        definitions, shared, own = self._running = self._running or self._start()
        if time.monotonic() >= self._reload_at:
            self._reload_at = time.monotonic() + _RELOAD_EVERY
            if (current := definitions.changed_entries()) is not None:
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

    def _start(self) -> tuple[Definitions, Agenda, Agenda]:
        store, definitions = store_for(self.app), self._definitions()
        announce(store)
        private = Store(MemoryBackend(), store.settings)
        shared, own = (Agenda(each, self._sender, definitions, self) for each in (store, private))
        return definitions, shared, own

    def _definitions(self) -> Definitions:
        return ConfiguredDefinitions(self, log_complaint)
