"""Removes expired records from stores that do not do so themselves."""

import contextlib
import itertools
import time
import weakref

from celery_dblock.errors import StoreUnavailable
from celery_dblock.stores.base import GRACE
from celery_dblock.stores.rules import Data
from celery_dblock.stores.store import Store
from celery_dblock.util import jitter
from celery_dblock.util.threads import background_jobs
from celery_dblock.util.units import MINUTE, SECOND

EVERY = 5 * MINUTE
_BATCH = 50


def prune(store: Store) -> int:
    """Delete the expired records of every namespace, and count them."""
    grace = GRACE + 10 * store.settings.timeout
    expired = ((key, record) for key, record, now in store.records(b"") if record.expires + grace < now)
    deleted = 0
    while batch := list(itertools.islice(expired, _BATCH)):
        deleted += store.retrying(lambda connection: connection.delete(batch))
    return deleted


def keep_pruned(store: Store) -> None:
    """Prune regularly in the background, from the store's first use until it is garbage collected."""
    reference = weakref.ref(store)

    def job() -> None:
        if (store := reference()) is not None:
            background_jobs.schedule(job, time.monotonic() + jitter.around(EVERY / SECOND))
            with contextlib.suppress(StoreUnavailable):
                # No call is waiting for this, so a store that has gone away is no reason for a warning.
                if store.was_used and store.answers() and store.update("prune", _claim_round)[0]:
                    prune(store)

    if store.backend.needs_pruning:
        background_jobs.schedule(job, time.monotonic() + jitter.around(EVERY / SECOND / 5))


def _claim_round(data: Data, now: int) -> tuple[bool, Data | None, int]:
    """Let only one of all the processes prune in each round."""
    return (False, None, 0) if data else (True, {"began": now}, now + EVERY // 2)
