"""Ends the parked calls that are revoked or expire. No worker has their messages, so Celery would not notice."""

import logging
from collections.abc import Callable
from functools import partial

from celery import Celery

from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.locks.records import keep_trying
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.items import Item
from celery_dblock.tasks import ending
from celery_dblock.telemetry import logs
from celery_dblock.waiting import order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.model import Call, Lane, State, whole_broker
from celery_dblock.worker.mailboxes import Job


class Endings:
    """A call is claimed at once, on the dispatcher's thread. The result backend may be slow, so the rest is not.

    `route` is any route of this worker's broker. Calls of other brokers have other result backends, and are left alone.
    """

    def __init__(
        self, app: Celery, route: str, on_the_side: Callable[[Job], None], send_event: Callable[..., None]
    ) -> None:
        self._app, self._broker, self._on_the_side, self._send_event = app, whole_broker(route), on_the_side, send_event

    def revoke(self, name: str) -> None:
        """End the calls that have one of `Call.names`."""
        calls = Calls(store_for(self._app))
        for lane, place in calls.named(name):
            if lane.is_ordered:
                order.give_up(calls, lane, place)
            if (call := calls.find(lane, place, [State.WAITING])) and whole_broker(call.route) == self._broker:
                self.end(call, "revoked")

    def expire(self, item: Item) -> None:
        """Answer the alarm for the expiry of a call, or of a place whose message has not arrived."""
        calls, alarm = Calls(store_for(self._app)), Alarm.of(item)
        lane, place = Lane.named(alarm.lane), str(alarm.place)
        if alarm.route == alarms.ANY_WORKER:
            order.give_up(calls, lane, place)
        elif call := calls.find(lane, place, [State.WAITING]):
            self.end(call, "expired")
        calls.store.collections.remove([item])

    def end(self, call: Call, reason: str) -> None:
        calls = Calls(store_for(self._app))
        if claimed := ending.claim(calls, call, reason):
            self._on_the_side(partial(self._finish, calls, claimed))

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
