"""Pauses and resumes entries, and keeps a list of the paused ones, since nobody could read 100,000 ledgers for that.

The ledger decides. The list is only for showing, and whoever reads it checks the ledgers.
"""

import contextlib
import json

from celery_dblock.beat import ledger, pauses
from celery_dblock.beat.ledger import Ledger
from celery_dblock.stores.items import Collection, CollectionsDenied, Item
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.util.text import shorten
from celery_dblock.waiting.model import spelled


def pause(store: Store, name: str) -> None:
    # Listed first, an entry is not left out if this process dies in between.
    with contextlib.suppress(CollectionsDenied):
        store.collections.add(_item(store, name))
    store.update(ledger.key_of(name), as_rule(Ledger, pauses.pause))
    review(store, name)


def resume(store: Store, name: str) -> None:
    store.update(ledger.key_of(name), as_rule(Ledger, pauses.resume))
    review(store, name)


def review(store: Store, name: str) -> None:
    """Bring the list into line with an entry's ledger. After a removal, look again, in case of a pause meanwhile."""
    with contextlib.suppress(CollectionsDenied):
        if not _paused_since(store, name):
            store.collections.remove([_item(store, name)])
        if _paused_since(store, name):
            store.collections.add(_item(store, name))


def first(store: Store, limit: int) -> tuple[dict[str, int], int]:
    """Return when each of the first few was paused, by its name, and how many more are listed."""
    listed = _collection(store).starting_with("", limit)
    try:
        [items], _ = store.collections.read(listed)
    except CollectionsDenied:
        return {}, 0
    names = (json.loads(item.body) for item in items)
    more = max(store.collections.count(listed) - limit, 0) if len(items) == limit else 0
    return {name: since for name in names if (since := _paused_since(store, name))}, more


def _paused_since(store: Store, name: str) -> int | None:
    found = Ledger(*store.read(ledger.key_of(name)))
    return found.pauses[-1]["since"] if found.is_paused else None


def _collection(store: Store) -> Collection:
    return store.collections.named("paused-entries")


def _item(store: Store, name: str) -> Item:
    return _collection(store).item(spelled(shorten(name)), json.dumps(name))
