"""Gets a call its lock, or does with it what its policy says."""

from datetime import datetime
from typing import Any

from celery.app.task import Context
from celery.exceptions import Ignore

from celery_dblock.beat.headers import CATCHUP, SLOT
from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks import acquiring, marks
from celery_dblock.locks.calls import Call, Refusal, Turn
from celery_dblock.locks.lease import Holding, change_later
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.tasks import messages, outages, results, slot_check
from celery_dblock.tasks.options import Options
from celery_dblock.util.units import HOUR, SECOND, to_moment

_RESULT_LAG = 5 * SECOND
"""How long after its release a finished attempt may take to store its result."""

_LONGEST_DOUBT = HOUR
"""A result that cannot be read for this long is taken to be there."""


class Skipped(Exception):
    """The call is to end well without running."""


def admit(task: Any, options: Options, request: Context | None, key: str) -> Holding | None:
    """Returns only if the body may run: with its lock, or in an outage and by the user's choice, without.

    There is no request for a direct call.
    """
    policy = "drop" if options.on_conflict == "return_none" else options.on_conflict
    call = Call(options.limits, policy, acquiring.new_owner())
    store = store_for(task.app)
    if request is not None:
        _describe(call, task, request)
        if request.headers:
            _read_headers(call, task, options, request)
    try:
        if request is None or request.is_eager:
            return _admit_in_place(task, options, request, store, key, call)
        return _admit_message(task, options, request, store, key, call)
    except StoreUnavailable as error:
        change_later(store, key, marks.withdraw, call.name)
        if outages.choice(error, options.on_store_error) == "run":
            return None
        raise


def _describe(call: Call, task: Any, request: Context) -> None:
    call.task_id = str(request.id)
    call.queues = not request.is_eager
    if request.retries or request.replaced_task_nesting:
        call.attempt = f"{request.retries or 0}.{request.replaced_task_nesting or 0}"
        call.is_retry = call.resumed = bool(request.retries)
    # Without acks_late, a message that the broker hands back has never started.
    if task.acks_late and request.delivery_info and request.delivery_info.get("redelivered"):
        call.resumed = True


def _read_headers(call: Call, task: Any, options: Options, request: Context) -> None:
    if SLOT in request.headers:
        slot_check.check(task, request, options.on_store_error)
        call.slot = to_moment(datetime.fromisoformat(request.headers[SLOT]))
        call.attempt += f".{call.slot}"
        if request.headers.get(CATCHUP) == "all":
            call.resumed = True
    notes = messages.take_notes(request)
    call.resumed |= notes.get("resumed", False)
    call.noted = notes.get("noted", False)
    call.turn = Turn(*notes["turn"]) if notes.get("turn") else None
    call.outages = notes.get("outages", 0)


def _admit_in_place(
    task: Any, options: Options, request: Context | None, store: Store, key: str, call: Call
) -> Holding:
    outlast_outage = options.on_store_error == "defer"
    outcome = acquiring.wait_for(store, key, call, task, options.limits.max_delay, outlast_outage)
    if isinstance(outcome, Holding):
        return outcome
    if outcome.action == "defer":
        raise acquiring.busy(key, outcome)
    error = _dropped(task, options, call, key, outcome)
    # `LockedTask.apply` makes a result of it.
    raise acquiring.busy(key, outcome) if request is None else Ignore(error)


def _admit_message(task: Any, options: Options, request: Context, store: Store, key: str, call: Call) -> Holding:
    if call.resumed:
        results.restore(task, request)
    while True:
        try:
            outcome = acquiring.try_briefly(store, key, call, task)
        except StoreUnavailable as error:
            if outages.choice(error, options.on_store_error) != "defer":
                raise
            outcome = Refusal("defer", "store", None, 0, outages.delay(call.outages))
        if isinstance(outcome, Holding):
            return outcome
        call.outages = call.outages + 1 if outcome.reason == "store" else 0
        if outcome.action == "drop":
            messages.end(task, request, _dropped(task, options, call, key, outcome))
        if outcome.action == "discard":
            _discard_unless_needed(task, request, key, call, outcome)
            if call.rerun:
                continue
            outcome = Refusal("defer", "copy", call.task_id, 0, SECOND)
        delay = min(outcome.delay, options.limits.max_delay) / SECOND
        notes = {"resumed": call.resumed, "noted": call.noted, "turn": call.turn, "outages": call.outages}
        messages.defer(task, request, delay, notes, key=key, reason=outcome.reason, holder=outcome.holder)


def _discard_unless_needed(task: Any, request: Context, key: str, call: Call, refusal: Refusal) -> None:
    """A copy's original may have been killed between its release and its result, and somebody waits for that."""
    if not call.resumed:
        results.restore(task, request)
    missing = results.is_missing(task, request) if refusal.result_age else False
    if missing is False or (missing is None and refusal.result_age > _LONGEST_DOUBT):
        messages.announce_drop(task, call.task_id, key, refusal.reason, None, 0)
        raise Ignore
    call.resumed, call.rerun = True, bool(missing) and refusal.result_age > _RESULT_LAG


def _dropped(task: Any, options: Options, call: Call, key: str, refusal: Refusal) -> Exception:
    error = messages.announce_drop(
        task, call.task_id, key, refusal.reason, refusal.holder, refusal.retry_after / SECOND
    )
    if options.on_conflict == "return_none":
        raise Skipped
    return error
