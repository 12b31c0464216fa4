"""Takes a parked call out of the store without running it: to end it with its workflow, or to send it to the broker."""

import contextlib
import json
import logging
import os

from amqp.exceptions import NotFound
from celery import Celery, signals, states
from celery.app import app_or_default
from celery.app.task import Context
from celery.backends.base import Backend
from celery.exceptions import TaskRevokedError
from kombu import Connection, Queue
from kombu.exceptions import ContentDisallowed, DecodeError
from kombu.serialization import prepare_accept_content

from celery_dblock.locks import alarms
from celery_dblock.locks.records import change_lock
from celery_dblock.policy import marks
from celery_dblock.tasks import canvas, fates, headers
from celery_dblock.tasks.ordering import Place
from celery_dblock.telemetry import logs
from celery_dblock.util.broker import CONFIRM_TIMEOUT, confirming_connection
from celery_dblock.util.units import HOUR
from celery_dblock.waiting import order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, State, passed_on

ALREADY_ENDED = "_dblock_already_ended"
"""This attribute of a request tells our own receiver of ``task_revoked`` that there is nothing left to do."""

_TIME_TO_ARRIVE = HOUR
"""How long the marks and the place of a call that has left the store wait for its message."""


def claim(calls: Calls, call: Call, ending: str | None) -> Call | None:
    """Take a call, so that nobody can start it. If this process then dies, a worker ends it or lets it wait again."""
    owner, ttl, now = os.urandom(8).hex(), calls.store.settings.ttl, calls.now()
    if call.state is State.WAITING:
        return calls.take(call, owner, now, ttl, returns=True, ending=ending)
    taken = call._replace(owner=owner, owned_at=now, doubted_at=0, ttl=ttl)
    return taken if calls.change(call, taken) else None


def end(app: Celery, calls: Calls, call: Call) -> None:
    """End a call that has been claimed, as Celery ends one that is revoked."""
    reason = str(call.ending)
    if message := calls.message_of(call):
        request, task = _request_of(app, call, message), app.tasks.get(call.task)
        backend = task.backend if task else app.backend
        is_ignored = request.get("ignore_result") or (task and task.ignore_result)
        if not is_ignored or (task and task.store_errors_even_if_ignored):
            backend.store_result(call.task_id, TaskRevokedError(reason), states.REVOKED, request=request)
        _end_workflow(app, backend, request, reason)
        fates.note(app, request, "revoked", key=call.key, reason=reason)
        signals.task_revoked.send(task, request=request, terminated=False, signum=None, expired=reason == "expired")
    if call.has_marks:
        change_lock(calls.store, call.key, marks.remove, call.task_id)
    calls.finish([call])


def _end_workflow(app: Celery, backend: Backend, request: Context, reason: str) -> None:
    """This is tried only once. A chord would count the call twice, and Celery 5.5 fails on some chords every time."""
    current = app_or_default()
    try:
        app.set_current()  # Celery 5.5 looks for a chord's members in the current app's backend.
        backend.mark_as_revoked(str(request.id), reason, request=request, store_result=False)
        canvas.end_workflow(backend, request, TaskRevokedError(reason))
    except Exception as error:
        problem = f"Cannot end the whole workflow of {request.get('task')}[{request.id}]: {error!r}"
        logs.log_trouble("end workflow", logging.WARNING, "end_failed", problem, task=request.get("task"))
    finally:
        current.set_current()


def requeue(app: Celery, calls: Calls, call: Call, connection: Connection) -> None:
    """Publish a call that has been claimed. An ordered one keeps its place, in case it comes back to this store."""
    if message := calls.message_of(call):
        # The call's id gives the message a new fingerprint, so that no old receipt can stop it.
        notes = {**(call.notes or {}), **({"resumed": True} if call.is_redelivered else {}), "from": call.id}
        own = {headers.NOTES: json.dumps(notes)}
        if call.lane.is_ordered:
            place = Place(call.lane, passed_on(call.place))
            order.expect(calls, *place, call.task_id, call.task, _TIME_TO_ARRIVE)
            own[headers.PLACE] = place.header
        unpin_marks(calls, call)
        message.with_headers(own).publish(connection, queue_named(app, call.queue), CONFIRM_TIMEOUT)
    calls.finish([call])


def dead_letter(app: Celery, call: Call, message: RawMessage) -> None:
    """Publish a rejected call to its queue's dead-letter exchange, if the app declares one."""
    arguments = queue_named(app, call.queue).queue_arguments or {}
    if (exchange := arguments.get("x-dead-letter-exchange")) is not None:
        routing_key = arguments.get("x-dead-letter-routing-key") or message.routing_key or call.queue
        # RabbitMQ too discards the message if the exchange does not exist.
        with contextlib.suppress(NotFound), confirming_connection(app) as connection:
            if connection.transport.driver_type == "amqp":
                connection.ensure_connection(max_retries=1)
                message.publish_to(connection, exchange, routing_key, CONFIRM_TIMEOUT)


def pin_marks(calls: Calls, call: Call) -> None:
    if call.has_marks:
        change_lock(calls.store, call.key, marks.pin, call.task_id)


def unpin_marks(calls: Calls, call: Call) -> None:
    """They are not removed, since a retry or a message in the broker may have them by now."""
    if call.has_marks:
        change_lock(calls.store, call.key, marks.unpin, call.task_id, _TIME_TO_ARRIVE)


def look_again(calls: Calls, call: Call) -> None:
    """Tell the lane that a call has left it, since the next may have been waiting for just that."""
    alarms.wake(calls.store, call.lane.route or alarms.ANY_WORKER, call.lane.name)


def queue_named(app: Celery, name: str) -> Queue:
    try:
        queue: Queue = app.amqp.queues[name]
    except KeyError:
        return Queue(name)
    return queue


def _request_of(app: Celery, call: Call, message: RawMessage) -> Context:
    """The workflow is in the body. If ``accept_content`` forbids decoding that, only the call itself can be ended."""
    request = {
        **message.headers,
        "id": call.task_id,
        "reply_to": message.properties.get("reply_to"),
        ALREADY_ENDED: True,
    }
    try:
        payload = message.payload(prepare_accept_content(app.conf.accept_content))
    except (ContentDisallowed, DecodeError):
        return Context(request)
    if isinstance(payload, dict):
        return Context({**payload, "group": payload.get("taskset"), **request})  # Celery's first protocol.
    args, kwargs, workflow = payload
    return Context({**request, **(workflow or {})}, args=args, kwargs=kwargs)
