"""What the result backend knows of a call, and keeping that safe from the call's other messages."""

import contextlib
from typing import Any

from celery import states
from celery.app.task import Context
from celery.backends.base import DisabledBackend

_EARLIER = "_dblock_earlier_result"


def is_ignored(task: Any, request: Context) -> bool:
    own = vars(request).get("ignore_result")
    return bool(task.ignore_result if own is None else own)


def stores_errors(task: Any, request: Context) -> bool:
    return bool(task.store_errors_even_if_ignored or not is_ignored(task, request))


def is_final(task: Any, task_id: str) -> bool | None:
    """Whether a call has ended, or None if the backend cannot tell."""
    if _can_be_asked(task.backend):
        with contextlib.suppress(Exception):
            return task.backend.get_task_meta(task_id, cache=False)["status"] in states.READY_STATES
    return None


def is_missing(task: Any, request: Context) -> bool | None:
    """Whether somebody may still wait for a result, or None if the backend does not answer."""
    if is_ignored(task, request) or not _can_be_asked(task.backend):
        return False
    final = is_final(task, request.id)
    return None if final is None else not final


def _can_be_asked(backend: Any) -> bool:
    return bool(backend.persistent) and not isinstance(backend, DisabledBackend)


# Under ``track_started``, Celery writes STARTED for each message, even over the result of a copy's original.


def remember(task: Any, request: Context) -> None:
    if is_final(task, request.id):
        setattr(request, _EARLIER, task.backend.get_task_meta(request.id, cache=False))


def restore(task: Any, request: Context) -> None:
    if earlier := request.get(_EARLIER):
        task.backend.store_result(request.id, earlier["result"], earlier["status"], earlier["traceback"], request)


def undo_started(task: Any, request: Context) -> None:
    if stores_errors(task, request) and not is_final(task, request.id):
        task.backend.store_result(request.id, None, states.PENDING, request=request)
