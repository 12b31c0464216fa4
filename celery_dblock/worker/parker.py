"""Parks the messages of refused calls, in batches, and only then acknowledges them to the broker."""

import contextlib
import json
import logging
import math
import time
from collections import deque
from functools import partial
from typing import Any, NamedTuple, Protocol

from celery import Celery
from celery.worker import state

from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks.alarms import Alarm
from celery_dblock.policy.model import Wait
from celery_dblock.stores.items import Item
from celery_dblock.stores.store import CLOCK_ERROR
from celery_dblock.tasks import deferral, ending, headers, ordering
from celery_dblock.tasks.delivery import Delivery, Park
from celery_dblock.tasks.options import options_of
from celery_dblock.telemetry import logs
from celery_dblock.util.broker import CONFIRM_TIMEOUT, confirming_connection
from celery_dblock.util.threads import Job
from celery_dblock.util.units import SECOND, to_moment
from celery_dblock.waiting import order
from celery_dblock.waiting.calls import Arrival, Calls, name_of, names_of_stamp
from celery_dblock.waiting.messages import LARGEST, RawMessage
from celery_dblock.waiting.model import Call, Lane, State, new_place
from celery_dblock.waiting.needs import as_noted
from celery_dblock.worker.backlogs import KnownBacklog, KnownBacklogs

_BATCH = 25
_GATHER = 0.01
"""After one batch, the next is given this long to fill. A call that comes alone is parked at once."""

_KEEP_RECEIPTS = 2.0
"""The broker has had an acknowledgement, if it delivers a message on the same connection this much later."""

_KEEP_RECEIPTS_IN_SILENCE = 900.0
"""It has also had it if the connection lasts this long. One that has gone silent is only noticed after minutes."""

_RECEIPTS_AT_ONCE = 100


class Refused(NamedTuple):
    """A request that is to be parked."""

    request: Any
    delivery: Delivery
    park: Park
    received_at: float
    """On the monotonic clock. It decides the call's place, since children do not refuse calls in their order."""
    connection: int
    """Counts the worker's connections to the broker. A message can only be acknowledged on the one that it came by."""


class Dispatcher(Protocol):
    """What the parker needs of `worker.dispatcher`."""

    def connection(self) -> int: ...
    def has(self, call: Call) -> bool: ...
    def end(self, call: Call, reason: str) -> None: ...
    def note_parked(self, lane: Lane, alarms: list[Item], at_once: bool) -> None: ...
    def on_consumer(self, job: Job) -> None: ...
    def on_the_side(self, job: Job) -> None: ...
    def later(self, job: Job, delay: float = 0) -> None: ...


