"""The admission of a message that may be parked, or has been. It happens in the process that runs the task."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from celery.exceptions import Ignore

from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks import steering
from celery_dblock.locks.acquisition import acquire
from celery_dblock.locks.needs import Needs
from celery_dblock.locks.records import change_soon
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.locks.reservation import Answer
from celery_dblock.policy import marks
from celery_dblock.policy.model import Attempt, Parking, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.items import STORE_ERRORS, CollectionsDenied
from celery_dblock.tasks import Args, CeleryTask, Kwargs, headers, ordering
from celery_dblock.tasks.delivery import Delivery, Park, Stay, Superfluous, parked_call_of
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import SECOND
from celery_dblock.waiting import order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.model import Call, Lane, State
from celery_dblock.waiting.needs import noted
from celery_dblock.waiting.review import OFFER


def lane_of(task: CeleryTask, keys: Sequence[str], route: str) -> Lane:
    return Lane.of(keys, None if options_of(task).is_ordered else route)


def with_parking(
    task: CeleryTask, delivery: Delivery | None, key: str, attempt: Attempt, notes: headers.Notes
) -> Attempt:
    """Say where the current call waits if it is refused, unless that is in the broker or in this process."""
    # A call that could not be parked just now waits in the broker once, or it would go round without a pause.
    if delivery is None or delivery.route is None or "receipt" in notes:
        return attempt
    keys, call, is_joint = [key, *(other for other, _ in attempt.others)], delivery.call, bool(attempt.others)
    if call and (lane := Lane.of(keys, call.lane.route)).home == call.lane:
        parking = Parking(lane.name, delivery.route, True, _lateness(delivery), is_joint)
        return attempt._replace(parking=parking, waits_in_broker=False, ticket=call.ticket)
    parking = Parking(lane_of(task, keys, delivery.route).name, delivery.route, is_joint=is_joint)
    return attempt._replace(parking=parking, waits_in_broker=False)


def admit(task: CeleryTask, delivery: Delivery | None, key: str, attempt: Attempt, notes: headers.Notes) -> Answer:
    """Ask for the lock. This raises ``Ignore`` for a message that another delivery is taking care of."""
    store, parking = store_for(task.app), attempt.parking
    try:
        if delivery and delivery.call and parking and parking.is_parked:
            return _admit_parked(task, key, attempt, delivery.call, parking)
        _check_receipt(task, delivery, notes)
        if delivery and delivery.call:
            # A deploy has changed its key, so it is a newcomer there. It stays taken until it is parked again or ends.
            _take(task, delivery.call, attempt.limits.ttl)
        if not options_of(task).is_ordered:
            return acquire(store, key, attempt, task)
        if parking:
            raise Ignore(
                Park(
                    Lane.named(parking.lane).home, None, dict(headers.notes_of(attempt, {})), _noted(task, key, attempt)
                )
            )
        return ordering.acquire_from_broker(task, key, attempt)
    except StoreUnavailable as error:
        return error
    except CollectionsDenied:
        if not (delivery and delivery.call):
            raise
        raise Ignore(Stay(SECOND)) from None


def take_without_lock(task: CeleryTask) -> None:
    """Take a parked call whose task has lost its limits, or which is to fail, unless it runs elsewhere."""
    if call := parked_call_of(task.request):
        try:
            _take(task, call, call.ttl)
        except STORE_ERRORS:
            raise Ignore(Stay(SECOND)) from None


def fail_unjudged(task: CeleryTask, args: Args, kwargs: Kwargs) -> None:
    """The current call is about to fail, since its keys or limits cannot be worked out. Free what its sender took."""
    take_without_lock(task)
    ordering.give_up(task, ordering.place_in(task.request.headers))
    with contextlib.suppress(Exception):
        change_soon(store_for(task.app), options_of(task).main_key(args, kwargs), marks.remove, str(task.request.id))


def wait_in_store(task: CeleryTask, key: str, attempt: Attempt | None, wait: Wait, notes: headers.Notes) -> None:
    """Leave by raising ``Ignore`` if the call is to wait in the store."""
    parking = attempt and attempt.parking
    if attempt and parking and not parking.is_parked and wait.is_for_a_limit:
        raise Ignore(Park(Lane.named(parking.lane).home, wait, dict(notes), _noted(task, key, attempt)))
    if parked_call_of(task.request):
        needs = _noted(task, key, attempt) if attempt and attempt.is_parked else None
        raise Ignore(Stay(0 if wait.is_for_a_limit and parking else min(wait.delay, SECOND), dict(notes), needs))


def _noted(task: CeleryTask, key: str, attempt: Attempt) -> dict[str, Any]:
    return noted(Needs.of(key, attempt), options_of(task).limits.definition)


def _admit_parked(task: CeleryTask, key: str, attempt: Attempt, call: Call, parking: Parking) -> Answer:
    calls = Calls(store_for(task.app))
    # `_take` has the last word. But an admission that it undoes has kept other calls waiting for nothing.
    if call.lane.is_ordered:
        is_next = order.is_next(
            calls, call.lane, call.place, steering.in_force(calls.store, key, attempt.limits).concurrency
        )
    else:
        is_next = parking.lateness < OFFER // 2 or calls.find(call.lane, call.place, [State.WAITING]) is not None
    if not is_next:
        # The dispatcher may know of an override that this process does not, and would offer the call again and again.
        steering.read(calls.store)
        raise Ignore(Stay(needs=_noted(task, key, attempt)))
    answer = acquire(calls.store, key, attempt, task)
    if isinstance(answer, LeaseKeeper):
        try:
            _take(task, call, attempt.limits.ttl)
        except BaseException:
            answer.abandon()
            raise
    return answer


def _take(task: CeleryTask, call: Call, ttl: int) -> None:
    calls = Calls(store_for(task.app))
    if not calls.take(call, str(call.owner), calls.now(), ttl, returns=task.acks_late):
        raise Ignore(Stay())


def _check_receipt(task: CeleryTask, delivery: Delivery | None, notes: headers.Notes) -> None:
    """Stop a message that has been parked already. Until the store has answered, the notes carry the question on."""
    if fingerprint := notes.get("receipt") or (
        delivery and (delivery.call.id if delivery.call else delivery.fingerprint)
    ):
        notes["receipt"] = fingerprint
        if Calls(store_for(task.app)).has_receipt(fingerprint):
            raise Ignore(Superfluous())
        del notes["receipt"]


def _lateness(delivery: Delivery) -> int:
    return round((time.monotonic() - delivery.offered_at) * SECOND)
