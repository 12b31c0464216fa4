"""`lock()`, for code that is not a task."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery.app import Celery, app_or_default

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.acquisition import acquire_in_place, as_error, random_id
from celery_dblock.locks.lease import Lease
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.policy.model import Attempt, Limits, Outcome, parse_concurrency
from celery_dblock.settings import checked, parse_ttl
from celery_dblock.stores.connect import store_for
from celery_dblock.util.text import shorten
from celery_dblock.util.units import Duration, brief, parse_duration, parse_rate


@contextmanager
def lock(
    name: str,
    *,
    app: Celery | None = None,
    concurrency: int | None = 1,
    interval: Duration | None = None,
    rate: str | float | None = None,
    ttl: Duration | None = None,
    wait: Duration = 0,
) -> Iterator[Lease]:
    """Hold a lock for the length of a ``with`` block, and yield its `Lease`.

    Args:
        name: The lock's key. A task whose key is spelled the same shares the lock.
        app: The app whose store to use. The default is the current app.
        concurrency: The most holders at once, or None for no limit.
        interval: The least time between two starts.
        rate: The most starts in a period, such as "100/m".
        ttl: The length of the lease, which is renewed while the block runs. The default is ``dblock_ttl``.
        wait: How long to wait for the lock.

    Raises:
        LockBusy: The lock was not free within `wait`.
        StoreUnavailable: The store was down for that long.

    Example::

        with lock("nightly-export", app=app, wait="30s"):
            print("nobody else is exporting")
    """
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"lock({brief(name)}) is not valid: give the lock a name")
    if concurrency is None and interval is None and rate is None:
        raise ConfigurationError(f"lock({name!r}) limits nothing: give concurrency, interval or rate")
    store, key, of = store_for(app_or_default(app)), shorten(name), f"lock({name!r}):"
    limits = Limits(
        concurrency=checked(f"{of} concurrency={brief(concurrency)}", concurrency, parse_concurrency),
        interval=None if interval is None else checked(f"{of} interval={brief(interval)}", interval, parse_duration),
        rate=None if rate is None else checked(f"{of} rate={brief(rate)}", rate, parse_rate),
        ttl=store.settings.ttl if ttl is None else checked(f"{of} ttl={brief(ttl)}", ttl, parse_ttl),
    )
    timeout = checked(f"{of} wait={brief(wait)}", wait, lambda value: parse_duration(value, least=0))
    attempt = Attempt(limits, "defer" if timeout else "drop", random_id())
    answer = acquire_in_place(store, key, attempt, None, timeout, through_outages=True)
    if not isinstance(answer, LeaseKeeper):
        raise as_error(key, answer)
    try:
        answer.keep_alive()
        yield Lease(answer)
    finally:
        answer.release(Outcome.RESULT)
