"""Where an app's deferred calls wait, and under which broker's name."""

import os
from typing import NamedTuple

from celery import Celery
from kombu import Connection

from celery_dblock.stores.connect import store_for
from celery_dblock.stores.default import broker_as_store
from celery_dblock.stores.items import CollectionsDenied
from celery_dblock.stores.store import Store


class Choice(NamedTuple):
    is_store: bool
    why: str
    """The cause, and how to change it."""

    def __str__(self) -> str:
        return f"Deferred calls wait in the {'store' if self.is_store else 'broker'}, {self.why}"


def choose(app: Celery) -> Choice:
    """Apply ``dblock_wait_in``. This does not connect, so it assumes that the store's user has the rights."""
    store = store_for(app)
    if (wait_in := store.settings.wait_in) != "auto":
        return Choice(wait_in == "store", "as dblock_wait_in says")
    if store.backend.may_be_a_cache(broker_as_store(app)):
        cause = "since a Redis that is not the broker may be a cache"
        return Choice(False, f'{cause}: set dblock_wait_in = "store" if it keeps its data')
    return Choice(True, 'which is the default for it: dblock_wait_in = "broker" keeps them in the broker')


def with_rights(app: Celery, choice: Choice) -> Choice:
    """Choose the broker after all if the store's user lacks the rights. That is an error if the store was asked for."""
    store = store_for(app)
    try:
        if choice.is_store:
            _try_rights(store)
    except CollectionsDenied as denial:
        if store.settings.wait_in == "store":
            raise
        return Choice(False, f"for lack of rights. {denial}")
    return choice


def _try_rights(store: Store) -> None:
    collections = store.collections
    trial = collections.named("trial", lifetime=store.settings.ttl)
    collections.add(item := trial.item(os.urandom(8).hex()))
    collections.replace(item, item)
    collections.first(trial.starting_with(""))
    collections.remove([item])


def broker_name(app: Celery) -> str:
    """Return ``dblock_broker_name``. The default is the same for every spelling of a URL, and has no login."""
    if name := store_for(app).settings.broker_name:
        return name
    with app.connection_for_read() as connection:
        return ";".join(sorted(map(_name_of, [Connection(url) for url in connection.alt] or [connection])))


def _name_of(connection: Connection) -> str:
    info, kind = connection.info(), connection.transport.driver_type
    host, place = str(info["hostname"]), str(info["virtual_host"]).strip("/")
    if "://" in host:
        # kombu's SQL transport has a whole URL for its host.
        return f"{kind}://{host.partition('://')[2].rpartition('@')[2].partition('?')[0]}"
    host = "localhost" if host in ("127.0.0.1", "::1") else host.lower()
    return f"{kind}://{host}:{info['port'] or ''}/{place or ('0' if kind == 'redis' else '')}"
