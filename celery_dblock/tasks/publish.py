"""The sender's half of ``lock_unique``, ``lock_debounce`` and ``lock_ordered``.

If the store is down, a call is simply sent, unless it is ordered.
"""

import contextlib
import json
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from celery import uuid

from celery_dblock.beat.headers import SLOT
from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks.acquisition import as_error
from celery_dblock.locks.records import change_lock, change_soon
from celery_dblock.policy import debounce, duplicates, marks, unique
from celery_dblock.policy.model import Drop, Submission
from celery_dblock.policy.record import LockRecord
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import Args, CeleryTask, Kwargs, deferral, headers, ordering, results
from celery_dblock.tasks.execution import running, running_execution, time_limit_of_caller
from celery_dblock.tasks.options import options_of
from celery_dblock.telemetry import logs
from celery_dblock.util.broker import Unconfirmed, confirmed
from celery_dblock.util.units import SECOND

Send = Callable[..., object]
SendOptions = dict[str, Any]
"""The options that the user gave to ``apply_async``."""

_WORKFLOW_OPTIONS = ("task_id", "link", "link_error", "chain", "chord", "group_id")
"""A call with any of these is never merged into another, because something waits for this very call."""


def publish(task: CeleryTask, send: Send, args: Args, kwargs: Kwargs, given: SendOptions) -> object:
    """Call ``send(**given)`` and return its result, unless an earlier call stands in for this one."""
    if given["task_id"] and _is_the_running_attempt(task, given):
        running_execution(task).was_resent = True
    elif given.get("retries") and given["task_id"] == task.request.id:
        running_execution(task).has_sent_retry = True
    # A retry must be confirmed. Once the attempt before it has finished, no duplicate makes up for one that is lost.
    if given.get("retries") and not given["producer"]:
        return _send_retry(task, send, args, kwargs, given)
    return _mark_and_send(task, send, args, kwargs, given)


def _send_retry(task: CeleryTask, send: Send, args: Args, kwargs: Kwargs, given: SendOptions) -> object:
    """Send until the broker confirms. Giving up would end the call, and this process has the only copy of the retry."""
    tries = 0
    while True:
        try:
            with confirmed(task.app, given, tries) as options:
                return _mark_and_send(task, send, args, kwargs, options)
        except Unconfirmed as error:
            problem = f"Cannot send a retry of {task.name}, and will keep trying: {error}"
            logs.log_trouble(f"retry {task.name}", logging.WARNING, "retry_failed", problem, task=task.name)
            key = options_of(task).main_key(args, kwargs)
            change_soon(store_for(task.app), key, duplicates.note_resend, str(given["task_id"]))
            tries += 1


def _is_the_running_attempt(task: CeleryTask, given: SendOptions) -> bool:
    is_same = ((given.get(name) or 0) == (task.request.get(name) or 0) for name in ("retries", "replaced_task_nesting"))
    return given["task_id"] == task.request.id and all(is_same)


def _mark_and_send(task: CeleryTask, send: Send, args: Args, kwargs: Kwargs, given: SendOptions) -> object:
    options, given_headers = options_of(task), given.get("headers") or {}
    if given.get("serializer"):
        given["headers"] = {**given_headers, headers.SERIALIZER: given["serializer"]}
    # A deferred call has its place already, and an eager one needs none.
    if options.is_ordered and headers.NOTES not in given_headers and not task.app.conf.task_always_eager:
        send = partial(_send_in_order, task, options.main_key(args, kwargs), send)
    needs_mark = options.unique or (options.limits.debounce and not given.get("retries"))
    # A deferred call has its mark already. A slot gets none, since only a worker can tell which of its messages counts.
    if not needs_mark or headers.NOTES in given_headers or SLOT in given_headers:
        return send(**given)

    store, key = store_for(task.app), options.main_key(args, kwargs)
    call, supersedes = _submission(task, key, given), False
    given["task_id"] = given["task_id"] or call.task_id
    with contextlib.suppress(StoreUnavailable), time_limit_of_caller():
        if options.limits.debounce:
            wait, supersedes = change_lock(store, key, debounce.join_burst, call)
            given["headers"] = {**(given.get("headers") or {}), headers.NOTES: json.dumps(headers.Notes(noted=True))}
            if wait > call.countdown:
                given.update(eta=None, countdown=deferral.countdown(task, deferral.capped(task, wait)))
        elif earlier := _enqueue(task, key, call):
            if call.raises:
                raise as_error(key, earlier)
            return task.AsyncResult(str(earlier.holder))
    try:
        result = send(**given)
    except Unconfirmed:
        raise
    except BaseException as error:
        _undo(task, key, call, error)
        raise
    if supersedes:
        with time_limit_of_caller():
            change_soon(store, key, debounce.note_sent, call.task_id)
    return result


