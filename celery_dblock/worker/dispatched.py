"""A parked call while this worker has it. To Celery it is a message, whose broker happens to be the store."""

import contextlib
import json
import time
from collections.abc import Callable
from typing import Any

from kombu import Message

from celery_dblock.stores.items import STORE_ERRORS
from celery_dblock.tasks import ending, headers
from celery_dblock.tasks.delivery import Delivery, Stay
from celery_dblock.tasks.ordering import Place
from celery_dblock.util import jitter
from celery_dblock.util.threads import Job, heartbeat
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, State


class DispatchedMessage(Message):
    """It is settled once. `on_settled` gets it then, with what must still be written to the store."""

    is_reserved = is_started = is_forgotten = is_settled = is_rejected = has_stayed = False
    is_throttled = False
    """Celery is keeping it back for its task's ``rate_limit``."""

    def __init__(
        self,
        calls: Calls,
        call: Call,
        raw: RawMessage,
        accept: set[str] | None,
        on_settled: Callable[["DispatchedMessage", Job], None],
    ) -> None:
        own = {headers.NOTES: json.dumps(call.notes or {})}
        own |= {headers.PLACE: Place(call.lane, call.place).header} if call.lane.is_ordered else {}
        super().__init__(**raw.with_headers(own).for_kombu(call.is_redelivered), accept=accept)
        self.call, self.raw = call, raw
        self.delivery = Delivery(call.queue, raw.content_type, call.route, call=call, offered_at=time.monotonic())
        self._calls, self._on_settled = calls, on_settled
        self._renew_later()

    def ack(self, multiple: bool = False) -> None:
        """The call is over."""
        self._settle(self._finish)

    def reject(self, requeue: bool = False) -> None:
        self.is_rejected = not requeue
        self._settle(lambda: self._hand_back(is_redelivered=True) if requeue else self._finish())

    def stay(self, stay: Stay) -> None:
        """The call has not run."""
        self.has_stayed = True
        self._settle(lambda: self._hand_back(**stay.changes_to(self.call, self._calls.now())))

    def withdraw(self, reason: str, end: Callable[[Call, str], None]) -> None:
        """The call has been revoked or has expired here. It may have started elsewhere, and must then be left alone."""
        self._settle(lambda: end(self.call, reason))

    def cut_short(self) -> None:
        """The run was stopped, and nothing has been said of its message. Do as the end of its lease would."""

        def recover() -> None:
            if (taken := self._find_taken()) and not taken.returns:
                self._finish()
            else:
                self._hand_back(is_redelivered=True)

        self._settle(recover)

    def forget(self) -> None:
        """Celery has most likely dropped the request. If it has not, `start` undoes this."""
        if not (self.is_forgotten or self.is_settled):
            self.is_forgotten = True
            self._on_settled(self, lambda: None)

    def start(self) -> None:
        self.is_started = True
        if self.is_forgotten:
            self._renew_later()

    def ack_log_error(self, *_: Any, **__: Any) -> None:
        self.ack()

    def reject_log_error(self, logger: object, errors: object, requeue: bool = False) -> None:
        self.reject(requeue)

    def _settle(self, write: Job) -> None:
        if not self.is_settled:
            self.is_settled = True
            heartbeat.cancel(self._renew)
            self._on_settled(self, write)

    def _find_taken(self) -> Call | None:
        """Return the call as it is stored now, if it has been taken under this offer."""
        found = self._calls.find(self.call.lane, self.call.place)
        return found if found and found.state is State.TAKEN and found.owner == self.call.owner else None

    def _finish(self) -> None:
        ending.unpin_marks(self._calls, self.call)
        self._calls.finish([self.call])

    def _hand_back(self, **changes: object) -> None:
        self._calls.hand_back(self.call, str(self.call.owner), **changes)

    def _renew_later(self, has_failed: bool = False) -> None:
        usual = self.call.ttl / SECOND / 3
        heartbeat.schedule(
            self._renew, time.monotonic() + (jitter.around(min(usual / 4, 0.5)) if has_failed else usual)
        )

    def _renew(self) -> None:
        """The lease begins when the task's process takes the call. Until then there is only an offer, which lapses."""
        is_taken = has_failed = True
        with contextlib.suppress(*STORE_ERRORS):
            if taken := self._find_taken():
                has_failed = not self._calls.change(taken, taken._replace(owned_at=self._calls.now(), doubted_at=0))
            else:
                is_taken = has_failed = False
        if not self.is_settled and (is_taken or self.is_started or not self.is_forgotten):
            self._renew_later(has_failed)
