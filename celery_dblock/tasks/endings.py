"""How a run that raised has ended, and when its lock is to be given back."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry

from celery_dblock.locks.holders import Outcome
from celery_dblock.locks.lease import Holding
from celery_dblock.util.threads import chores

_RESENT = "_dblock_resent"
"""Set on a request whose body has sent the same attempt again. That message is to run, though it looks like a copy."""

_RETRYING = "_dblock_retrying"
"""Set on a request that has raised `Retry`: a function that releases its lock."""

_LONGEST_STORING = 10.0


def note_sending(request: Context, options: Mapping[str, Any]) -> None:
    """Hear of a call that a run sends to its own task."""
    attempt = ("retries", "replaced_task_nesting")
    if options["task_id"] == request.id and all((options.get(n) or 0) == (request.get(n) or 0) for n in attempt):
        setattr(request, _RESENT, True)


def outcome_of(error: Exception, request: Context) -> Outcome:
    if (isinstance(error, Reject) and error.requeue) or (isinstance(error, Ignore) and request.get(_RESENT)):
        return "unfinished"
    return "handed on" if isinstance(error, Ignore | Retry) else "result"


def release_once_stored(request: Context, holding: Holding) -> None:
    """A retry waits for this lock. If it started before Celery stored RETRY, that could overwrite its result."""
    setattr(request, _RETRYING, release := partial(holding.release, "handed on"))
    # Celery sends no signal if the backend or ``on_retry`` raises.
    chores.set(release, time.monotonic() + _LONGEST_STORING)


def on_retry_stored(request: Context, **_: Any) -> None:
    if release := vars(request).pop(_RETRYING, None):
        chores.cancel(release)
        release()
