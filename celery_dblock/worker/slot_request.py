"""Tells history whether a slot has succeeded or failed. The main process hears of both, even if the child is killed."""

from typing import Any

from billiard.einfo import ExceptionInfo
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry, Terminated

from celery_dblock.beat.headers import ENTRY
from celery_dblock.tasks import fates
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.wrapping import locking_class
from celery_dblock.worker.waiting_request import WaitingRequest


class SlotRequest(WaitingRequest):
    is_slot = False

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
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        # With these the call goes on, or else it is dropped or revoked, which is noted where that is decided.
        is_no_failure = isinstance(error, Ignore | Retry | Terminated) or (isinstance(error, Reject) and error.requeue)  # type: ignore[attr-defined]
        if self.is_slot and not is_no_failure:
            # An error's message may have the call's arguments.
            self._note("failed", reason=type(error).__name__)
        return super().on_failure(exc_info, send_failed_event, return_ok)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if self.is_slot and not (soft or self.has_child):
            self._note("failed", reason="TimeLimitExceeded")
        return super().on_timeout(soft, timeout)

    def _on_success_of_slot(self, outcome: Any, **kwargs: Any) -> None:
        if not outcome[0]:
            self._note("succeeded")
        self._inner_on_success(outcome, **kwargs)

    def _note(self, action: str, reason: str | None = None) -> None:
        fates.note(self.task.app, Context(self.request_dict), action, reason=reason)
