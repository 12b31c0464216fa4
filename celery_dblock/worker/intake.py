"""The consumer's bootstep. It notes which queue each message came from, and lets the dispatcher into the worker."""

import contextlib
import time
from collections.abc import Callable
from contextvars import ContextVar
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

from celery import bootsteps
from celery.concurrency import prefork, solo
from celery.worker import state
from kombu import Message
from kombu.serialization import prepare_accept_content
from kombu.utils.functional import maybe_list

from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import headers, ordering
from celery_dblock.tasks.delivery import Delivery, Hold, Park
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.parking import lane_of
from celery_dblock.tasks.wrapping import locking_class
from celery_dblock.telemetry import metrics
from celery_dblock.util.threads import Job
from celery_dblock.util.units import SECOND
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls, name_of, names_of_stamp
from celery_dblock.waiting.messages import LARGEST, RawMessage
from celery_dblock.waiting.model import Lane
from celery_dblock.waiting.needs import noted
from celery_dblock.worker import patches
from celery_dblock.worker.bootstep import place_to_wait
from celery_dblock.worker.dispatched import DispatchedMessage
from celery_dblock.worker.dispatcher import Dispatcher
from celery_dblock.worker.mailboxes import Mailbox

_MOST_EXTRA_PREFETCH = 50


class Source(NamedTuple):
    intake: "Intake"
    queue: str


source: ContextVar[Source | None] = ContextVar("dblock_source", default=None)
"""Where the message came from that Celery is making a request of."""


