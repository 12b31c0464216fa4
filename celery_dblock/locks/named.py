"""`lock()`, for code that is not a task."""

from collections.abc import Mapping, Sequence
from typing import Any

from celery.app import Celery

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.arguments import needs_with
from celery_dblock.locks.block import Block, Request
from celery_dblock.locks.limit import Limit
from celery_dblock.locks.needs import Needs
from celery_dblock.policy.model import Limits, parse_concurrency
from celery_dblock.settings import checked, parse_ttl
from celery_dblock.stores.connect import store_for
from celery_dblock.util.text import shorten
from celery_dblock.util.units import Duration, brief, parse_duration, parse_rate


def lock(
    name: str | Limit | Sequence[Limit],
    *,
    app: Celery | None = None,
    concurrency: int | None = 1,
    interval: Duration | None = None,
    rate: str | float | None = None,
    ttl: Duration | None = None,
    wait: Duration = 0,
    arguments: Mapping[str, Any] | None = None,
) -> Block:
    """Hold a lock for the length of a ``with`` or an ``async with`` block, which is given its `Lease`.

    Args:
        name: The lock's key. A task whose key is spelled the same shares the lock. Or give a `Limit`, or a list of
            them, which are taken all or none.
        app: The app whose store to use. The default is the current app.
        concurrency: The most holders at once, or None for no limit.
        interval: The least time between two starts.
        rate: The most starts in a period, such as "100/m".
        ttl: The length of the lease, which is renewed while the block runs. The default is ``dblock_ttl``.
        wait: How long to wait for the lock.
        arguments: The values that the limits' keys and functions need, by name.

    Raises:
        LockBusy: The lock was not free within `wait`.
        StoreUnavailable: The store was down for that long.

    Example::

        with lock("nightly-export", app=app, wait="30s"):
            print("nobody else is exporting")

        plan = Limit("plan", key="tenant", concurrency=2)
        with lock(plan, app=app, arguments={"tenant": "acme"}):
            print("this counts against plan:acme")
    """

    def request(app: Celery) -> Request:
        store, of = store_for(app), f"lock({name!r}):" if isinstance(name, str) else "lock():"
        base = Limits(ttl=store.settings.ttl if ttl is None else checked(f"{of} ttl={brief(ttl)}", ttl, parse_ttl))
        if not isinstance(name, Limit | list | tuple):
            needs = _needs_of_name(name, base, concurrency, interval, rate)
        elif (concurrency, interval, rate) == (1, None, None):
            needs = needs_with(name, arguments, base)
        else:
            raise ConfigurationError(f"{of} a Limit has its own concurrency, interval and rate: give them to it")
        if arguments is not None and not needs.listed:
            raise ConfigurationError(f"{of} only a Limit can use arguments: give one, or spell out the whole key")
        timeout = checked(f"{of} wait={brief(wait)}", wait, lambda value: parse_duration(value, least=0))
        return Request(store, needs, timeout)

    return Block(app, request)


def _needs_of_name(name: object, base: Limits, concurrency: object, interval: object, rate: object) -> Needs:
    if not isinstance(name, str) or not name:
        raise ConfigurationError(f"lock({brief(name)}) is not valid: give the lock a name")
    if concurrency is None and interval is None and rate is None:
        raise ConfigurationError(f"lock({name!r}) limits nothing: give concurrency, interval or rate")
    of = f"lock({name!r}):"
    limits = base._replace(
        concurrency=checked(f"{of} concurrency={brief(concurrency)}", concurrency, parse_concurrency),
        interval=None if interval is None else checked(f"{of} interval={brief(interval)}", interval, parse_duration),
        rate=None if rate is None else checked(f"{of} rate={brief(rate)}", rate, parse_rate),
    )
    return Needs(shorten(name), limits)
