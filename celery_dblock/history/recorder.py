"""Collects events in memory, and has them written in the background. Nothing here raises, or waits for the store."""

import atexit
import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from celery import signals as celery_signals

from celery_dblock import signals
from celery_dblock.errors import DblockError, StoreUnavailable
from celery_dblock.history import trimming
from celery_dblock.history.batch import Batch
from celery_dblock.history.layout import Layout
from celery_dblock.history.model import Category, Event, category_of
from celery_dblock.stores.items import CollectionsDenied
from celery_dblock.stores.retrying import within
from celery_dblock.stores.store import Store
from celery_dblock.telemetry import logs
from celery_dblock.util import jitter
from celery_dblock.util.text import shorten
from celery_dblock.util.threads import native, recording, register_at_fork

_SHORTEST_REST, _LONGEST_REST = 1.0, 5.0
_REST_FOR_EACH_SECOND = 50
"""After a write, rest this many times its processor time. Repeats are merged meanwhile, so the next costs less."""

_AFTER_DENIAL = 600.0
_EXPIRE_EVERY = 60.0
_TIME_TO_FLUSH = 2.0
_OF_ANY_LENGTH = ("task_id", "reason", "holder", "entry")

_operator: ContextVar[str | None] = ContextVar("dblock_operator", default=None)
_recorders: "WeakKeyDictionary[Store, _Recorder]" = WeakKeyDictionary()


def note(store: Store, action: str, category: Category | None = None, **fields: Any) -> None:
    """Record what has just happened. `fields` are those of `Event`."""
    if store.settings.history:
        fields |= {name: shorten(str(fields[name])) for name in _OF_ANY_LENGTH if fields.get(name) is not None}
        category = category or category_of(action, fields.get("reason"), fields.get("entry"))
        (_recorders.get(store) or _recorders.setdefault(store, _Recorder())).note(store, category, action, fields)


def note_action(store: Store, action: str, details: str | None = None, **fields: Any) -> None:
    """Record what an operator has done. Its reason has the details, and says who it was if that is known."""
    note(store, action, Category.ACTION, reason=", ".join(filter(None, [details, _operator.get()])) or None, **fields)


@contextlib.contextmanager
def acting(operator: str) -> Iterator[None]:
    """Put the actions in a ``with`` block down to somebody, in words such as "from the command line".

    They are written as the block ends, so that whoever looks next finds them.
    """
    token = _operator.set(operator)
    try:
        yield
    finally:
        _operator.reset(token)
        flush()


def flush(only: Store | None = None, **_: object) -> None:
    """Write now what has been collected, before a search or as a process ends. This takes two seconds at most."""
    give_up = time.monotonic() + _TIME_TO_FLUSH
    with within(_TIME_TO_FLUSH):
        for store in [only] if only else list(_recorders):
            if recorder := _recorders.get(store):
                recorder.flush(store, give_up)


class _Recorder:
    """It has no reference to its store, so that both can be garbage collected."""

    def __init__(self) -> None:
        # A garbage collection can end a generator's lease, and so note an event, in the middle of noting another.
        self._mutex = native("_thread", "RLock")()
        self._writing = native("_thread", "allocate_lock")()
        self._collecting: Batch | None = None
        self._unwritten: Batch | None = None
        self._serials, self._name = itertools.count(-1, -1), os.urandom(3).hex()
        self._rest, self._share = _SHORTEST_REST, 0.0
        self._is_scheduled = False
        self._denied_until = self._expired_at = -math.inf

    def note(self, store: Store, category: Category, action: str, fields: dict[str, Any]) -> None:
        if time.monotonic() < self._denied_until:
            return
        event = Event(category, _now(store), f"{next(self._serials) % 2**24:06x}{self._name}", action, **fields)
        with self._mutex:
            self._collecting = self._collecting or Batch()
            self._collecting.add(event)
            if not self._is_scheduled:
                self._write_later(store)

    def flush(self, store: Store, give_up: float) -> None:
        # A connection that has been idle may be broken, which only the first try finds out.
        for _ in range(2):
            # Waiting for the lock itself would stop all greenlets, including one that has it.
            while self._writing.locked() and time.monotonic() < give_up:
                time.sleep(0.005)
            if self._write(store):
                return

    def _write_later(self, store: Store) -> None:
        due = time.monotonic() + jitter.around(self._rest)
        with contextlib.suppress(RuntimeError):  # No more threads can be started.
            recording.schedule(partial(self._write_in_background, store), due)
            self._is_scheduled = True

    def _write_in_background(self, store: Store) -> None:
        began, is_done = time.thread_time(), False
        try:
            is_done = self._write(store)
        finally:
            rest = _REST_FOR_EACH_SECOND * (time.thread_time() - began) if is_done else 2 * self._rest
            with self._mutex:
                self._rest, self._is_scheduled = min(max(rest, _SHORTEST_REST), _LONGEST_REST), False
                if self._collecting or self._unwritten:
                    self._write_later(store)

    def _write(self, store: Store) -> bool:
        """Returns False if it is worth trying again. Events outlast an outage, since that is when leases are lost."""
        if not self._writing.acquire(blocking=False):
            return False
        try:
            if self._collecting or self._unwritten:
                self._share = self._share or trimming.share_that_fits(store.memory_limit())
                self._write_batches(Layout(store.optional_collections, store.settings.history, self._share))
        except DblockError as error:
            level, problem = logging.WARNING, f"Cannot write history to {store.backend.label}: {error}"
            if isinstance(error, CollectionsDenied):
                self._collecting = self._unwritten = None
                self._denied_until = time.monotonic() + _AFTER_DENIAL
                # History is on by default, so this is no warning for those who have kept the first release's rights.
                level, problem = logging.INFO, f"{error}, or set dblock_history = False"
            logs.log_trouble("history", level, "history_failed", problem)
            return not isinstance(error, StoreUnavailable)
        finally:
            self._writing.release()
        return True

    def _write_batches(self, layout: Layout) -> None:
        if self._unwritten:
            self._unwritten.write(layout)
        with self._mutex:
            self._unwritten, self._collecting = self._collecting, None
        if batch := self._unwritten:
            batch.write(layout)
            self._unwritten = None
            if time.monotonic() > self._expired_at + _EXPIRE_EVERY:
                self._expired_at = time.monotonic()
                trimming.expire(layout)


def _now(store: Store) -> int:
    if not store.backend.clock_runs:
        return store.read("")[1]  # This is the test fixture's store, which is in memory.
    return store.clock() or time.time_ns() // 1000


def _on_lease_ended(sender: Store, signal: object, **fields: Any) -> None:
    note(sender, **fields)


signals.lease_ended.connect(_on_lease_ended)
register_at_fork(after_in_child=_recorders.clear)
atexit.register(flush)
# A pool's child ends without running what `atexit` has, and so does a worker that restarts itself.
celery_signals.worker_process_shutdown.connect(flush)
celery_signals.worker_shutdown.connect(flush)
