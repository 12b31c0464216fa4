"""Words the signals as log lines. Each record has an ``action`` attribute, and the signal's arguments as others."""

import logging
import math
import time
from datetime import datetime
from typing import Any

from celery_dblock import signals
from celery_dblock.util.text import printable

logger = logging.getLogger("celery_dblock")

_REMIND_EVERY = 60.0
_reminded: dict[str, float] = {}

_REASONS = {
    "held": "the lock is held",
    "interval": "the interval has not passed",
    "rate": "the rate is used up",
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
    return _REASONS[reason] + (f" (task {holder})" if holder else "")


def log(level: int, action: str, message: str, **fields: Any) -> None:
    if logger.isEnabledFor(level):
        fields.pop("signal", None)
        logger.log(level, "%s", printable(message), extra={"action": action, **fields})


def remind(topic: str, level: int, action: str, message: str, **fields: Any) -> None:
    """Log lasting trouble when it begins, and then once a minute."""
    if time.monotonic() - _reminded.get(topic, -math.inf) >= _REMIND_EVERY:
        _reminded[topic] = time.monotonic()
        log(level, action, message, **fields)


def resolve(topic: str, action: str, message: str, **fields: Any) -> None:
    """Log the end of trouble that `remind` reported."""
    if _reminded.pop(topic, None) is not None:
        log(logging.INFO, action, message, **fields)


def listen() -> None:
    signals.lock_lost.connect(_lost)
    signals.task_dropped.connect(_dropped)
    signals.task_deferred.connect(_deferred)
    signals.slot_sent.connect(_slot_sent)
    signals.slot_missed.connect(_slot_missed)
    signals.store_failed.connect(_store_failed)
    signals.store_recovered.connect(_store_recovered)
    # These two come with every run, and cost nothing for as long as nobody listens.
    if logger.isEnabledFor(logging.DEBUG):
        signals.lock_acquired.connect(_acquired)
        signals.lock_released.connect(_released)


def _about_call(level: int, action: str, sender: Any, fields: dict[str, Any], what: str) -> None:
    task = getattr(sender, "name", None)
    log(level, action, f"{task or 'lock'}[{fields['task_id'] or '-'}] {what}", task=task, **fields)


def _acquired(sender: Any, **fields: Any) -> None:
    _about_call(logging.DEBUG, "acquired", sender, fields, f"acquired {fields['key']} with token {fields['token']}")


def _released(sender: Any, **fields: Any) -> None:
    _about_call(logging.DEBUG, "released", sender, fields, f"released {fields['key']} after {fields['held']:.3f} s")


def _lost(sender: Any, **fields: Any) -> None:
    _about_call(logging.WARNING, "lost", sender, fields, f"lost its lease on {fields['key']}; another run may overlap")


def _dropped(sender: Any, **fields: Any) -> None:
    why = explain(fields["reason"], fields["holder"])
    _about_call(logging.INFO, "dropped", sender, fields, f"dropped on {fields['key']}: {why}")


def _deferred(sender: Any, **fields: Any) -> None:
    # An outage has its own line, and would otherwise add one for each call and delivery.
    level = logging.DEBUG if fields["reason"] == "store" else logging.INFO
    why = explain(fields["reason"], fields["holder"])
    _about_call(level, "deferred", sender, fields, f"deferred for {fields['delay']:.1f} s on {fields['key']}: {why}")


def _slot_sent(sender: Any, entry: str, slot: datetime, **fields: Any) -> None:
    verb = "Took over and sent" if fields["takeover"] else "Sent"
    message = f"{verb} slot {slot.isoformat()} of {entry} as {fields['task_id']}"
    log(logging.INFO, "slot_sent", message, entry=entry, slot=slot, **fields)


def _slot_missed(sender: Any, entry: str, slot: datetime, **fields: Any) -> None:
    which = "slot" if fields["count"] == 1 else f"{fields['count']} slots up to"
    message = f"Skipped {which} {slot.isoformat()} of {entry}: {_REASONS[fields['reason']]}"
    log(logging.WARNING, "slot_missed", message, entry=entry, slot=slot, **fields)


def _store_failed(store: str, error: Exception, **_: Any) -> None:
    remind(store, logging.WARNING, "store_failed", str(error), store=store, error=error)


def _store_recovered(store: str, **_: Any) -> None:
    resolve(store, "store_recovered", f"The store {store} answers again", store=store)
