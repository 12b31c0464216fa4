"""Tells history what has become of a call, with its entry and slot if a beat has sent it."""

import contextlib
from typing import Any

from celery import Celery
from celery.app.task import Context

from celery_dblock.errors import ConfigurationError
from celery_dblock.history import recorder
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import headers


def note(app: Celery, request: Context | None, action: str, **fields: str | None) -> None:
    """A direct call has no request. `fields` are those of `history.model.Event`."""
    about: dict[str, Any] = {**fields, "task_id": str(request.id) if request else None}
    # A header that is not valid fails the call elsewhere. A worker that only runs plain tasks may have no store.
    with contextlib.suppress(ConfigurationError):
        if request and (entry := headers.entry_of(request)) is not None:
            about |= {"entry": entry, "slot": headers.slot_of(request)}
        recorder.note(store_for(app), action, **about)
