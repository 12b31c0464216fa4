"""What becomes of a message that does not run now: it is sent again, or ended along with all that waits on it."""

import json
import logging
import time
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from typing import Any, NamedTuple, NoReturn

from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend
from celery.exceptions import Ignore, Reject, TaskRevokedError
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.exceptions import OperationalError

from celery_dblock import signals
from celery_dblock.errors import TaskDropped
from celery_dblock.tasks import results
from celery_dblock.telemetry import logs
from celery_dblock.util import jitter
from celery_dblock.util.broker import confirming_producer

NOTES = "dblock_notes"
"""The header in which a waiting call carries what it has been told. Its retries start afresh."""

WIRE = "dblock_serializer"
"""The header that remembers a call's own serializer, which Celery does not tell the task."""


class Event(NamedTuple):
    """What `Ignore` carries to the main process, which alone knows whether events are on, and keeps them in order."""

    kind: str
    fields: dict[str, object]


def read_notes(request: Context) -> dict[str, Any]:
    return dict(json.loads((request.headers or {}).get(NOTES, "{}")))


def take_notes(request: Context) -> dict[str, Any]:
    """Read the notes, and take them off the headers that a retry would inherit."""
    if NOTES not in request.headers:
        return {}
    notes = read_notes(request)
    request.headers = {name: value for name, value in request.headers.items() if name != NOTES}
    return notes


def defer(task: Any, request: Context, delay: float, notes: Mapping[str, Any], **why: str | None) -> None:
    """Send the call again and stop this delivery.

    If the broker takes it in no way, this process has the only copy. Then this returns, after a pause.
    """
    if request.expires:
        left = (maybe_make_aware(maybe_iso8601(request.expires)) - datetime.now(timezone.utc)).total_seconds()
        # RabbitMQ would discard it without a word.
        if left <= 0.1:
            end(task, request, TaskRevokedError("expired"), expired=True)
        delay = min(delay, left)
    # Before the publish, or it could overwrite the result. A copy's state belongs to its original.
    if task.track_started and why["reason"] != "copy":
        results.undo_started(task, request)
    try:
        _publish_again(task, request, delay, notes)
    except Exception as error:
        problem = f"Cannot defer {task.name}: {error!r}"
        logs.remind(f"defer {task.name}", logging.WARNING, "defer_failed", problem, task=task.name)
        if task.acks_late and isinstance(error, OperationalError | OSError):
            raise Reject(error, requeue=True) from None
        time.sleep(jitter.around(1))
        return
    signals.task_deferred.send(task, task_id=request.id, delay=delay, **why)
    cause = f"Deferred: {logs.explain(str(why['reason']), why['holder'])}"
    # Not Retry, which would call on_retry and overwrite the stored state.
    raise Ignore(Event("task-retried", {"exception": cause, "traceback": ""}))


def _publish_again(task: Any, request: Context, delay: float, notes: Mapping[str, Any]) -> None:
    headers = request.headers or {}
    kept = {
        "argsrepr": request.get("argsrepr"),
        "kwargsrepr": request.get("kwargsrepr"),
        "ignore_result": results.is_ignored(task, request),
        "serializer": headers.get(WIRE),
        "compression": request.get("compression"),
    }
    kept = {name: value for name, value in kept.items() if value is not None}
    signature = task.signature_from_request(request, countdown=countdown(task, delay), add_to_parent=False, **kept)
    signature.options["headers"] = {**(signature.options.get("headers") or {}), NOTES: json.dumps(notes)}
    with confirming_producer(task.app) as producer:
        signature.apply_async(producer=producer)


def announce_drop(
    task: Any, task_id: str | None, key: str, reason: str, holder: str | None, retry_after: float
) -> TaskDropped:
    signals.task_dropped.send(task, key=key, task_id=task_id, reason=reason, holder=holder)
    message = f"{task.name} was dropped on {key}: {logs.explain(reason, holder)}"
    return TaskDropped(message, key, reason, holder, retry_after)


def end(task: Any, request: Context, error: Exception, expired: bool = False) -> NoReturn:
    """End a call as revoked, with no errback."""
    store = results.stores_errors(task, request)
    task.backend.mark_as_failure(request.id, error, None, request, store, call_errbacks=False, state=states.REVOKED)
    end_successors(task, request, error)
    raise Ignore(Event("task-revoked", {"terminated": False, "signum": None, "expired": expired}))


def end_successors(task: Any, request: Context, error: Exception) -> None:
    """End every task that would have followed. Celery leaves them pending, so that ``get()`` would hang."""
    if isinstance(task.backend, DisabledBackend):
        return
    for signature in [*(request.chain or ()), *(request.callbacks or ())]:
        for options in _leaves(signature):
            if (task_id := options.get("task_id")) and task_id != request.id:
                context = Context(id=task_id, reply_to=options.get("reply_to") or request.reply_to)
                task.backend.store_result(task_id, error, states.REVOKED, request=context)


def fail_chords_ahead(task: Any, request: Context, error: Exception) -> None:
    """Tell any chord that waits for the rest of this call's chain. `end` has Celery do that."""
    rest = Context(id=request.id, chain=request.chain)
    task.backend.mark_as_failure(request.id, error, None, rest, False, call_errbacks=False, state=states.REVOKED)


def _leaves(signature: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The options of each task in a signature, however deeply chains, groups and chords are nested."""
    kind, parts = signature.get("subtask_type"), signature.get("kwargs") or {}
    options = signature.get("options") or {}
    if not kind:
        yield options
    nested = [parts.get(name) for name in ("tasks", "header", "body")] if kind else []
    for part in [*nested, options.get("link")]:
        for inner in [part] if isinstance(part, Mapping) else part or ():
            yield from _leaves(inner)


def countdown(task: Any, seconds: float) -> float:
    """Celery routes a delay on quorum queues by its whole seconds, and refuses one that has none."""
    queues = task.app.amqp.queues.values()
    has_quorum = any((queue.queue_arguments or {}).get("x-queue-type") == "quorum" for queue in queues)
    return max(seconds, 1) if has_quorum else seconds
