"""Takes all of a call's keys, or none.

Records cannot be swapped together, since they may be on different nodes of a cluster. So the keys are reserved one by
one, and given back if one refuses. Nothing waits while it holds a key, so there is no deadlock. A process that dies in
between has only been charged for a start that it did not make.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks.records import change_soon
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.locks.reservation import Answer, foresee, reserve
from celery_dblock.policy import admit, lanes, standing
from celery_dblock.policy.model import Attempt, Decision, Refusal, Run, Wait
from celery_dblock.stores.base import Record
from celery_dblock.stores.store import Store
from celery_dblock.stores.watch import Watch

_BUSY_FOR = 2.0
_MOST_KEYS = 256

_refused_at: dict[str, float] = {}
"""The keys that have refused this process lately."""


def reserve_all(store: Store, key: str, attempt: Attempt, sender: object, watch: Watch | None) -> Answer:
    """Return the keeper of the main key, which looks after the others too, or else the refusal that says most."""
    attempts = attempt.at_each_key(key)
    # In one order for all callers, one of two rivals always wins. But what a start does to marks cannot be undone.
    order = list(attempts) if attempt.has_own_key else sorted(attempts)
    # Looking first saves giving back. Where a swap needs no read it costs round trips, so it is only for busy keys.
    since = time.monotonic() - _BUSY_FOR
    looks_first = not store.backend.swaps_without_reading or any(_refused_at.get(each, since) > since for each in order)
    while True:
        try:
            plan = _look(store, order, attempts, watch) if looks_first else dict.fromkeys(order)
        except StoreUnavailable as error:
            return error
        last, answer = _reserve_in_turn(store, plan, attempts, sender, None if looks_first else watch)
        if isinstance(answer, dict):
            keeper = answer.pop(key)
            keeper.others = list(answer.values())
            if keeper.is_held():
                return keeper
            keeper.abandon()
        elif isinstance(answer, Refusal) and not (looks_first or last == order[-1]):
            looks_first = True  # A key that has not been asked may drop the call, or have it wait for longer.
        else:
            return _refused_by(store, last, answer, key, attempt) if isinstance(answer, Refusal) else answer


def keep_room(store: Store, key: str, attempt: Attempt, refused_by: Sequence[str], wait: Wait) -> None:
    """For a call that waits in place, do what `policy.standing` does for a lane. `refused_by` is as there."""
    *left, present = refused_by
    known_wait = 0 if wait.reason == "held" else wait.retry_after
    for other, there in attempt.at_each_key(key).items():
        if other in left and other != present and standing.may_reserve(len(left), known_wait, there.limits):
            change_soon(store, other, lanes.join, there, Wait("held"))


def _look(
    store: Store, order: list[str], attempts: dict[str, Attempt], watch: Watch | None
) -> dict[str, Record | None]:
    """Return each key's record, in the order in which to ask. One that will refuse comes first, so none is reserved."""
    seen = {key: foresee(store, key, attempts[key], watch if key == order[0] else None) for key in order}
    return {key: seen[key][1] for key in sorted(order, key=lambda key: _weight_of(seen[key][0]), reverse=True)}


def _weight_of(decision: Decision) -> tuple[int, int]:
    if isinstance(decision, Run):
        return 0, 0
    if isinstance(decision, Wait) and decision.is_for_a_limit:
        return 2 if decision.reason == "paused" else 1, decision.delay
    return 3, decision.retry_after


def _reserve_in_turn(
    store: Store, plan: dict[str, Record | None], attempts: dict[str, Attempt], sender: object, watch: Watch | None
) -> tuple[str, dict[str, LeaseKeeper] | Refusal | StoreUnavailable]:
    """Return the last key that was asked, with the keepers of all or with its refusal."""
    keepers: dict[str, LeaseKeeper] = {}
    try:
        for key, known in plan.items():
            answer = reserve(store, key, attempts[key], sender, None if keepers else watch, known)
            if not isinstance(answer, LeaseKeeper):
                for keeper in keepers.values():
                    keeper.abandon(at_once=isinstance(answer, Refusal))
                return key, answer
            keepers[key] = answer
    except BaseException:
        for keeper in keepers.values():
            keeper.abandon()
        raise
    return key, keepers


def _refused_by(store: Store, key: str, refusal: Refusal, main_key: str, attempt: Attempt) -> Refusal:
    if len(_refused_at) >= _MOST_KEYS:
        _refused_at.clear()
    _refused_at[key] = time.monotonic()
    if key == main_key:
        return refusal
    if not isinstance(refusal, Wait):
        return replace(refusal, key=key)
    if attempt.has_own_key and attempt.waits_in_broker:
        change_soon(store, main_key, admit.note_wait_elsewhere, attempt, refusal.delay)
    return replace(refusal, key=key, may_drop_later=attempt.has_own_key and attempt.on_conflict == "drop")
