"""The main process's part in a call that waits: it acts on what the task's process says, and settles parked calls."""

import threading
import time
from datetime import datetime, timezone
from functools import partial
from typing import Any

from billiard.einfo import ExceptionInfo, ExceptionWithTraceback  # type: ignore[attr-defined]
from celery.exceptions import Ignore, Terminated
from celery.worker import state
from celery.worker.request import Request
from kombu.asynchronous import get_event_loop

from celery_dblock.beat.headers import TOKEN
from celery_dblock.tasks.delivery import Delivery, Event, Hold, Park, Stay, with_delivery
from celery_dblock.tasks.destination import delayed_key
from celery_dblock.tasks.wrapping import locking_class
from celery_dblock.worker.dispatched import DispatchedMessage
from celery_dblock.worker.intake import source
from celery_dblock.worker.parker import Refused


def error_in(exc_info: ExceptionInfo) -> BaseException:
    """An error is wrapped, unless it has come from a child. A ``Retry`` has an ``exc`` too, which is its cause."""
    error: Any = exc_info.exception
    unwrapped: BaseException = error.exc if isinstance(error, ExceptionWithTraceback) else error
    return unwrapped


class WaitingRequest(Request):
    """Without ``acks_late``, Celery acknowledges a message before its call is admitted. So a parked call is only taken
    to be over once its request is.
    """

    has_child = False
    """Whether the pool runs tasks in child processes. In a green pool, ``worker_pid`` names a greenlet."""
    delivery: Delivery | None = None
    _dispatched: DispatchedMessage | None = None

    def __init__(self, message: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(message, DispatchedMessage):
            self._dispatched = message
            kwargs["on_ack"] = lambda *_: message.ack() if self.task.acks_late else None
            kwargs["on_reject"] = message.reject_log_error
            # The class that Celery makes of this one has an ``on_success`` that calls no parent's.
            self._celerys_on_success, self.on_success = self.on_success, self._on_success_of_parked_call  # type: ignore[method-assign, assignment]
        super().__init__(message, *args, **kwargs)
        came = source.get()
        if came and (self._dispatched or locking_class(self.task) or TOKEN in self.request_dict):
            self._intake, self._came_by, self._received_at = came.intake, came.intake.connection, time.monotonic()
            self.delivery, info = came.intake.delivery_of(message, came.queue), self.request_dict["delivery_info"]
            if str(info["routing_key"]).endswith(delayed_key(came.queue)):
                # A retry goes where its message came from, and that routing key is only good for a deferral.
                info.update(exchange="", routing_key=came.queue)
            self.request_dict["delivery_info"] = with_delivery(info, self.delivery)

    def park(self, park: Park) -> None:
        if self.delivery and self._intake.dispatcher:
            self._intake.dispatcher.park(Refused(self, self.delivery, park, self._received_at, self._came_by))

    def acknowledge_parked(self) -> None:
        if self._dispatched:
            self._dispatched.ack()
        elif self._came_by == self._intake.connection:
            self._intake.acknowledge(self)

    def announce(self, event: Event) -> None:
        """Celery 5.5 loses an event that a pool's thread sends while the event loop is publishing others."""
        send = partial(self.send_event, event.kind, **event.fields)
        if (loop := get_event_loop()) and threading.current_thread() is not threading.main_thread():
            loop.call_soon(send)
        else:
            send()

    def on_accepted(self, *args: Any, **kwargs: Any) -> None:
        if self._dispatched:
            self._dispatched.start()
        super().on_accepted(*args, **kwargs)

    def on_failure(self, exc_info: ExceptionInfo, send_failed_event: bool = True, return_ok: bool = False) -> None:
        error = error_in(exc_info)
        answer = error.args[0] if isinstance(error, Ignore) and error.args else None
        if isinstance(answer, Park):
            state.task_ready(self)
            return self.park(answer)
        if isinstance(answer, Stay) and self._dispatched:
            self._dispatched.stay(answer)
        elif isinstance(answer, Hold) and self.delivery:
            self.announce(answer.event)
            self._intake.hold(self, self.delivery.queue, answer)
        try:
            return super().on_failure(exc_info, send_failed_event, return_ok)
        finally:
            self._note_end(is_cut_short=isinstance(error, Terminated))

    def on_timeout(self, soft: bool, timeout: float) -> None:
        """A green pool reports a hard time limit only here. With children, `on_failure` follows."""
        try:
            super().on_timeout(soft, timeout)
        finally:
            if not (soft or self.has_child):
                self._note_end(is_cut_short=False)

    def revoked(self) -> bool:
        """A parked call may have been offered to another worker too, so only the store can say if it can be ended."""
        if not (self._dispatched and self._intake.dispatcher):
            return bool(super().revoked())
        has_expired = self.expires is not None and self.expires < datetime.now(timezone.utc)
        if is_revoked := has_expired or self.id in state.revoked:
            state.task_ready(self)
            self._dispatched.withdraw("expired" if has_expired else "revoked", self._intake.dispatcher.end)
        elif is_revoked := super().revoked():
            self._dispatched.ack()
        return is_revoked

    def terminate(self, *args: Any, **kwargs: Any) -> None:
        super().terminate(*args, **kwargs)
        if self._dispatched and self.time_start:
            self._dispatched.ack()

    def cancel(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().cancel(*args, **kwargs)
        finally:
            self._note_end(is_cut_short=True)

    def _on_success_of_parked_call(self, outcome: Any, **kwargs: Any) -> None:
        """Celery also brings a failure in this way, if the task's process has reported it."""
        self._celerys_on_success(outcome, **kwargs)
        if not outcome[0]:
            self._note_end(is_cut_short=False)

    def _note_end(self, is_cut_short: bool) -> None:
        """This settles a parked call that Celery has neither acknowledged late nor rejected."""
        if self._dispatched and is_cut_short:
            self._dispatched.cut_short()
        elif self._dispatched:
            self._dispatched.ack()
