"""What an operator does with locks beyond `Locks`: count their calls, free them, and look after their store."""

import itertools

from celery import Celery

from celery_dblock.control.explaining import explain
from celery_dblock.control.locks import Locks
from celery_dblock.locks.acquisition import random_id
from celery_dblock.policy.steering import EVERY_KEY
from celery_dblock.stores import pruning
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.rules import Data
from celery_dblock.util.text import digest, shorten
from celery_dblock.util.units import DAY
from celery_dblock.waiting import census, order
from celery_dblock.waiting.calls import Calls

_EXAMPLES = 3


def some_keys_of(app: Celery, name: str) -> list[str]:
    """Return a few of the keys in force that a lock's name has."""
    return [lock.key for lock in itertools.islice(Locks(app).list(f"{name.removesuffix(EVERY_KEY)}:"), _EXAMPLES)]


def reach_of(app: Celery, pattern: str) -> tuple[list[str], bool]:
    """Return some keys that steering a bare name leaves out, and whether anything has used the name or key lately."""
    keys, name = some_keys_of(app, pattern), pattern.removesuffix(EVERY_KEY)
    return keys if name == pattern else [], bool(keys) or explain(app, name).is_on_record


def is_first_use(app: Celery, token: str) -> bool:
    """Use a token up for a day, so that only one of all the processes that are given it acts on it."""
    mine = random_id()

    def rule(data: Data, now: int) -> tuple[bool, Data | None, int]:
        return (data["by"] == mine, None, 0) if data else (True, {"by": mine}, now + DAY)

    return store_for(app).update(f"once:{digest(token)}", rule)[0]


def count_parked(app: Celery, pattern: str | None) -> int:
    return sum(backlog.waiting for backlog in census.of_pattern(Calls(store_for(app)), pattern))


def count_unfinished(app: Celery, pattern: str | None) -> int:
    """Count the parked calls that have started, and that wait again if their worker has died."""
    return sum(call.may_wait_again for call in census.taken(Calls(store_for(app)), pattern))


def release(app: Celery, key: str, reset: bool) -> bool:
    return order.release(Calls(store_for(app)), shorten(key), reset)


def prune(app: Celery) -> int | None:
    """Delete expired records and count them. Returns None for a store that expires its own."""
    store = store_for(app)
    return pruning.prune(store) if store.backend.needs_pruning else None


def schema(app: Celery) -> str:
    """Return the DDL of the store's table."""
    return store_for(app).backend.schema()