class Parker:
    """Any thread may call `add`, and look at `backlogs`. The rest is for the dispatcher's thread."""

    def __init__(self, app: Celery, dispatcher: Dispatcher) -> None:
        self._app, self._dispatcher = app, dispatcher
        self._refused: deque[Refused] = deque()
        self.backlogs = KnownBacklogs()
        self._receipts: deque[tuple[float, int, list[Item]]] = deque()
        self._unsaved: dict[object, Refused] = {}
        """By their requests, the calls that are neither in the store nor known to be in the broker."""
        self.delivered_at = -math.inf
        """When the broker last delivered a message to this worker, on the monotonic clock."""
        self._parked_at = 0.0
        self._clock_offset = -(2**62)

    def __len__(self) -> int:
        return len(self._refused)

    @property
    def due(self) -> float:
        """When the next batch is to be parked, on the monotonic clock."""
        return 0 if len(self._refused) >= _BATCH else self._parked_at + _GATHER if self._refused else math.inf

    def add(self, refused: Refused) -> float:
        """Return when it is due to be parked."""
        self._unsaved[refused.request] = refused
        self._refused.append(refused)
        return min(self.due, self._parked_at + _GATHER)

    def park_batch(self, calls: Calls) -> None:
        if time.monotonic() < self.due or not (batch := self._next_batch()):
            return
        self._parked_at = time.monotonic()
        try:
            arrivals, places = zip(*(self._arrival_of(calls, refused) for refused in batch), strict=True)
            alarms, receipts = calls.park(arrivals)
            parked = [arrival.call for arrival in arrivals]
        except Exception as error:
            self.backlogs.clear()
            problem = f"Cannot park calls, so they wait in the broker: {error}"
            logs.log_trouble("park", logging.WARNING, "park_failed", problem)
            for refused in batch:
                self._dispatcher.on_the_side(partial(self._send_back, refused))
            return
        for refused in batch:
            self._unsaved.pop(refused.request, None)
        self._dispatcher.on_consumer(lambda: self._acknowledge(batch, receipts))
        self._dispatcher.later(lambda: self._tidy_up(calls, parked, [place for place in places if place]))
        for lane in {call.lane: None for call in parked}:
            own = [(refused, call) for refused, call in zip(batch, parked, strict=True) if call.lane == lane]
            self._announce(calls, lane, own, [item for item in alarms if Alarm.of(item).lane == lane.name])

    def send_rest_back(self) -> None:
        """The worker is stopping. It has the only copy of a call that has been acknowledged and not parked."""
        acknowledged = [refused for refused in list(self._unsaved.values()) if refused.request.acknowledged]
        while acknowledged and self._send_back(acknowledged[0]):
            del acknowledged[0]
        for request in (refused.request for refused in acknowledged):
            problem = f"{request.type}[{request.id}] is lost, as the worker is stopping with no store and no broker"
            logs.log(logging.ERROR, "call_lost", problem, task=request.type, task_id=request.id)

    def clear_receipts(self, calls: Calls) -> None:
        """Those of a connection that has been lost are left to expire, since their messages may come again."""
        due: list[Item] = []
        before = max(self.delivered_at - _KEEP_RECEIPTS, time.monotonic() - _KEEP_RECEIPTS_IN_SILENCE)
        while self._receipts and self._receipts[0][0] <= before:
            _, connection, receipts = self._receipts.popleft()
            due += receipts if connection == self._dispatcher.connection() else []
        for start in range(0, len(due), _RECEIPTS_AT_ONCE):
            self._dispatcher.later(partial(calls.store.collections.remove, due[start : start + _RECEIPTS_AT_ONCE]))

    def _next_batch(self) -> list[Refused]:
        batch: list[Refused] = []
        size = 0
        while self._refused and len(batch) < _BATCH and size < LARGEST:
            refused = self._refused.popleft()
            # The broker has taken back what this worker had not acknowledged when its connection was lost.
            is_taken_back = refused.connection != self._dispatcher.connection() and not refused.request.acknowledged
            if refused.delivery.call or not is_taken_back:
                batch.append(refused)
                size += len(refused.request.message.body)
            else:
                self._unsaved.pop(refused.request, None)
        return batch

    def _arrival_of(self, calls: Calls, refused: Refused) -> tuple[Arrival, Call | None]:
        """Also return the place that its sender took, if it has one."""
        request, delivery, lane = refused.request, refused.delivery, refused.park.lane
        raw, options = _raw_message_of(request), options_of(request.task)
        own = ordering.place_in(raw.headers)
        expected = order.expected_at(calls, lane, own.place) if own and own.lane == lane else None
        if expected and (expected.expires or 0) > calls.now():
            place = expected.place
        elif lane.is_ordered:
            place = order.next_place(calls, lane)
        else:
            # Behind calls that wait for the interval, a manual run would have to wait for that too.
            goes_first = bool(options.limits.interval and refused.park.notes.get("manual"))
            place = new_place(self._time_of(calls, refused), goes_first)
        stamps = request.request_dict.get("stamps") or {}
        names = {name_of(str(request.id)), *(name for pair in stamps.items() for name in names_of_stamp(*pair))}
        call = Call(
            State.WAITING,
            lane,
            place,
            str(request.id),
            request.type,
            delivery.queue,
            str(delivery.route),
            retries=request.request_dict.get("retries") or 0,
            expires=to_moment(request.expires) if request.expires else None,
            names=tuple(names),
            notes={name: value for name, value in refused.park.notes.items() if value and name != "turn"},
            has_marks=bool(options.unique or options.limits.debounce or options.on_conflict == "coalesce"),
            judged_at=calls.now(),
            may_drop=bool(refused.park.wait and refused.park.wait.may_drop_later),
            **refused.park.needs or {},
        )
        return Arrival(call, raw, _fingerprint_of(refused)), expected

    def _time_of(self, calls: Calls, refused: Refused) -> int:
        """The estimate of the store's time wavers, and its clock may step back. Neither must reorder calls."""
        offset = calls.now() - round(time.monotonic() * SECOND)
        if offset > self._clock_offset + CLOCK_ERROR or not (self.backlogs or offset > self._clock_offset - SECOND):
            self._clock_offset = offset
        return self._clock_offset + round(refused.received_at * SECOND)

    def _acknowledge(self, batch: list[Refused], receipts: list[Item]) -> None:
        for refused in batch:
            refused.request.acknowledge_parked()
        self._receipts.append((time.monotonic(), min(refused.connection for refused in batch), receipts))

    def _tidy_up(self, calls: Calls, parked: list[Call], places: list[Call]) -> None:
        calls.finish(places)
        for call in parked:
            ending.pin_marks(calls, call)
            # It may have been revoked on its way here, when there was nothing in the store to find.
            if call.task_id in state.revoked:
                self._dispatcher.end(call, "revoked")

    def _announce(self, calls: Calls, lane: Lane, own: list[tuple[Refused, Call]], alarms: list[Item]) -> None:
        """Have the lane reviewed, and send ``task_deferred`` for each call that does not start at once after all."""
        first_wait = next((refused.park.wait for refused, _ in own if refused.park.wait), None)
        if is_known := self.backlogs.has_calls(lane) and not lane.is_ordered:
            self.backlogs[lane].waiting += len(own)
        elif first_wait:
            self.backlogs.setdefault(lane, KnownBacklog(first_wait))
        # Acknowledged calls that pile up here have no other copy, so they come first. A sweep then finds the lane.
        if len(self._refused) < _BATCH or not self._refused[0].request.acknowledged:
            self._dispatcher.note_parked(lane, alarms, at_once=not is_known)
        backlog = self.backlogs.get(lane) or KnownBacklog(first_wait or Wait("order"))
        if backlog.needs_counting:
            with contextlib.suppress(StoreUnavailable):
                backlog.note_count(calls.store.collections.count(calls.in_lane(State.WAITING, lane)))
        for from_the_end, (refused, call) in zip(range(len(own), 0, -1), own, strict=True):
            if refused.park.wait or not self._dispatcher.has(call):
                wait, limits = refused.park.wait or backlog.wait, options_of(refused.request.task).limits
                if needs := as_noted(call, limits):
                    limits = dict(needs.others).get(str(wait.key), needs.limits)
                self._send_deferred(refused.request, call.key, wait, backlog.delay(limits, from_the_end))

    def _send_deferred(self, request: Any, key: str, wait: Wait, delay: float) -> None:
        def send() -> None:
            event = deferral.announce(request.task, str(request.id), key, wait, delay)
            if request.eventer and request.eventer.enabled:
                self._dispatcher.on_consumer(lambda: request.send_event(event.kind, **event.fields))

        self._dispatcher.on_the_side(send)

    def _send_back(self, refused: Refused) -> bool:
        """Parking may have worked although it seemed to fail, so the next worker looks for its receipt."""
        if not self._unsaved.pop(refused.request, None):
            return True  # Another thread is sending it.
        request, notes = refused.request, {**refused.park.notes, "receipt": _fingerprint_of(refused)}
        message = _raw_message_of(request).with_headers({headers.NOTES: json.dumps(notes)})
        try:
            with confirming_connection(self._app) as connection:
                connection.ensure_connection(max_retries=1)
                message.publish(connection, ending.queue_named(self._app, refused.delivery.queue), CONFIRM_TIMEOUT)
        except Exception as error:
            problem = f"Cannot defer {request.type}: {error!r}"
            logs.log_trouble(f"defer {request.type}", logging.WARNING, "defer_failed", problem, task=request.type)
            self._unsaved[request] = refused
            self._dispatcher.later(partial(self.add, refused), delay=1)
            return False
        self._dispatcher.on_consumer(request.acknowledge_parked)
        return True


def _raw_message_of(request: Any) -> RawMessage:
    return getattr(request.message, "raw", None) or RawMessage.of(request.message)


def _fingerprint_of(refused: Refused) -> str:
    call = refused.delivery.call
    return call.id if call else _raw_message_of(refused.request).fingerprint(refused.delivery.queue)
