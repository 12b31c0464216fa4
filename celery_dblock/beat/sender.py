"""Publishes slots through the scheduler's own methods, and tells a broker that is down from an unsendable message."""

import contextlib
import copy
import logging
import math
import struct
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from amqp.exceptions import FrameSyntaxError
from celery.beat import BeatLazyFunc, SchedulingError
from kombu.exceptions import ContentDisallowed, EncodeError, SerializerNotInstalled

from celery_dblock.beat import headers
from celery_dblock.beat.entries import OPTIONS, Entry
from celery_dblock.errors import DblockError
from celery_dblock.telemetry import logs
from celery_dblock.util import broker
from celery_dblock.util.units import to_datetime

_RECONNECT_EVERY = 1.0
_BAD_VALUES = (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error, DblockError)
_CANNOT_ENCODE = (ContentDisallowed, EncodeError, FrameSyntaxError, SerializerNotInstalled)


class Unsendable(Exception):
    """The entry's message cannot be built, so there is no point in trying again."""


@dataclass
class Outcome:
    """What became of the calls to ``apply_async`` for one slot. Celery's ``apply_entry`` only logs their errors."""

    task_id: str
    is_sent: bool = False
    error: BaseException | None = None

    def watch(self, apply_async: Callable[..., Any], message: Any, /, **kwargs: Any) -> Any:
        """Call Celery's ``apply_async``, and note how it ends."""
        if not self.is_sent:
            # Only the first call has the slot's token for its id, since a subclass may send several for one slot.
            message = _copy(message)
            message.options = {"task_id": self.task_id, **message.options}
        try:
            result = apply_async(message, **kwargs)
        except Exception as error:
            self.fail(error)
            raise
        self.is_sent, self.task_id = True, str(getattr(result, "id", self.task_id))
        return result

    def fail(self, error: Exception) -> None:
        self.error = (error.__context__ or error) if isinstance(error, SchedulingError) else error


class Sender:
    def __init__(self, scheduler: Any) -> None:
        self.outcome: Outcome | None = None
        """Set while a slot is being sent."""
        self._scheduler = scheduler
        self._producer: Any = None
        self._failed_at = -math.inf

    def is_ready(self) -> bool:
        """Connect if need be, and return whether there is a connection. Without one, no slot should be claimed."""
        if self._producer is None and time.monotonic() - self._failed_at >= _RECONNECT_EVERY:
            try:
                self._producer = self._scheduler.producer
            except Exception as error:
                self.close()
                self._failed_at = time.monotonic()
                _report_outage(error)
        return self._producer is not None

    def send(self, entry: Entry, slot: int, token: str) -> str | None:
        """Publish a slot, and return its task id.

        Returns None if the slot should be tried again, and "" if a subclass has dealt with it in some other way.
        """
        if not self.is_ready():
            return None
        try:
            message = _message_for(entry, slot, token)
            # A reserved entry goes back into the schedule, which must not undo a removal or a replacement.
            if self._scheduler.schedule.get(entry.name) is entry.message:
                entry.message = self._scheduler.reserve(entry.message)
        except Exception as error:
            raise Unsendable(repr(error)) from error
        with self._watching(Outcome(token)) as outcome:
            # Sentry's wrapper of this method needs the producer as a keyword.
            self._scheduler.apply_entry(message, producer=self._producer)
        if outcome.is_sent:
            logs.log_recovery("broker", "broker_recovered", "The broker takes messages again")
            return outcome.task_id
        if outcome.error is None:
            return ""
        if isinstance(outcome.error, _BAD_VALUES + _CANNOT_ENCODE):
            raise Unsendable(repr(outcome.error)) from outcome.error
        self.close()
        _report_outage(outcome.error)
        return None

    def close(self) -> None:
        """Drop the connection, so that the scheduler makes a new one when it is next asked for its producer."""
        cached, producer, self._producer = vars(self._scheduler), self._producer, None
        cached.pop("producer", None)
        connection = cached.pop("connection", None)
        with contextlib.suppress(Exception):
            (connection or producer.connection).collect(socket_timeout=1)

    @contextlib.contextmanager
    def _watching(self, outcome: Outcome) -> Iterator[Outcome]:
        """Watch a subclass's ``apply_async`` too, since it may publish or raise without calling ours."""
        attributes, apply_async = vars(self._scheduler), self._scheduler.apply_async
        was_patched = "apply_async" in attributes

        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                result = apply_async(*args, **kwargs)
            except Exception as error:
                outcome.fail(error)
                raise
            if hasattr(result, "id"):
                outcome.is_sent, outcome.task_id = True, str(result.id)
            return result

        self.outcome, attributes["apply_async"] = outcome, watched
        try:
            yield outcome
        except Exception as error:
            outcome.fail(error)
        finally:
            self.outcome, attributes["apply_async"] = None, apply_async
            if not was_patched:
                del attributes["apply_async"]


def message_with(entry: Entry, ours: Mapping[str, object]) -> Any:
    """Copy Celery's entry for one call. Celery and Sentry write into its headers, which no later call may inherit."""
    message = _copy(entry.message)
    # Evaluated later, a lazy argument that fails to reach some server would look like a broker that is down.
    message.args = [_evaluated(value) for value in message.args or ()]
    message.kwargs = {name: _evaluated(value) for name, value in message.kwargs.items()}
    options = {name: value for name, value in message.options.items() if name not in (*OPTIONS, "producer")}
    given = {name: copy.copy(value) for name, value in (options.get("headers") or {}).items()}
    message.options = {**options, "headers": {**given, headers.ENTRY: entry.name, **ours}}
    return message


def _message_for(entry: Entry, slot: int, token: str) -> Any:
    ours: dict[str, object] = {"celery_beat_task": True, headers.SLOT: to_datetime(slot).isoformat()}
    if not entry.every_replica:
        ours[headers.TOKEN] = token
    if entry.catchup == "all":
        ours[headers.CATCHUP] = "all"
    message = message_with(entry, ours)
    # Celery's own retry could deliver one token twice, and both would run. The ledger retries with a new token.
    message.options = {"timeout": broker.CONFIRM_TIMEOUT, **message.options, "retry": False}
    return message


def _copy(message: Any) -> Any:
    """``copy.copy`` would lose the entry's app, and the attributes of a subclass."""
    duplicate = object.__new__(type(message))
    vars(duplicate).update(vars(message))
    return duplicate


def _evaluated(value: object) -> object:
    return value() if isinstance(value, BeatLazyFunc) else value


def _report_outage(error: BaseException) -> None:
    message = f"Beat cannot publish, and will keep trying: {error!r}"
    logs.log_trouble("broker", logging.WARNING, "broker_failed", message)
