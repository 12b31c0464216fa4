"""Gives each app its store. A driver is imported only when its kind of store is asked for."""

import logging

from celery import Celery

from celery_dblock.errors import ConfigurationError, StoreUnavailable
from celery_dblock.settings import Settings, read_settings
from celery_dblock.stores.base import Backend
from celery_dblock.stores.default import Choice, default_store
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.stores.pruning import keep_pruned
from celery_dblock.stores.remedies import remedy_for
from celery_dblock.stores.store import Store
from celery_dblock.stores.urls import kind_of, plain, redact
from celery_dblock.telemetry import logs, metrics
from celery_dblock.util.units import SECOND

FIRST_CONTACT = 3.0

test_backend: Backend | None = None
"""While the pytest fixture is in use, this is every app's backend."""


def store_for(app: Celery) -> Store:
    """Return the app's store. It does not connect until it is used."""
    attributes = app.__dict__
    made: tuple[Backend | None, Store] | None = attributes.get("_dblock_store")
    if made and made[0] is test_backend:
        return made[1]
    settings = read_settings(app)
    store = Store(test_backend or _backend(app, settings), settings)
    logs.listen()
    metrics.listen()
    # Threads that race here must all get the same store, or they would not share a memory backend.
    if attributes.setdefault("_dblock_store", (test_backend, store))[0] is not test_backend:
        attributes["_dblock_store"] = (test_backend, store)
    if attributes["_dblock_store"][1] is store:
        keep_pruned(store)
    return store_for(app)


def _backend(app: Celery, settings: Settings) -> Backend:
    choice = Choice(settings.backend, {}) if settings.backend else default_store(app, settings.backend_options)
    url, options, timeout = choice.url, {**choice.options, **settings.backend_options}, settings.timeout / SECOND
    kind = kind_of(url)
    if kind == "redis":
        from celery_dblock.stores.redis.backend import RedisBackend

        return RedisBackend(plain(url), options, timeout)
    if kind == "sql":
        from celery_dblock.stores.sql.backend import SqlBackend

        return SqlBackend(plain(url), options, settings.table, settings.create_table, timeout, choice.engine_callback)
    if kind == "memory":
        return MemoryBackend()
    raise ConfigurationError(
        f"dblock_backend is {redact(url)}: give a mysql, postgresql, sqlite, redis, sentinel or memory URL"
    )


def log_store(store: Store) -> None:
    """Log which store this process uses, and what is unsafe about its server or keeps it from answering.

    This also makes the driver finish its lazy imports before there are other threads. An import that is under way when
    the pool forks hangs the child, and under gevent it can stop the worker.
    """
    label = store.backend.label
    logs.log(logging.INFO, "store_chosen", f"celery-dblock uses {label}", store=label)
    try:
        for warning in store.retrying(lambda connection: connection.warnings(), timeout=FIRST_CONTACT):
            logs.log(logging.WARNING, "store_unsafe", warning, store=label)
    except StoreUnavailable as error:
        # The failure itself has been logged, as any is.
        logs.log(logging.WARNING, "store_failed", f"Remedy for {label}: {remedy_for(error)}", store=label, error=error)
    store.pool.close_idle()
