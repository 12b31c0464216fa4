"""Lets only one of the messages for a slot run. There can be two if a beat took over another's claim.

This applies to every task that our scheduler sends, plain ones too.
"""

import logging

from celery.app.task import Context
from celery.exceptions import Ignore

from celery_dblock.beat import ledger
from celery_dblock.beat.headers import TOKEN
from celery_dblock.errors import ConfigurationError, StoreUnavailable
from celery_dblock.policy.model import Refusal
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.rules import as_rule
from celery_dblock.tasks import CeleryTask, canvas, deferral, headers
from celery_dblock.tasks.delivery import Superfluous
from celery_dblock.tasks.time_limits import TimeLimit
from celery_dblock.telemetry import logs


def check(
    task: CeleryTask, request: Context, on_store_error: str | None = None, limit: TimeLimit | None = None
) -> None:
    """Return if the current message may run, and otherwise raise. A retry passes, since its first attempt did."""
    if not request.headers or TOKEN not in request.headers or request.retries:
        return
    (entry, token), notes = headers.claim_of(request), headers.read_notes(request)
    try:
        is_first = _ask_ledger(
            task, entry, token, notes, on_store_error, limit or TimeLimit.starting_now(task, request)
        )
    except ConfigurationError as error:
        _warn(entry, str(error))
        return
    if is_first is None:
        _warn(entry, "its store does not know the entry. Give beat and the workers one dblock_backend and namespace")
    elif not is_first:
        dropped = canvas.announce_drop(task, request, entry, Refusal("slot"))
        # If the entry fixes the task id, the result belongs to the message that runs. So does the workflow, always.
        if request.id == token:
            canvas.end_as_revoked(task, Context(vars(request), chain=None, callbacks=None, chord=None), dropped)
        raise Ignore(Superfluous())


def _ask_ledger(
    task: CeleryTask, entry: str, token: str, notes: headers.Notes, on_store_error: str | None, limit: TimeLimit
) -> bool | None:
    store = store_for(task.app)
    rule = as_rule(ledger.Ledger, ledger.accept_message, headers.slot_of(task.request) or 0, token)
    while True:
        try:
            with limit.before_body(notes.get("outages", 0)):
                return store.update(ledger.key_of(entry), rule)[0]
        except StoreUnavailable as error:
            choice = deferral.outage_choice(error, on_store_error or store.settings.on_store_error)
            if choice == "fail":
                raise
            if choice == "run":
                return True
            deferral.defer(task, entry, error, notes, attempt=None)


def _warn(entry: str, cause: str) -> None:
    message = f"This worker runs the slots of {entry} without checking for doubles: {cause}"
    logs.log_trouble(f"unchecked {entry}", logging.WARNING, "slot_unchecked", message, entry=entry)
