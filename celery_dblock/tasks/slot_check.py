"""Lets only one of the messages that beats sent for a slot run. It applies to every task, plain ones too."""

import logging
from datetime import datetime
from typing import Any

from celery.app.task import Context
from celery.exceptions import Ignore

from celery_dblock.beat import ledger
from celery_dblock.beat.headers import ENTRY, SLOT, TOKEN
from celery_dblock.errors import ConfigurationError, StoreUnavailable
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import messages, outages
from celery_dblock.telemetry import logs
from celery_dblock.util.units import SECOND, to_moment


def check(task: Any, request: Context, on_store_error: str | None = None) -> None:
    """Returns if the message may run."""
    headers = request.headers or {}
    # A retry follows an attempt that passed.
    if TOKEN not in headers or request.retries:
        return None
    entry, token = headers[ENTRY], headers[TOKEN]
    slot = to_moment(datetime.fromisoformat(headers[SLOT]))
    try:
        wins = _arrive(task, request, entry, slot, token, on_store_error)
    except ConfigurationError as error:
        return _warn(entry, str(error))
    if wins is None:
        _warn(entry, "its store does not know the entry. Give beat and the workers one dblock_backend and namespace")
    elif not wins:
        dropped = messages.announce_drop(task, request.id, entry, "slot", None, 0)
        # An entry that fixes its task id shares it with the winner.
        if request.id == token:
            messages.end(task, Context(vars(request), chain=None, callbacks=None, chord=None), dropped)
        raise Ignore
    return None


def _arrive(task: Any, request: Context, entry: str, slot: int, token: str, on_store_error: str | None) -> bool | None:
    store = store_for(task.app)
    on_store_error = on_store_error or store.settings.on_store_error
    while True:
        try:
            return store.update(ledger.key_of(entry), ledger.Ledger.rule(ledger.arrive, slot, token))[0]
        except StoreUnavailable as error:
            if (choice := outages.choice(error, on_store_error)) == "fail":
                raise
        if choice == "run":
            return True
        notes = messages.read_notes(request)
        delay = min(outages.delay(notes.get("outages", 0)), store.settings.max_delay) / SECOND
        notes["outages"] = notes.get("outages", 0) + 1
        messages.defer(task, request, delay, notes, key=entry, reason="store", holder=None)


def _warn(entry: str, cause: str) -> None:
    message = f"This worker runs the slots of {entry} without checking for doubles: {cause}"
    logs.remind(f"unchecked {entry}", logging.WARNING, "slot_unchecked", message, entry=entry)
