"""Ends the parked calls that are revoked, expire or are rejected. Neither Celery nor the broker would do so."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from celery import Celery

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.locks.records import keep_trying
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.items import CollectionsDenied, Item, Range
from celery_dblock.tasks import ending
from celery_dblock.telemetry import logs
from celery_dblock.util.threads import Job, background_jobs
from celery_dblock.waiting import order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, Lane, State, whole_broker

_REVOKED_AT_ONCE = 20


class Endings:
    """A call is claimed at once, on the dispatcher's thread. The result backend may be slow, so the rest is not.

    `route` is any route of this worker's broker. Calls of other brokers have other result backends, and are left alone.
    """

    def __init__(
        self, app: Celery, route: str, on_the_side: Callable[[Job], None], send_event: Callable[..., None]
    ) -> None:
        self._app, self._broker, self._on_the_side, self._send_event = app, whole_broker(route), on_the_side, send_event
        self.revoked: deque[Range] = deque()
        """The names that have yet to be looked for."""

    def revoke(self, names: list[str]) -> None:
        """Note that the calls with these `Call.names` are to be ended. Any thread may call this."""
        calls = Calls(store_for(self._app))
        self.revoked.extend(calls.with_name(name, _REVOKED_AT_ONCE) for name in names)

    def revoke_some(self) -> None:
        """A stamp may name a whole backlog, and parking and dispatching must go on meanwhile."""
        if not self.revoked:
            return
        calls = Calls(store_for(self._app))
        places, rest = calls.places_in(self.revoked[0])
        for lane, place in places:
            with _despite_damage(lane):
                if lane.is_ordered:
                    order.give_up(calls, lane, place)
                if (call := calls.find(lane, place, [State.WAITING])) and whole_broker(call.route) == self._broker:
                    self.end(call, "revoked")
        self.revoked.popleft()
        self.revoked.extend([rest] if rest else [])

    def expire(self, item: Item) -> None:
        """Answer the alarm for the expiry of a call, or of a place whose message has not arrived."""
        calls, alarm = Calls(store_for(self._app)), Alarm.of(item)
        lane, place = Lane.named(alarm.lane), str(alarm.place)
        with _despite_damage(lane):
            if alarm.route == alarms.ANY_WORKER:
                order.give_up(calls, lane, place)
            elif call := calls.find(lane, place, [State.WAITING]):
                self.end(call, "expired")
        calls.store.collections.remove([item])

    def end(self, call: Call, reason: str) -> None:
        calls = Calls(store_for(self._app))
        if claimed := ending.claim(calls, call, reason):
            self._on_the_side(partial(self._finish, calls, claimed))

    def dead_letter(self, call: Call, message: RawMessage, then: Job) -> None:
        """Do with a rejected call what RabbitMQ would, until that works, and call `then`."""

        def send() -> None:
            try:
                ending.dead_letter(self._app, call, message)
            except Exception as error:
                problem = f"Cannot send {call.task}[{call.task_id}] to its dead-letter exchange yet: {error!r}"
                logs.log_trouble("dead letter", logging.WARNING, "end_failed", problem, task=call.task)
                background_jobs.schedule(partial(self._on_the_side, send), time.monotonic() + 1)
            else:
                then()

        self._on_the_side(send)

    def _finish(self, calls: Calls, call: Call) -> None:
        about = f"{call.task}[{call.task_id}]"
        try:
            ending.end(self._app, calls, call)
        except Exception as error:
            problem = f"Cannot end {about} yet, which is {call.ending}: {error!r}"
            logs.log_trouble("end", logging.WARNING, "end_failed", problem, task=call.task)
            # The review that follows sets an alarm for the end of the lease, when this is tried again.
            keep_trying(partial(alarms.ring, calls.store, call.route, call.lane.name))
            return
        logs.log(logging.INFO, "ended", f"{about} is {call.ending} while parked", task=call.task)
        expired = call.ending == "expired"
        self._send_event("task-revoked", uuid=call.task_id, terminated=False, signum=None, expired=expired)
        ending.look_again(calls, call)


def log_damage(lane: Lane, error: Exception) -> None:
    problem = str(error) if isinstance(error, ConfigurationError) else f"Cannot read the lane {lane.name}: {error!r}"
    logs.log_trouble(f"lane {lane.name}", logging.ERROR, "lane_invalid", problem)


@contextmanager
def _despite_damage(lane: Lane) -> Iterator[None]:
    """One call that cannot be read must not keep the others from being ended."""
    try:
        yield
    except CollectionsDenied:
        raise
    except ConfigurationError as error:
        log_damage(lane, error)
