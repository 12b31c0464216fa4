"""Locks outside tasks."""

from collections.abc import Iterator
from contextlib import contextmanager

from celery import Celery, current_app

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.acquiring import busy, new_owner, wait_for
from celery_dblock.locks.calls import Call, Limits, Refusal, parse_concurrency
from celery_dblock.locks.lease import Lease
from celery_dblock.settings import checked, parse_ttl
from celery_dblock.stores.connect import store_for
from celery_dblock.util.text import shorten
from celery_dblock.util.units import Duration, parse_duration, parse_rate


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
    """Hold the lock `name` for the length of a block. Raises `LockBusy` if it is not free within `wait`."""
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"lock({name!r}) is not valid: give the lock a name")
    if concurrency is None and interval is None and rate is None:
        raise ConfigurationError(f"lock({name!r}) limits nothing: give concurrency, interval or rate")
    store, key = store_for(app or current_app._get_current_object()), shorten(name)
    of = f"lock({name!r}):"
    limits = Limits(
        concurrency=checked(f"{of} concurrency={concurrency!r}", concurrency, parse_concurrency),
        interval=None if interval is None else checked(f"{of} interval={interval!r}", interval, parse_duration),
        rate=None if rate is None else checked(f"{of} rate={rate!r}", rate, parse_rate),
        ttl=store.settings.ttl if ttl is None else checked(f"{of} ttl={ttl!r}", ttl, parse_ttl),
    )
    patience = checked(f"{of} wait={wait!r}", wait, lambda value: parse_duration(value, least=0))
    call = Call(limits, "defer" if patience else "drop", new_owner())
    holding = wait_for(store, key, call, None, patience, outlast_outage=True)
    if isinstance(holding, Refusal):
        raise busy(key, holding)
    try:
        holding.keep_alive()
        yield Lease(holding)
    finally:
        holding.release("result")