class Intake(bootsteps.StartStopStep):
    """Celery stops and starts this whenever the connection to the broker is lost. It shuts it down after the pool."""

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def __init__(self, consumer: Any, **kwargs: object) -> None:
        super().__init__(consumer, **kwargs)
        self.connection = 0
        self.dispatcher: Dispatcher | None = None
        self._consumer, self._app = consumer, consumer.app
        self._handle: Callable[[Message], object] | None = None
        self._has_children = isinstance(consumer.pool, prefork.TaskPool)
        self._mailbox = Mailbox()
        self._is_served = False
        self._widened: set[object] = set()
        if place_to_wait(self._app, self._has_children):
            self.dispatcher = Dispatcher(self._app, self, self._has_children)
        # Patch: the consumer's ``on_task_request``. A call that would only be refused need not go to the pool.
        self._to_pool, consumer.on_task_request = consumer.on_task_request, self._on_request
        patches.before_rate_limit(consumer, self._before_rate_limit)
        patches.before_discarding(consumer, lambda message: ordering.give_up_later(self._app, message.headers))

    def start(self, consumer: Any) -> None:
        self._name_queues(consumer.task_consumer.channel)
        self.connection += 1
        self._widened.clear()
        self._handle = consumer.create_task_handler()
        if consumer.hub:
            self._mailbox.serve_on_loop(consumer.hub)
        elif not self._is_served:
            self._mailbox.serve_on_thread()
        if self.dispatcher and not self._is_served:
            patches.keep_jobs_in_children(consumer.pool)
            metrics.watch_backlogs(self._backlogs)
        self._is_served = True
        if self.dispatcher:
            self.dispatcher.poke()

    def stop(self, consumer: Any) -> None:
        """Celery forgets the requests that have not started. One that starts after all may still take its call."""
        if self._handle:
            self._handle = None
            self.connection += 1
        for message in self.dispatcher.offers.unstarted() if self.dispatcher else ():
            message.forget()

    def shutdown(self, consumer: Any) -> None:
        self.stop(consumer)
        if self.dispatcher and self.dispatcher.is_running:
            metrics.stop_watching(self._backlogs)
            self.dispatcher.stop()
        self._mailbox.close()

    def delivery_of(self, message: Any, queue_name: str) -> Delivery:
        if isinstance(message, DispatchedMessage):
            return message.delivery
        queue = self._app.amqp.queues.get(queue_name)
        is_broadcast = bool(queue and queue.exchange and queue.exchange.type == "fanout")
        can_return = not is_broadcast or self._consumer.connection.transport.driver_type == "amqp"
        is_lasting = can_return and not (queue and (queue.auto_delete or queue.exclusive))
        route = fingerprint = None
        if self.dispatcher and self.dispatcher.has_rights and is_lasting and len(message.body) <= LARGEST:
            route = self.dispatcher.route_for(queue_name)
            if (message.delivery_info or {}).get("redelivered"):
                fingerprint = RawMessage.of(message).fingerprint(queue_name)
        return Delivery(queue_name, message.content_type, route, is_broadcast, can_return, fingerprint)

    def hold(self, request: Any, queue: str, hold: Hold) -> None:
        """Give a message to Celery again, with an ETA. Its queue goes with this worker, so nothing more is at risk."""
        eta = (datetime.now(timezone.utc) + timedelta(seconds=hold.delay)).isoformat()
        raw = RawMessage.of(request.message).with_headers({**hold.headers, "eta": eta})
        message = _HeldMessage(**raw.for_kombu(), accept=prepare_accept_content(self._app.conf.accept_content))
        self.post(lambda: self._receive(message, queue))

    # For the dispatcher.

    def queues(self) -> list[str]:
        consumer = self._consumer.task_consumer
        return [queue.name for queue in consumer.queues] if self._handle and consumer else []

    def load(self) -> tuple[int, int]:
        pool, controller = self._consumer.pool, self._consumer.controller
        slots = (
            (getattr(controller, "max_concurrency", None) or pool.num_processes) if self._has_children else pool.limit
        )
        return slots, len(state.reserved_requests)

    def post(self, job: Job) -> None:
        # Without an event loop, only Celery's own way reaches the thread on which a solo pool runs its tasks.
        if self._consumer.hub is None and isinstance(self._consumer.pool, solo.TaskPool):
            self._consumer.call_soon(job)
        else:
            self._mailbox.post(job)

    def feed(self, message: DispatchedMessage) -> None:
        def receive() -> None:
            if self._handle is None:
                message.forget()
            elif not message.is_forgotten:
                self._receive(message, message.call.queue)

        self.post(receive)

    def send_event(self, kind: str, **fields: object) -> None:
        if events := self._consumer.event_dispatcher:
            self.post(lambda: events.send(kind, **fields))

    def _receive(self, message: Message, queue: str, handle: Callable[[Any], object] | None = None) -> None:
        token = source.set(Source(self, queue))
        try:
            if handle := handle or self._handle:
                handle(message)
        finally:
            source.reset(token)

    def _name_queues(self, channel: Any) -> None:
        """Patch: ``basic_consume`` on the consumer's channel. Nothing else tells which queue a message came from."""
        basic_consume = channel.basic_consume

        def consume(queue: str, *args: Any, callback: Callable[[Any], object], **kwargs: Any) -> object:
            def receive(raw: Any) -> None:
                if self.dispatcher:
                    self.dispatcher.parker.delivered_at = time.monotonic()
                self._receive(raw, queue, callback)

            return basic_consume(queue, *args, callback=receive, **kwargs)

        channel.basic_consume = consume

    def _on_request(self, request: Any) -> None:
        if isinstance(request.message, DispatchedMessage):
            request.message.is_reserved, request.message.is_throttled = True, False
        elif self._park_at_once(request):
            return
        self._to_pool(request)

    def _before_rate_limit(self, request: Any) -> bool:
        """Returns True for a call that has been parked, and so must use up its ``rate_limit`` only when it runs."""
        if isinstance(request.message, DispatchedMessage) and self.dispatcher:
            request.message.is_throttled = True
            self.dispatcher.poke()
            return False
        return self._park_at_once(request)

    def _park_at_once(self, request: Any) -> bool:
        if park := self._sure_to_wait(request):
            state.task_ready(request)
            self._prefetch_another(request)
            request.park(park)
        return park is not None

    def _prefetch_another(self, request: Any) -> None:
        """Read on while a call is being parked, as Celery does for one with an ETA. That makes for larger batches."""
        qos = self._consumer.qos
        if len(self._widened) < _MOST_EXTRA_PREFETCH and (before := qos.value) and qos.increment_eventually() > before:
            self._widened.add(request)

    def acknowledge(self, request: Any) -> None:
        """Acknowledge a message of the current connection, which has been parked or sent to the broker again."""
        request.acknowledge()
        if request in self._widened:
            self._widened.remove(request)
            self._consumer.qos.decrement_eventually()

    def _sure_to_wait(self, request: Any) -> Park | None:
        """Park an ordered call from here, and one whose lane has calls, if there is nothing else to decide about it."""
        delivery: Delivery | None = getattr(request, "delivery", None)
        # Without an event loop, acknowledging it from here could take seconds.
        if not (self.dispatcher and self._consumer.hub and delivery and delivery.route and locking_class(request.task)):
            return None
        options, parker = options_of(request.task), self.dispatcher.parker
        is_simple = options.on_conflict == "defer" and not (
            options.limits.debounce or request.request_dict.get("retries")
        )
        # Only the task's process may call its functions, and find that its work is done or that it can never fit.
        may_wait = is_simple and bool(parker.backlogs) and not (options.needs.has_functions or options.limits.done_for)
        if not (options.is_ordered or may_wait) or delivery.fingerprint or not _is_new(request):
            return None
        # If the key cannot be made, the task's process fails the call.
        with contextlib.suppress(Exception):
            if options.needs.has_functions:
                return Park(Lane((options.main_key(request.args, request.kwargs),), None), None, {})
            needs = options.needs(request.args, request.kwargs)
            lane = lane_of(request.task, needs.keys, delivery.route).home
            if lane.is_ordered or parker.backlogs.has_calls(lane):
                return Park(lane, None, {}, noted(needs, options.limits.definition))
        return None

    def _backlogs(self) -> list[tuple[str, int, float]]:
        calls = Calls(store_for(self._app))
        found = [
            (each.first.queue, each.waiting, (calls.now() - each.since) / SECOND)
            for each in census.of_prefix(calls, "")
        ]
        return [*found, *((queue, 0, 0.0) for queue in self.queues())]


def _is_new(request: Any) -> bool:
    """Whether a request is no slot or deferred call, and is sure not to have been revoked."""
    message = request.request_dict
    if request.id in state.revoked or (message.get("stamps") and state.revoked_stamps):
        return False
    return all(name in (headers.PLACE, headers.SERIALIZER) for name in message if name.startswith("dblock_"))


def note_revoke(consumer: Any, task_ids: Any, stamps: Any) -> None:
    """End the parked calls that a remote control command revokes. On a command line, a stamp is "name=value"."""
    pairs = [text.partition("=")[::2] for text in stamps] if isinstance(stamps, list) else (stamps or {}).items()
    names = [name_of(str(each)) for each in maybe_list(task_ids) or ()]
    names += [name for pair in pairs for name in names_of_stamp(*pair)]
    for step in getattr(consumer, "steps", ()):
        if isinstance(step, Intake) and step.dispatcher:
            step.dispatcher.revoke(names)


class _HeldMessage(Message):
    """The message that it stands for has been acknowledged."""

    def ack(self, multiple: bool = False) -> None:
        pass

    def reject(self, requeue: bool = False) -> None:
        pass
