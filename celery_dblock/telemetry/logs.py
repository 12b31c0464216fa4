"""Writes a log line for each signal. The record has an ``action`` attribute, and one for each of its arguments."""

import logging
import math
import time
from datetime import datetime
from typing import Any

from celery_dblock import signals
from celery_dblock.errors import Contended
from celery_dblock.util.text import printable

logger = logging.getLogger("celery_dblock")

_REPEAT_EVERY = 60.0
_last_logged: dict[str, float] = {}

REASONS = {
    "held": "the lock is held",
    "interval": "the interval has not passed",
    "rate": "the rate is used up",
    "paused": "it is paused",
    "done": "a run has already succeeded",
    "order": "an earlier call comes first",
    "queued": "a call is already queued",
    "coalesced": "another call is waiting to run",
    "debounce": "calls have not paused yet",
    "superseded": "a later call took its place",
    "copy": "the same task id is running",
    "finished": "a copy of this message has already run",
    "slot": "another message for this slot came first",
    "store": "the store is unavailable",
    "catchup": "a later slot is due",
    "late": "it is too late",
    "unsendable": "its message cannot be sent",
    "forgotten": "the store had lost the entry",
}


def explain(reason: str, holder: str | None) -> str:
    """Put the reason for a refusal into words."""
    return REASONS[reason] + (f" (task {holder})" if holder else "")


def log(level: int, action: str, message: str, **fields: Any) -> None:
    if logger.isEnabledFor(level):
        fields.pop("signal", None)
        logger.log(level, "%s", printable(message), extra={"action": action, **fields})


def log_trouble(topic: str, level: int, action: str, message: str, **fields: Any) -> None:
    """Log lasting trouble when it begins, and then once a minute."""
    if time.monotonic() - _last_logged.get(topic, -math.inf) >= _REPEAT_EVERY:
        _last_logged[topic] = time.monotonic()
        log(level, action, message, **fields)


def log_recovery(topic: str, action: str, message: str, **fields: Any) -> None:
    """Log the end of trouble that `log_trouble` reported."""
    if _last_logged.pop(topic, None) is not None:
        log(logging.INFO, action, message, **fields)


def listen() -> None:
    signals.lock_lost.connect(_lost)
    signals.task_dropped.connect(_dropped)
    signals.task_deferred.connect(_deferred)
    signals.slot_sent.connect(_slot_sent)
    signals.slot_missed.connect(_slot_missed)
    signals.store_failed.connect(_store_failed)
    signals.store_recovered.connect(_store_recovered)
    # These two signals come with every run, and are only sent if they have a receiver. So listen only when needed.
    if logger.isEnabledFor(logging.DEBUG):
        signals.lock_acquired.connect(_acquired)
        signals.lock_released.connect(_released)


def _about_call(level: int, action: str, sender: object, fields: dict[str, Any], what: str) -> None:
    task = getattr(sender, "name", None)
    log(level, action, f"{task or 'lock'}[{fields['task_id'] or '-'}] {what}", task=task, **fields)


def _acquired(sender: object, **fields: Any) -> None:
    _about_call(logging.DEBUG, "acquired", sender, fields, f"acquired {fields['key']} with token {fields['token']}")


def _released(sender: object, **fields: Any) -> None:
    _about_call(logging.DEBUG, "released", sender, fields, f"released {fields['key']} after {fields['held']:.3f} s")


def _lost(sender: object, **fields: Any) -> None:
    _about_call(logging.WARNING, "lost", sender, fields, f"lost its lease on {fields['key']}; another run may overlap")


def _dropped(sender: object, **fields: Any) -> None:
    if logger.isEnabledFor(logging.INFO):
        why = explain(fields["reason"], fields["holder"])
        _about_call(logging.INFO, "dropped", sender, fields, f"dropped on {fields['key']}: {why}")


def _deferred(sender: object, **fields: Any) -> None:
    # An outage has its own line, and would otherwise add one for each call and delivery.
    level = logging.DEBUG if fields["reason"] == "store" else logging.INFO
    why = explain(fields["reason"], fields["holder"])
    _about_call(level, "deferred", sender, fields, f"deferred for {fields['delay']:.1f} s on {fields['key']}: {why}")


def _slot_sent(sender: object, entry: str, slot: datetime, **fields: Any) -> None:
    verb = "Took over and sent" if fields["takeover"] else "Sent"
    message = f"{verb} slot {slot.isoformat()} of {entry} as {fields['task_id']}"
    log(logging.INFO, "slot_sent", message, entry=entry, slot=slot, **fields)


def _slot_missed(sender: object, entry: str, slot: datetime, **fields: Any) -> None:
    which = "slot" if fields["count"] == 1 else f"{fields['count']} slots up to"
    message = f"Skipped {which} {slot.isoformat()} of {entry}: {REASONS[fields['reason']]}"
    level = logging.INFO if fields["reason"] == "paused" else logging.WARNING
    log(level, "slot_missed", message, entry=entry, slot=slot, **fields)


def _store_failed(store: str, error: Exception, **_: object) -> None:
    # Crowding has a topic of its own, so that it cannot hide the line about an outage.
    topic = f"crowded {store}" if isinstance(error, Contended) else store
    log_trouble(topic, logging.WARNING, "store_failed", str(error), store=store, error=error)


def _store_recovered(store: str, **_: object) -> None:
    log_recovery(store, "store_recovered", f"The store {store} answers again", store=store)
