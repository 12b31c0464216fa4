"""Publishes slots, and tells a broker that is down from a message that can never be sent."""

import contextlib
import logging
import math
import struct
import time
from typing import Any

from amqp.exceptions import FrameSyntaxError
from celery import Celery
from celery.beat import BeatLazyFunc
from kombu.exceptions import ContentDisallowed, EncodeError, SerializerNotInstalled

from celery_dblock.beat import headers
from celery_dblock.beat.entries import OPTIONS, Entry
from celery_dblock.errors import DblockError
from celery_dblock.telemetry import logs
from celery_dblock.util.broker import confirming_connection
from celery_dblock.util.units import to_datetime

_RECONNECT_EVERY = 1.0
_BAD_VALUES = (AttributeError, LookupError, OverflowError, TypeError, ValueError, struct.error, DblockError)
_CANNOT_ENCODE = (ContentDisallowed, EncodeError, FrameSyntaxError, SerializerNotInstalled)


class Unsendable(Exception):
    """The entry's message cannot be built, so there is no point in trying again."""


class Sender:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self._producer: Any = None
        self._failed_at = -math.inf

    def is_ready(self) -> bool:
        """Connect if need be, and return whether there is a connection. Without one, no slot should be claimed."""
        if self._producer is None and time.monotonic() - self._failed_at >= _RECONNECT_EVERY:
            connection = confirming_connection(self._app)
            try:
                connection.ensure_connection(max_retries=0)
                self._producer = self._app.amqp.Producer(connection.default_channel, auto_declare=False)
            except Exception as error:
                connection.collect()
                self._failed_at = time.monotonic()
                _report_outage(error)
        return self._producer is not None

    def send(self, entry: Entry, slot: int, token: str) -> str | None:
        """Publish a slot, and return its task id. Returns None if the slot should be tried again."""
        if not self.is_ready():
            return None
        message = entry.message
        try:
            args = [_evaluated(value) for value in message.args or ()]
            kwargs = {name: _evaluated(value) for name, value in message.kwargs.items()}
            options = self._options(entry, slot, token)
        except Exception as error:
            raise Unsendable(repr(error)) from error
        try:
            if task := self._app.tasks.get(message.task):
                task.apply_async(args, kwargs, **options)  # type: ignore[arg-type]
            else:
                self._app.send_task(message.task, args, kwargs, **options)
        except _BAD_VALUES + _CANNOT_ENCODE as error:
            raise Unsendable(repr(error)) from error
        except Exception as error:
            self.close()
            _report_outage(error)
            return None
        logs.log_recovery("broker", "broker_recovered", "The broker takes messages again")
        return str(options["task_id"])

    def close(self) -> None:
        if (producer := self._producer) is not None:
            self._producer = None
            with contextlib.suppress(Exception):
                producer.connection.collect(socket_timeout=1)

    def _options(self, entry: Entry, slot: int, token: str) -> dict[str, Any]:
        options = {name: value for name, value in entry.message.options.items() if name not in OPTIONS}
        ours: dict[str, object] = {"celery_beat_task": True, headers.SLOT: to_datetime(slot).isoformat()}
        if not entry.every_replica:
            ours |= {headers.ENTRY: entry.name, headers.TOKEN: token}
        if entry.catchup == "all":
            ours[headers.CATCHUP] = "all"
        # Celery's own retry could deliver one token twice, and both would run. The ledger retries with a new token.
        fixed = {"headers": {**(options.get("headers") or {}), **ours}, "producer": self._producer, "retry": False}
        return {"task_id": token, **options, **fixed}


def _evaluated(value: object) -> object:
    return value() if isinstance(value, BeatLazyFunc) else value


def _report_outage(error: Exception) -> None:
    message = f"Beat cannot publish, and will keep trying: {error!r}"
    logs.log_trouble("broker", logging.WARNING, "broker_failed", message)
