"""Tells history of runs that are killed, and of how slots end. Only the main process is sure to hear of both."""

import contextlib
from typing import Any

from billiard.einfo import ExceptionInfo
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry, Terminated, TimeLimitExceeded
from celery.worker.request import Request

from celery_dblock.beat.headers import ENTRY
from celery_dblock.tasks import CeleryTask, fates
from celery_dblock.tasks.delivery import is_refusal
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.wrapping import locking_class
from celery_dblock.worker.waiting_request import WaitingRequest, error_in


class RecordingRequest(WaitingRequest):
    is_slot = _is_killed = False

    def watch_if_slot(self) -> None:
        """Call this before the request goes to the pool."""
        if ENTRY not in (self.request_dict.get("headers") or self.request_dict):
            return
        self.is_slot = True
        # Here a drop under "return_none" looks like a success, so such a task's own process reports a real one.
        if not (locking_class(self.task) and options_of(self.task).returns_none):
            # The class that Celery makes of this one has an ``on_success`` that calls no parent's.
            self._inner_on_success, self.on_success = self.on_success, self._on_success_of_slot  # type: ignore[method-assign, assignment]

    def on_failure(self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False) -> None:
        error = error_in(exc_info)
        if self.is_slot and not self._is_killed and (fate := _fate_of(error, self.task.acks_late)):
            self._note(*fate)
        if not return_ok:
            self._note_kill("time_limit" if isinstance(error, TimeLimitExceeded) else "died")
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        """With children, `on_failure` hears of a hard time limit too."""
        if not (soft or self.has_child):
            if self.is_slot:
                self._note("failed", TimeLimitExceeded.__name__)
            self._note_kill("time_limit")
        return super().on_timeout(soft, timeout)

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        """A pool that cannot end a run raises here, and the run goes on."""
        super().terminate(*args, **kwargs)
        self._note_kill("terminated")

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        super().cancel(*args, **kwargs)
        self._note_kill("terminated")

    def _note_kill(self, cause: str) -> None:
        """Several of Celery's hooks may hear of one death. The first knows most about it."""
        if self.time_start and not self._is_killed:
            self._is_killed = True
            for key in keys_of(self.task, self):
                self._note("killed", cause, key)

    def _on_success_of_slot(self, outcome: Any, **kwargs: Any) -> None:
        has_failed, _, run_time = outcome
        # The gevent pool reports a run that it has killed as a success without a run time.
        if not has_failed and run_time is not None:
            self._note("succeeded")
        self._inner_on_success(outcome, **kwargs)

    def _note(self, action: str, reason: str | None = None, key: str | None = None) -> None:
        fates.note(self.task.app, Context(self.request_dict), action, reason=reason, key=key)


def note_revoked(task: CeleryTask, request: Context, reason: str) -> None:
    if (keys := keys_of(task, request)) or ENTRY in (request.headers or ()):
        fates.note(task.app, request, "revoked", key=next(iter(keys), None), reason=reason)


def keys_of(task: CeleryTask, request: Request | Context) -> list[str]:
    """There are none for a plain task, or for a call whose keys cannot be made. Neither has taken a lock."""
    with contextlib.suppress(Exception):
        return options_of(task).needs.keys(request.args or (), request.kwargs or {}) if locking_class(task) else []
    return []


def _fate_of(error: BaseException, acks_late: bool) -> tuple[str, str | None] | None:
    """There is none if the call goes on, or if it is dropped or revoked, which is noted where that is decided."""
    if isinstance(error, Ignore):
        if is_refusal(error):
            return None
        return "ignored", "replaced" if error.args == ("Replaced by new task",) else None
    if isinstance(error, Retry | Terminated) or (isinstance(error, Reject) and error.requeue and acks_late):  # type: ignore[attr-defined]
        return None
    # An error's message may have the call's arguments.
    return "failed", type(error).__name__
