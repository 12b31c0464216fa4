"""The worker's main process cleans up after calls that cannot do so themselves: the killed and the revoked."""

import functools
import os
import time
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.app.task import Context
from celery.concurrency import prefork
from celery.exceptions import Ignore, TaskRevokedError
from celery.worker.request import Request

from celery_dblock.locks.records import change_later
from celery_dblock.locks.reservation import HOST
from celery_dblock.policy import concurrency, marks
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import CeleryTask, canvas, ending, headers, ordering
from celery_dblock.tasks.delivery import Event
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.wrapping import locking_class
from celery_dblock.util.threads import NativeEvent, background_jobs
from celery_dblock.worker.recording_request import RecordingRequest, keys_of, note_revoked
from celery_dblock.worker.waiting_request import error_in

_EXIT_TIMEOUT = 60.0
"""How long to watch for a child to exit. After that, its lease is left to expire."""


class LockReleasingRequest(RecordingRequest):
    """Releases the lock of a child that dies, and sends the events of calls that a child dropped or deferred."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        unnest_ours(self)
        self.watch_if_slot()

    def on_failure(self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False) -> None:
        # A child that has returned a failure has released its own lock.
        if not return_ok:
            _release_when_exited(self)
        error = error_in(exc_info)
        if isinstance(error, Ignore) and error.args and isinstance(event := error.args[0], Event):
            self.announce(event)
            if event.fields.get("expired"):
                note_revoked(self.task, Context(self.request_dict), "expired")
                _remove_marks(self.task, self)
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            _release_when_exited(self)
        return super().on_timeout(soft, timeout)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        _release_when_exited(self)
        return super().terminate(*args, **kwargs)

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        _release_when_exited(self)
        return super().cancel(*args, **kwargs)


@functools.cache
def extended(base: type[Request], pool: type) -> type[Request]:
    """Put our methods in front of those of a task's own ``Request`` class."""
    bases = (base,) if issubclass(base, LockReleasingRequest) else (LockReleasingRequest, base)
    return type("Request", bases, {"has_child": issubclass(pool, prefork.TaskPool)})


def unnest_ours(request: Request) -> None:
    """Undo what tracing libraries do to the headers, but leave a call that is none of our business as it is."""
    message = request.request_dict
    if "headers" in message and (locking_class(request.task) or any(name.startswith("dblock_") for name in message)):
        headers.unnest(message)


def on_revoked(sender: CeleryTask, request: Context, expired: bool, terminated: bool = False, **_: object) -> None:
    """A call that is revoked or expires while it waits never reaches the task, so clean up after it here."""
    if request.get(ending.ALREADY_ENDED):
        return
    note_revoked(sender, request, "expired" if expired else "terminated" if terminated else "revoked")
    if locking_class(sender) or headers.was_deferred(request):
        _remove_marks(sender, request)
        ordering.give_up_later(sender.app, request.headers)
        canvas.end_workflow(sender.backend, request, TaskRevokedError("expired" if expired else "revoked"))


def _release_when_exited(request: LockReleasingRequest) -> None:
    """Celery may call its hooks while the child is still running the task. The lock must last until it has exited."""
    pid, task = int(request.worker_pid or 0), request.task
    if not (pid and request.has_child) or not (keys := keys_of(task, request)):
        return
    give_up = time.monotonic() + _EXIT_TIMEOUT

    def release_if_exited() -> NativeEvent | None:
        if _has_exited(pid):
            store, holder = store_for(task.app), (str(request.id), HOST, pid)
            for key in keys[1:]:
                change_later(store, key, concurrency.release_dead_process, *holder)
            leaves_trace = headers.leaves_trace(task, options_of(task))
            return change_later(store, keys[0], concurrency.release_dead_process, *holder, leaves_trace, task.acks_late)
        if time.monotonic() < give_up:
            background_jobs.schedule(release_if_exited, time.monotonic() + 0.05)
        return None

    # Wait a moment, so that the key is free by the time the death is reported, unless the store is slow.
    if released := release_if_exited():
        released.wait(0.5)


def _has_exited(pid: int) -> bool:
    """This does not reap the child, which the pool must do."""
    try:
        if hasattr(os, "waitid"):
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        if os.name == "posix":
            os.kill(pid, 0)
    except (ChildProcessError, ProcessLookupError):
        return True
    return False


def _remove_marks(task: CeleryTask, request: Request | Context) -> None:
    for key in keys_of(task, request)[:1]:
        change_later(store_for(task.app), key, marks.remove, str(request.id))
