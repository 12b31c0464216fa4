"""The sender's half of ``lock_unique`` and ``lock_debounce``. If the store is down, the call just goes out."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any

from celery import uuid
from celery.utils.time import maybe_iso8601, maybe_make_aware

from celery_dblock.beat.headers import SLOT
from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks import acquiring, marks
from celery_dblock.locks.calls import Refusal
from celery_dblock.locks.lease import change_later
from celery_dblock.locks.state import Burst, change_lock
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.tasks import endings, guard, messages, results
from celery_dblock.tasks.options import Options
from celery_dblock.util.broker import confirming_producer
from celery_dblock.util.units import SECOND

Send = Callable[..., Any]

# A call with any of these is part of something larger, which waits for this very call.
_IDENTITY = ("task_id", "link", "link_error", "chain", "chord", "group_id")


def publish(task: Any, send: Send, args: Sequence[Any], kwargs: Mapping[str, Any], given: dict[str, Any]) -> Any:
    """Call `send` with the message's options, unless an earlier call stands in for this one."""
    if given["task_id"] and guard.holding_of(task):
        endings.note_sending(task.request, given)
    if not given.get("retries") or given["producer"]:
        return _publish(task, send, args, kwargs, given)
    # The attempt before is about to go on record as finished, and then no copy of it can make up for a lost retry.
    with confirming_producer(task.app) as producer:
        return _publish(task, send, args, kwargs, given | {"producer": producer})


def _publish(task: Any, send: Send, args: Sequence[Any], kwargs: Mapping[str, Any], given: dict[str, Any]) -> Any:
    options: Options = task._options
    headers = given.get("headers") or {}
    if given.get("serializer"):
        given["headers"] = headers = {**headers, messages.WIRE: given["serializer"]}
    # A deferred call has its marks already. Of two messages for a slot, only a worker can tell which one counts.
    if not (options.unique or options.limits.debounce) or messages.NOTES in headers or SLOT in headers:
        return send(**given)
    if options.limits.debounce and given.get("retries"):
        return send(**given)

    store, key = store_for(task.app), options.keys(args, kwargs)
    # An eager call's result is stored nowhere, so another caller would wait for it for ever.
    can_share = options.unique == "raise" or not task.app.conf.task_always_eager
    sending = marks.Sending(
        options.limits,
        task_id=str(given.get("task_id") or uuid()),
        delay=_delay(task, given),
        may_merge=can_share and not any(given.get(name) for name in _IDENTITY) and not guard.holds(key),
        drops=options.on_conflict in ("drop", "return_none"),
        coalesces=options.on_conflict == "coalesce",
    )
    given["task_id"] = given.get("task_id") or sending.task_id
    burst_before = None
    with contextlib.suppress(StoreUnavailable):
        if options.limits.debounce:
            burst_before = _join_burst(task, store, key, sending, given)
        elif earlier := _enqueue(task, store, key, sending):
            if options.unique == "raise":
                raise acquiring.busy(key, earlier)
            return task.AsyncResult(earlier.holder)
    try:
        return send(**given)
    except BaseException as error:
        _undo(task, store, key, sending, burst_before, error)
        raise


def _enqueue(task: Any, store: Store, key: str, sending: marks.Sending) -> Refusal | None:
    earlier = change_lock(store, key, marks.enqueue, sending)
    # A worker that holds a revoked call for its ETA may not say so before then.
    if earlier and earlier.reason == "queued" and results.is_final(task, str(earlier.holder)):
        change_lock(store, key, marks.withdraw, earlier.holder)
        return change_lock(store, key, marks.enqueue, sending)
    return earlier


def _join_burst(task: Any, store: Store, key: str, sending: marks.Sending, given: dict[str, Any]) -> Burst | None:
    wait, before = change_lock(store, key, marks.join_burst, sending)
    given["headers"] = {**(given.get("headers") or {}), messages.NOTES: json.dumps({"noted": True})}
    if wait > sending.delay:
        given.update(eta=None, countdown=messages.countdown(task, min(wait, sending.limits.max_delay) / SECOND))
    return before


def _undo(
    task: Any, store: Store, key: str, sending: marks.Sending, before: Burst | None, error: BaseException
) -> None:
    try:
        change_lock(store, key, marks.withdraw, sending.task_id, before)
    except StoreUnavailable:
        change_later(store, key, marks.withdraw, sending.task_id, before)
    # Other callers may have been handed this id. The publish error matters more than one from the backend.
    if task._options.unique is True and sending.may_merge and isinstance(error, Exception):
        with contextlib.suppress(Exception):
            task.backend.mark_as_failure(sending.task_id, error)


def _delay(task: Any, given: Mapping[str, Any]) -> int:
    seconds = given.get("countdown") or 0
    if not seconds and given.get("eta"):
        eta = maybe_make_aware(maybe_iso8601(given["eta"]), task.app.timezone)
        seconds = (eta - datetime.now(timezone.utc)).total_seconds()
    return max(round(float(seconds) * SECOND), 0)