def _send_in_order(task: CeleryTask, key: str, send: Send, /, **given: Any) -> object:
    given["task_id"] = task_id = given["task_id"] or uuid()
    patience = _countdown(task, given) + options_of(task).limits.unique_ttl
    if expires := given.get("expires") or task.expires:
        # RabbitMQ discards an expired message without telling anybody.
        left = expires if isinstance(expires, int | float) else deferral.seconds_until(expires, task.app.timezone)
        patience = min(patience, round(left * SECOND))
    requests = (each.task.request for each in running.get() if each.is_message)
    sender = next((request for request in requests if request.id == task_id), None)
    return ordering.send_in_order(task, key, send, given, patience, sender)


def _submission(task: CeleryTask, key: str, given: SendOptions) -> Submission:
    options = options_of(task)
    has_result = options.unique is not True or task.ignore_result or not given.get("ignore_result")
    return Submission(
        options.limits,
        str(given["task_id"] or uuid()),
        _countdown(task, given),
        _may_merge(task, key, given),
        options.on_conflict,
        raises=options.unique == "raise",
        origin=headers.origin_of(task, options, has_result),
    )


def _may_merge(task: CeleryTask, key: str, given: SendOptions) -> bool:
    # An eager call's result is stored nowhere, so a second caller would wait for it for ever.
    can_share = options_of(task).unique == "raise" or not task.app.conf.task_always_eager
    is_from_holder = any(
        execution.keeper and execution.needs and key in execution.needs.keys for execution in running.get()
    )
    return can_share and not is_from_holder and not any(given.get(name) for name in _WORKFLOW_OPTIONS)


def _enqueue(task: CeleryTask, key: str, call: Submission) -> Drop | None:
    store = store_for(task.app)
    earlier = change_lock(store, key, unique.enqueue, call)
    # The earlier call may have been revoked, and a worker that holds it for its ETA may not remove its mark until then.
    if earlier and earlier.reason == "queued" and results.final_result(task, str(earlier.holder)):
        change_lock(store, key, marks.remove, str(earlier.holder))
        earlier = change_lock(store, key, unique.enqueue, call)
    # An interval can outlast its call's result, and nobody could get that any more. Send this call, so that it ends.
    if earlier and earlier.reason == "interval" and not call.raises and results.is_unknown(task, str(earlier.holder)):
        return change_lock(store, key, unique.enqueue, call._replace(may_merge=False))
    return earlier


def _undo(task: CeleryTask, key: str, call: Submission, error: BaseException) -> None:
    """Remove the marks of a call whose publish has failed."""

    def withdraw(record: LockRecord, now: int) -> None:
        debounce.withdraw(record, now, call.task_id)
        marks.remove(record, now, call.task_id)

    change_soon(store_for(task.app), key, withdraw)
    # Other callers may have been given this id, so end it. An error from the backend must not hide the broker's.
    if options_of(task).unique is True and call.may_merge and isinstance(error, Exception):
        with contextlib.suppress(Exception):
            task.backend.mark_as_failure(call.task_id, error)


def _countdown(task: CeleryTask, given: SendOptions) -> int:
    seconds = given.get("countdown") or (given.get("eta") and deferral.seconds_until(given["eta"], task.app.timezone))
    return max(round(float(seconds or 0) * SECOND), 0)
