"""The scheduler that Celery's beat runs. There is no leader: every replica does the same, and the store decides."""

import time
from functools import cached_property
from typing import Any, NamedTuple

from celery import Celery, beat
from kombu import Connection

from celery_dblock.beat import entries
from celery_dblock.beat.agenda import Agenda
from celery_dblock.beat.liveness import Liveness
from celery_dblock.beat.sender import Sender
from celery_dblock.beat.sources.base import LoadedSource, log_problem
from celery_dblock.beat.sources.config import ConfigSource
from celery_dblock.beat.sources.store import StoreSource
from celery_dblock.beat.stored.agenda import StoredAgenda
from celery_dblock.history import recorder
from celery_dblock.stores.connect import log_store, store_for
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.stores.store import Store
from celery_dblock.util.broker import confirming_connection

_RELOAD_EVERY = 1.0
_LONGEST_TICK = 0.5


class _Running(NamedTuple):
    source: LoadedSource
    shared: Agenda
    own: Agenda
    """For the entries with ``dblock_every_replica``."""
    stored: StoredAgenda
    liveness: Liveness


class Scheduler(beat.Scheduler):
    """A beat scheduler that sends each slot of ``beat_schedule`` and of `Schedules` once, however many replicas run it.

    Celery makes it, with the arguments of its own ``Scheduler``. It keeps no file, and uses the app's store instead.

    Example::

        app.conf.beat_scheduler = "celery_dblock.beat:Scheduler"
    """

    def __init__(self, app: Celery, *args: Any, **kwargs: Any) -> None:
        self._sender = Sender(self)
        self._running: _Running | None = None
        self._reload_at = 0.0
        super().__init__(app, *args, **kwargs)

    def setup_schedule(self) -> None:
        """Read ``beat_schedule``. The base class does these two steps the other way round, and loses its clean-up."""
        self.merge_inplace(self.app.conf.beat_schedule)
        self.install_default_entries(self.schedule)

    def tick(self, *args: Any, **kwargs: Any) -> float:
        """Send what is due, and return how many seconds beat may sleep."""
        source, shared, own, stored, liveness = self._running = self._running or self._start()
        liveness.note_tick()
        if time.monotonic() >= self._reload_at:
            self._reload_at = time.monotonic() + _RELOAD_EVERY
            if (current := source.changed_entries()) is not None:
                self._show(current)
                shared.load(entry for entry in current if not entry.every_replica)
                own.load(entry for entry in current if entry.every_replica)
        agendas = (own, shared, stored)
        more_at = min(self._reload_at, *(agenda.work(time.monotonic() + _LONGEST_TICK) for agenda in agendas))
        return float(min(max(more_at - time.monotonic(), 0), self.max_interval or _RELOAD_EVERY))

    def apply_async(self, entry: Any, producer: Any = None, advance: bool = True, **kwargs: Any) -> Any:
        """Publish an entry as Celery does, and let the sender know whether its slot has to be tried again."""
        if (outcome := self._sender.outcome) is None:
            return super().apply_async(entry, producer=producer, advance=advance, **kwargs)
        # The sender has reserved the entry. Advancing this copy would put one slot's headers into the schedule.
        return outcome.watch(super().apply_async, entry, producer=producer, advance=False, **kwargs)

    @cached_property
    def connection(self) -> Connection:
        """The connection to the broker. On RabbitMQ, a publish on it waits for its confirm."""
        return confirming_connection(self.app)

    @cached_property
    def producer(self) -> Any:
        """The producer for all slots. It tries to connect only once, so that a tick never waits for the broker."""
        connection = self.connection
        connection.ensure_connection(max_retries=0)
        return self.Producer(connection.default_channel, auto_declare=False)  # type: ignore[attr-defined]

    def close(self) -> None:
        """Close the connection to the broker, stop touching the heartbeat file, and write what is left of history."""
        if self._running:
            self._running.liveness.stop()
            recorder.flush(store_for(self.app))
        self._sender.close()
        super().close()

    @property
    def info(self) -> str:
        """The line that names the store in beat's start-up banner."""
        return f"    . store -> {store_for(self.app).backend.label}"

    def _start(self) -> _Running:
        store, source = store_for(self.app), self._make_source()
        source.is_always_asked = type(self).is_due is not beat.Scheduler.is_due
        log_store(store)
        # Entries with dblock_every_replica are tracked in a store that no other replica sees.
        private = Store(MemoryBackend(), store.settings)
        shared, own = Agenda(store, self._sender, source, self), Agenda(private, self._sender, source, self, store)
        stored = StoredAgenda(store, self._sender, StoreSource(self.app, log_problem, source.entry_class), self)
        return _Running(source, shared, own, stored, Liveness(store))

    def _make_source(self) -> LoadedSource:
        return ConfigSource(self, log_problem)

    def _show(self, current: list[entries.Entry]) -> None:
        """Make ``schedule`` hold the entries. Here they came from it, so it already does."""
