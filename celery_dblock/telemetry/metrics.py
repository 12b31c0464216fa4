"""Feeds OpenTelemetry instruments from the signals. None is labelled by key, since there can be any number of keys."""

import functools
from collections.abc import Callable

from celery.utils.dispatch import Signal

from celery_dblock import signals


@functools.cache
def listen() -> None:
    """Start measuring, if OpenTelemetry is installed."""
    try:
        from opentelemetry.metrics import get_meter
    except ImportError:
        return
    meter = get_meter("celery_dblock")
    decisions = meter.create_counter("dblock.decisions", "{call}", "Calls admitted, dropped and deferred")
    hold_time = meter.create_histogram("dblock.hold.duration", "s", "How long a lock was held")
    lost_leases = meter.create_counter("dblock.leases.lost", "{lease}", "Leases lost while running")
    latency = meter.create_histogram("dblock.store.duration", "s", "One store operation, with its retries")
    failures = meter.create_counter("dblock.store.failures", "{operation}", "Store operations that were given up")
    lateness = meter.create_histogram("dblock.slot.lateness", "s", "From a slot to its message")
    missed = meter.create_counter("dblock.slots.missed", "{slot}", "Slots that were skipped")

    def task(sender: object) -> dict[str, str]:
        return {"task": getattr(sender, "name", "")}

    def decided(decision: str, sender: object, reason: str = "free", **_: object) -> None:
        decisions.add(1, {**task(sender), "decision": decision, "reason": reason})

    receivers: dict[Signal, Callable[..., None]] = {
        signals.lock_acquired: lambda **call: decided("admitted", **call),
        signals.task_dropped: lambda **call: decided("dropped", **call),
        signals.task_deferred: lambda **call: decided("deferred", **call),
        signals.lock_released: lambda sender, held, **_: hold_time.record(held, task(sender)),
        signals.lock_lost: lambda sender, **_: lost_leases.add(1, task(sender)),
        signals.store_answered: lambda seconds, **_: latency.record(seconds),
        signals.store_failed: lambda **_: failures.add(1),
        signals.slot_sent: lambda **sent: lateness.record(sent["lateness"], {"takeover": sent["takeover"]}),
        signals.slot_missed: lambda count, reason, **_: missed.add(count, {"reason": reason}),
    }
    for signal, receiver in receivers.items():
        signal.connect(receiver, weak=False)
