"""Gives each app its store. A driver is imported only when its kind of store is asked for."""

import contextlib
import logging

from celery import Celery

from celery_dblock.errors import ConfigurationError, StoreUnavailable
from celery_dblock.settings import Settings, read_settings
from celery_dblock.stores.base import Backend
from celery_dblock.stores.default import default_store
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.stores.pruning import keep_pruned
from celery_dblock.stores.store import Store
from celery_dblock.stores.urls import kind_of, plain, redact
from celery_dblock.telemetry import logs, metrics
from celery_dblock.util.units import SECOND

_FIRST_CONTACT = 3.0

stand_in: Backend | None = None
"""While the pytest fixture is in use, every app's backend."""


def store_for(app: Celery) -> Store:
    """The app's store. Nothing connects until it is used."""
    made_for, store = app.__dict__.get("_dblock_store") or (None, None)
    if store is None or made_for is not stand_in:
        settings = read_settings(app)
        store = Store(stand_in or _backend(app, settings), settings)
        logs.listen()
        metrics.listen()
        # Threads that race here must end up with one store, or they would not share a memory backend.
        if app.__dict__.setdefault("_dblock_store", (stand_in, store))[0] is not stand_in:
            app._dblock_store = (stand_in, store)
        if (winner := app._dblock_store[1]) is store:
            keep_pruned(store)
        return winner  # type: ignore[no-any-return]
    return store  # type: ignore[no-any-return]


def _backend(app: Celery, settings: Settings) -> Backend:
    url, borrowed = (settings.backend, {}) if settings.backend else default_store(app.conf)
    options, timeout = {**borrowed, **settings.backend_options}, settings.timeout / SECOND
    kind = kind_of(url)
    if kind == "redis":
        from celery_dblock.stores.redis.backend import RedisBackend

        return RedisBackend(plain(url), options, timeout)
    if kind == "sql":
        from celery_dblock.stores.sql.backend import SqlBackend

        return SqlBackend(plain(url), options, settings.table, settings.create_table, timeout)
    if kind == "memory":
        return MemoryBackend()
    raise ConfigurationError(
        f"dblock_backend is {redact(url)}: give a mysql, postgresql, sqlite, redis, sentinel or memory URL"
    )


def announce(store: Store) -> None:
    """Log which store this process uses, and what is unsafe about its server.

    It connects here and now, briefly, so that whatever a driver imports late is imported before there are other
    threads: an import that is under way when the pool forks hangs the child, and under gevent can stop the worker.
    """
    label = store.backend.label
    logs.log(logging.INFO, "store_chosen", f"celery-dblock uses {label}", store=label)
    with contextlib.suppress(StoreUnavailable):
        for warning in store.retrying(lambda link: link.warnings(), timeout=_FIRST_CONTACT):
            logs.log(logging.WARNING, "store_unsafe", warning, store=label)
    store.pool.close_idle()
