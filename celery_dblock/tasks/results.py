"""What the result backend knows of a call, and how to undo the STARTED that ``track_started`` writes too early."""

import contextlib
from typing import Any

from celery import states
from celery.backends.base import DisabledBackend

from celery_dblock.tasks import CeleryTask

Meta = dict[str, Any]
"""A stored result, with its status and traceback."""


def is_ignored(task: CeleryTask) -> bool:
    """Whether the current call's result is not stored. The call's own option overrides the task's."""
    own = vars(task.request).get("ignore_result")
    return bool(task.ignore_result if own is None else own)


def is_not_stored(task: CeleryTask) -> bool:
    """Whether ``get()`` on the current call's id would never return, although it does for the task's usual calls."""
    if task.request.is_eager and not task.store_eager_result:
        return not task.ignore_result
    return is_ignored(task) and not task.ignore_result


def stores_errors(task: CeleryTask) -> bool:
    return task.store_errors_even_if_ignored or not is_ignored(task)


def final_result(task: CeleryTask, task_id: str) -> Meta | None:
    """Return the result of a call that has ended, or None if it has not, or the backend cannot tell."""
    meta = _look_up(task, task_id)
    return meta if meta and meta["status"] in states.READY_STATES else None


def is_missing(task: CeleryTask) -> bool | None:
    """Whether somebody may still be waiting for the current call's result, or None if the backend does not answer."""
    if is_ignored(task) or not _keeps_results(task):
        return False
    meta = _look_up(task, task.request.get("id"))
    return None if meta is None else meta["status"] not in states.READY_STATES


def is_unknown(task: CeleryTask, task_id: str) -> bool:
    """Whether the backend has nothing for a call that should have left a result, as after that has expired."""
    meta = None if task.ignore_result else _look_up(task, task_id)
    return meta is not None and meta["status"] == states.PENDING


def restore(task: CeleryTask, meta: Meta) -> None:
    """Put back the result that Celery overwrote with STARTED when a duplicate of its message arrived."""
    task.backend.store_result(task.request.get("id"), meta["result"], meta["status"], meta["traceback"], task.request)


def undo_started(task: CeleryTask) -> None:
    """Set a call that is being deferred back to PENDING."""
    if stores_errors(task) and not final_result(task, task_id := task.request.get("id")):
        task.backend.store_result(task_id, None, states.PENDING, request=task.request)


def _look_up(task: CeleryTask, task_id: str) -> Meta | None:
    with contextlib.suppress(Exception):
        return task.backend.get_task_meta(task_id, cache=False) if _keeps_results(task) else None
    return None


def _keeps_results(task: CeleryTask) -> bool:
    return task.backend.persistent and not isinstance(task.backend, DisabledBackend)
