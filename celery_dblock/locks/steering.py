"""Applies operators' pauses and overrides to calls, and stores changes to them."""

from collections.abc import Callable, Iterator
from typing import Concatenate, ParamSpec, TypeVar

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks import alarms
from celery_dblock.locks.records import PREFIX, change_lock
from celery_dblock.policy import pauses
from celery_dblock.policy.model import Attempt, Limits
from celery_dblock.policy.steering import EVERY_KEY, Steering
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import STEERING, Store
from celery_dblock.stores.watch import Watch

T = TypeVar("T")
P = ParamSpec("P")

MOST_PATTERNS = 10_000

_TRUST_FOR = 0.5


def watch_for(store: Store, attempt: Attempt) -> Watch | None:
    """Return what to give `update_lock`, so that an admission sees a change within half a second.

    A parked call always checks, since it may have been offered because of a change.
    """
    return store.steering.unless_checked_within(0 if attempt.is_parked or not store.backend.clock_runs else _TRUST_FOR)


def in_force(store: Store, key: str, limits: Limits) -> Limits:
    """Apply this process's copy of the pauses and overrides. A rule must call this each time that it runs."""
    return Steering(data).applied_to(key, limits) if (data := store.steering.data) else limits


def steered(store: Store, key: str, attempt: Attempt) -> Attempt:
    if not (store.steering.data and attempt.counts_as_start):
        return attempt
    return attempt._replace(limits=in_force(store, key, attempt.limits))


def read(store: Store) -> tuple[Steering, int]:
    """Return the pauses and overrides as they are now, and the store's time."""
    _, now = store.read("", store.steering)
    return Steering(store.steering.data), now


def change(store: Store, rule: Callable[Concatenate[Steering, int, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
    def bounded(steering: Steering, now: int) -> T:
        result = rule(steering, now, *args, **kwargs)
        if len(steering.live_pauses(now)) + len(steering.overrides) > MOST_PATTERNS:
            remedy = "steer all of a name's keys at once with NAME:*, or give the limit a function"
            raise ConfigurationError(f"There can be at most {MOST_PATTERNS} pauses and overrides: {remedy}")
        return result

    try:
        return store.update(STEERING, as_rule(Steering, bounded))[0]
    finally:
        store.steering.distrust()


def tell_locks(store: Store, pattern: str, ends_back_offs: bool = False) -> bool:
    """Have the lanes of a pattern's keys look again after a change. Returns whether a back-off has ended."""
    any_has_ended = False
    for key in _keys_of(store, pattern):
        has_ended, lanes = change_lock(store, key, pauses.note_steering, ends_back_offs)
        alarms.ring_all(store, lanes)
        any_has_ended |= has_ended
    return any_has_ended


def _keys_of(store: Store, pattern: str) -> Iterator[str]:
    yield (name := pattern.removesuffix(EVERY_KEY))
    if name != pattern:
        yield from (key.removeprefix(PREFIX) for key, _, _ in store.scan(f"{PREFIX}{name}:"))
