"""``lock_ordered`` for the sender, and for a message that cannot be parked. `waiting.order` keeps the places."""

import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from celery import Celery
from celery.app.task import Context

from celery_dblock.beat.headers import SLOT
from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks.acquisition import acquire
from celery_dblock.locks.records import keep_trying
from celery_dblock.locks.reservation import Answer
from celery_dblock.locks.steering import in_force
from celery_dblock.policy.model import Attempt, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import CeleryTask, headers
from celery_dblock.util import jitter
from celery_dblock.util.broker import Unconfirmed
from celery_dblock.util.units import SECOND
from celery_dblock.waiting import order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.model import Call, Lane, is_place, passed_on

_OPTIONS_OF_A_STEP = ("chain", "chord", "group_id", "parent_id")
"""Celery gives one of these to each step of a workflow, except the body of a chord."""

_LOOK_AGAIN = SECOND


class Place(NamedTuple):
    lane: Lane
    place: str

    @property
    def header(self) -> str:
        return f"{self.lane.name} {self.place}"


def place_in(message_headers: Mapping[str, Any] | None) -> Place | None:
    """Return the place that a message has. If its header is not one of ours, it has none."""
    with contextlib.suppress(ValueError):
        name, place = str((message_headers or {}).get(headers.PLACE)).rsplit(" ", 1)
        lane = Lane.named(name)
        return Place(lane, place) if is_place(place) and lane.is_ordered and lane.name == name else None
    return None


def send_in_order(
    task: CeleryTask,
    key: str,
    send: Callable[..., object],
    given: dict[str, Any],
    patience: int,
    sender: Context | None,
) -> object:
    """Take a place, and publish with it. `sender` is the running request if this is its retry or its replacement."""
    calls, lane, given_headers = Calls(store_for(task.app)), Lane((key,), None), dict(given.get("headers") or {})
    earlier = place_in(sender.headers if sender else given_headers if given.get("retries") else None)
    given_headers.pop(headers.PLACE, None)
    if earlier and earlier.lane == lane:
        own = Place(lane, passed_on(earlier.place))
    elif given.get("retries") or _takes_its_place_later(task, given):
        return send(**{**given, "headers": given_headers})
    else:
        own = Place(lane, order.next_place(calls, lane))
    try:
        expected = _expect(task, own, given["task_id"], patience, must_be_sent=earlier is not None)
        result = send(**{**given, "headers": {**given_headers, headers.PLACE: own.header}})
    except Unconfirmed:
        raise
    except BaseException:
        give_up(task, own)
        raise
    if earlier:
        with contextlib.suppress(StoreUnavailable):
            calls.change(expected, expected._replace(is_sent=True))
    return result


def acquire_from_broker(task: CeleryTask, key: str, attempt: Attempt) -> Answer:
    """Admit a message that is in no lane, such as a very large one. It holds its place as one that has not arrived."""
    calls, lane, request = Calls(store_for(task.app)), Lane((key,), None), task.request
    own = place_in(request.headers)
    if own and own.lane == lane and (expected := order.expected_at(calls, lane, own.place)):
        # Passing the place on to itself starts its time afresh.
        own = Place(lane, passed_on(own.place))
    else:
        own, expected = Place(lane, order.next_place(calls, lane)), None
    request.headers = {**(request.headers or {}), headers.PLACE: own.header}
    order.expect(calls, lane, own.place, attempt.call_id, task.name, attempt.limits.unique_ttl + _LOOK_AGAIN)
    calls.finish([expected] if expected else [])
    if not order.is_next(calls, lane, own.place, in_force(calls.store, key, attempt.limits).concurrency):
        return Wait("order", delay=_LOOK_AGAIN)
    answer = acquire(calls.store, key, attempt, task)
    if not isinstance(answer, Wait | StoreUnavailable):
        give_up(task, own)
    return answer


def take_place_again(task: CeleryTask, patience: int) -> None:
    """Hold the place of the running message, which was admitted without being parked and is to wait again."""
    if own := place_in(task.request.headers):
        _expect(task, own, str(task.request.id), patience, must_be_sent=True)


def give_up(task: CeleryTask, own: Place | None) -> None:
    """Free the place of a message that will never be parked. In an outage, go on trying in the background."""
    if own:
        free = partial(order.give_up, Calls(store_for(task.app)), *own)
        try:
            free()
        except StoreUnavailable:
            keep_trying(free)


def give_up_later(app: Celery, message_headers: Mapping[str, Any] | None) -> None:
    """Free the place of a message that Celery has revoked or thrown away, without making the consumer wait."""
    if place := place_in(message_headers):
        keep_trying(lambda: order.give_up(Calls(store_for(app)), *place))


def _takes_its_place_later(task: CeleryTask, given: Mapping[str, Any]) -> bool:
    is_a_step = any(given.get(name) is not None for name in _OPTIONS_OF_A_STEP) or _is_body_of_chord(task, given)
    return is_a_step or bool(given.get("eta") or given.get("countdown")) or SLOT in (given.get("headers") or {})


def _is_body_of_chord(task: CeleryTask, given: Mapping[str, Any]) -> bool:
    """That is sent by the last task of the chord's header, or by the task with which Celery polls for them."""
    sender = task.app.current_worker_task
    body = sender and sender.request.get("chord")
    is_own_body = body and (body.get("options") or {}).get("task_id") == given["task_id"]
    return bool(is_own_body or (sender and sender.name == "celery.chord_unlock"))


def _expect(task: CeleryTask, own: Place, task_id: str, patience: int, must_be_sent: bool) -> Call:
    """A retry that cannot be sent ends its call, and one without a place would be passed. So it outwaits an outage."""
    while True:
        try:
            return order.expect(Calls(store_for(task.app)), *own, task_id, task.name, patience)
        except StoreUnavailable:
            if not must_be_sent:
                raise
            time.sleep(jitter.around(0.5))
