"""What a worker's main process does for calls that cannot clean up after themselves: the killed and the revoked."""

import contextlib
import functools
import os
import time
from collections.abc import Callable
from typing import Any

from celery.app.task import Context
from celery.exceptions import Ignore, TaskRevokedError

from celery_dblock.locks import holders, marks
from celery_dblock.locks.acquiring import HOST
from celery_dblock.locks.lease import change_later
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import messages
from celery_dblock.util.threads import chores

_LONGEST_DYING = 60.0


@functools.cache
def request_class(base: Any) -> type:
    """Extend a task's ``Request``, which lives in the main process."""
    if hasattr(base, "frees_locks"):
        return base  # type: ignore[no-any-return]

    class Request(base):
        frees_locks = True

        def on_failure(self, exc_info: Any, send_failed_event: bool = True, return_ok: bool = False) -> Any:
            # A child that returned has released its own lock.
            if not return_ok:
                _free_when_gone(self)
            error = getattr(exc_info.exception, "exc", exc_info.exception)
            if isinstance(error, Ignore) and error.args and isinstance(event := error.args[0], messages.Event):
                self.send_event(event.kind, **event.fields)
                if event.fields.get("expired"):
                    _withdraw(self.task, self)
            return super().on_failure(exc_info, send_failed_event, return_ok)

        def on_timeout(self, soft: bool, timeout: float) -> Any:
            if not soft:
                _free_when_gone(self)
            return super().on_timeout(soft, timeout)

        def terminate(self, *args: Any, **kwargs: Any) -> Any:
            _free_when_gone(self)
            return super().terminate(*args, **kwargs)

        def cancel(self, *args: Any, **kwargs: Any) -> Any:
            _free_when_gone(self)
            return super().cancel(*args, **kwargs)

    return Request


def _free_when_gone(request: Any) -> None:
    """Celery's hooks may run while the child still lives, and still works. Its lock stands until it does not."""
    pid, task = request.worker_pid, request.task
    if not pid or pid == os.getpid() or (key := _key(task, request)) is None:
        return
    give_up = time.monotonic() + _LONGEST_DYING

    def free() -> Callable[[], bool] | None:
        if _is_gone(pid):
            return change_later(store_for(task.app), key, holders.bury, str(request.id), HOST, pid)
        if time.monotonic() < give_up:
            chores.set(free, time.monotonic() + 0.05)
        return None

    # So that the key is free by the time the death is reported, unless the store is slow.
    if wait := free():
        wait()


def _is_gone(pid: int) -> bool:
    """Whether a child has exited. It is left for the pool to reap."""
    try:
        if hasattr(os, "waitid"):
            return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
        if os.name == "posix":
            os.kill(pid, 0)
    except (ChildProcessError, ProcessLookupError):
        return True
    return False


def on_revoked(task: Any, request: Context, expired: bool) -> None:
    """A call that is revoked or expires while it waits never reaches the task's own hooks."""
    _withdraw(task, request)
    error = TaskRevokedError("expired" if expired else "revoked")
    messages.fail_chords_ahead(task, request, error)
    messages.end_successors(task, request, error)


def _withdraw(task: Any, request: Any) -> None:
    if (key := _key(task, request)) is not None:
        change_later(store_for(task.app), key, marks.withdraw, str(request.id))


def _key(task: Any, request: Any) -> str | None:
    # A call whose key cannot be made has taken no lock. A plain task has no options.
    with contextlib.suppress(Exception):
        return str(task._options.keys(request.args or (), request.kwargs or {}))
    return None
