"""Keeps what a parked call needed at its last attempt, since only a task's own process may call its functions."""

from typing import Any

from celery_dblock.locks.needs import Needs
from celery_dblock.policy.model import Limits
from celery_dblock.policy.pauses import time_between_looks
from celery_dblock.util.units import SECOND, Rate
from celery_dblock.waiting.model import Call, time_of

_TRUST_OPEN_LIMIT = 4 * SECOND


def noted(needs: Needs, definition: str) -> dict[str, Any]:
    """Return the fields for a `Call`. `definition` is from its task's `Limits`."""
    if not definition:
        return {"keys": (), "needs": None}
    return {"keys": tuple(needs.keys), "needs": [definition, *(_encode(limits) for _, limits in needs.at_each_key)]}


def recalled(call: Call, base: Limits) -> Needs | None:
    """Return what a call needs, given its task's `Limits`. None means that only an attempt can tell."""
    if (call.needs[0] if call.needs else "") != base.definition:
        return None
    return as_noted(call, base) or Needs(call.key, base)


def as_noted(call: Call, base: Limits) -> Needs | None:
    """Return what a call needed, whatever the code says now. It is None if the task alone tells."""
    if not call.needs:
        return None
    main, *others = call.needs[1:]
    shared = Limits(ttl=base.ttl, max_delay=base.max_delay)
    return Needs(
        call.key,
        _decode(main, base),
        tuple(zip(call.keys[1:], (_decode(each, shared) for each in others), strict=True)),
    )


def stale_at(call: Call, is_closed: bool) -> int:
    """Return when a call's functions should be asked again. That is sooner if nothing else could let it start."""
    wait = time_between_looks(call.judged_at - time_of(call.place))
    return call.judged_at + (wait if is_closed else max(wait, _TRUST_OPEN_LIMIT))


def _encode(limits: Limits) -> list[Any]:
    rates = [list(rate) for rate in limits.rates]
    return [
        limits.concurrency,
        limits.interval,
        rates,
        limits.cost,
        limits.weight,
        limits.spaces_repeats,
        limits.is_computed,
    ]


def _decode(stored: list[Any], base: Limits) -> Limits:
    concurrency, interval, rates, cost, weight, spaces_repeats, is_computed = stored[:7]
    return base._replace(
        concurrency=concurrency,
        interval=interval,
        rate=Rate(*rates[0]) if rates else None,
        other_rates=tuple(Rate(*rate) for rate in rates[1:]),
        cost=cost,
        weight=weight,
        spaces_repeats=spaces_repeats,
        is_computed=is_computed,
    )
