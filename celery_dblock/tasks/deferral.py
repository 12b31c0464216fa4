"""Lets a message that cannot run yet wait: in the store if it can, and otherwise in the broker, with a countdown."""

import json
import logging
import time
from datetime import datetime, timezone

from celery.exceptions import Ignore, Reject, TaskRevokedError
from celery.utils.time import maybe_iso8601, maybe_make_aware
from kombu.exceptions import OperationalError

from celery_dblock import signals
from celery_dblock.errors import Contended, StoreUnavailable
from celery_dblock.locks.records import change_soon
from celery_dblock.policy import duplicates
from celery_dblock.policy.model import Attempt, Wait
from celery_dblock.settings import longest_countdown
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import CeleryTask, canvas, destination, headers, ordering, parking, results
from celery_dblock.tasks.delivery import Event, Hold, delivery_of, parked_call_of
from celery_dblock.telemetry import logs
from celery_dblock.util import jitter
from celery_dblock.util.broker import Unconfirmed, confirmed
from celery_dblock.util.units import SECOND

_LONGEST_OUTAGE_DELAY = 30


def outage_choice(error: StoreUnavailable, on_store_error: str) -> str:
    """Return "defer", "run" or "fail". The user's choice is for outages, so a key that is merely busy always defers."""
    return "defer" if isinstance(error, Contended) else on_store_error


def defer(
    task: CeleryTask, key: str, cause: Wait | StoreUnavailable, notes: headers.Notes, attempt: Attempt | None
) -> None:
    """Have the current call parked, or publish it again with the same id. Stop this delivery by raising ``Ignore``.

    `notes` go with it in a header, and this counts the outages in them. If the message can be neither published nor
    handed back, this process has its only copy. Then this pauses and returns, for the caller to try again.
    `key` is the main key of `attempt` or, without that, an entry.
    """
    request, serializer = task.request, headers.serializer_of(task.request)
    notes["outages"] = outages = notes.get("outages", 0) + 1 if isinstance(cause, StoreUnavailable) else 0
    if isinstance(cause, StoreUnavailable):
        cause = Wait("store", delay=round(jitter.around(min(2 ** min(outages - 1, 9), _LONGEST_OUTAGE_DELAY)) * SECOND))
    delay, delivery = capped(task, cause.delay), delivery_of(request)
    if request.expires and not parked_call_of(request):
        # RabbitMQ would discard an expired message silently, and leave its result pending.
        if (left := seconds_until(request.get("expires"))) <= 0.1:
            ordering.give_up(task, ordering.place_in(request.headers))
            canvas.end_as_revoked(task, request, TaskRevokedError("expired"), expired=True)
        delay = min(delay, left)
    # Do this before publishing, or it could overwrite the result. A duplicate's state belongs to its original.
    if task.track_started and cause.reason != "copy" and not request.is_eager:
        results.undo_started(task)
    parking.wait_in_store(task, key, attempt, cause, notes)
    if delivery and not delivery.can_return:
        event = announce(task, str(request.id), key, cause, delay)
        raise Ignore(Hold(delay, {**(request.headers or {}), headers.NOTES: json.dumps(notes)}, event))
    try:
        _publish_again(task, delay, notes, serializer)
    except Exception as error:
        problem = f"Cannot defer {task.name}: {error!r}"
        logs.log_trouble(f"defer {task.name}", logging.WARNING, "defer_failed", problem, task=task.name)
        if isinstance(error, Unconfirmed) and attempt:
            # The message may yet arrive, and this one goes on too. Only one of them must run.
            change_soon(store_for(task.app), key, duplicates.note_resend, str(request.id))
        if task.acks_late and isinstance(error, OperationalError | OSError | Unconfirmed):
            raise Reject(error, requeue=True) from None
        time.sleep(jitter.around(1))
        return
    # Raising Retry instead would call on_retry, and overwrite the stored state.
    raise Ignore(announce(task, str(request.id), key, cause, delay))


def announce(task: CeleryTask, task_id: str, key: str, cause: Wait, delay: float) -> Event:
    """Send the ``task_deferred`` signal, and return the event that is to go with it."""
    key = cause.key or key
    signals.task_deferred.send(task, task_id=task_id, delay=delay, key=key, reason=cause.reason, holder=cause.holder)
    why = f"Deferred: {logs.explain(cause.reason, cause.holder)}"
    return Event("task-retried", {"exception": why, "traceback": ""})


def _publish_again(task: CeleryTask, delay: float, notes: headers.Notes, serializer: str | None) -> None:
    request = task.request
    # Celery's signature_from_request leaves these out.
    kept = {name: request.get(name) for name in ("argsrepr", "kwargsrepr", "compression")}
    kept |= {"ignore_result": results.is_ignored(task), "serializer": serializer}
    kept |= {"MessageGroupId": (request.get("properties") or {}).get("MessageGroupId")}
    kept = {name: value for name, value in kept.items() if value is not None}
    if delivery := delivery_of(request):
        kept |= destination.options_for(task.app, delivery.queue)
    signature = task.signature_from_request(request, countdown=countdown(task, delay), add_to_parent=False, **kept)
    # Celery makes the running call the parent of a message that has none, which here would be its own.
    own = {headers.NOTES: json.dumps(notes), "parent_id": request.parent_id}
    signature.options["headers"] = {**(signature.options.get("headers") or {}), **own}
    with confirmed(task.app, {}) as options:
        signature.apply_async(**options)


def capped(task: CeleryTask, delay: int) -> float:
    """Return a delay in seconds that a message can spend in the broker, without being delivered twice."""
    return min(delay, longest_countdown(task.app, store_for(task.app).settings.max_delay)) / SECOND


def countdown(task: CeleryTask, seconds: float) -> float:
    """Raise a countdown to 1 s if the app has quorum queues. Celery delays those by whole seconds, and refuses 0."""
    return max(seconds, 1) if destination.has_quorum_queues(task.app) else seconds


def seconds_until(moment: datetime | str, zone: timezone | None = None) -> float:
    """Measure to an ETA or an expiry by this host's clock, as Celery does. `zone` is for a time that has none."""
    return (maybe_make_aware(maybe_iso8601(moment), zone) - datetime.now(timezone.utc)).total_seconds()  # type: ignore[arg-type]
