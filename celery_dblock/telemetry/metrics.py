"""Feeds OpenTelemetry instruments from the signals. None is labelled by key, since there can be any number of keys."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterable

from celery.utils.dispatch import Signal

from celery_dblock import signals
from celery_dblock.errors import StoreUnavailable

Backlogs = Callable[[], Iterable[tuple[str, int, float]]]
"""Lists the lanes, each as its queue, its number of calls, and for how many seconds the first has waited."""

_watched: dict[Backlogs, int] = {}
"""With the process that watches, since a pool's children inherit this."""


def watch_backlogs(backlogs: Backlogs) -> None:
    _watched[backlogs] = os.getpid()


def stop_watching(backlogs: Backlogs) -> None:
    _watched.pop(backlogs, None)


def _by_queue(column: int, combine: Callable[[float, float], float]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for backlogs in [each for each, pid in _watched.copy().items() if pid == os.getpid()][:1]:
        with contextlib.suppress(StoreUnavailable):
            for queue, *figures in backlogs():
                totals[queue] = combine(totals.get(queue, 0), figures[column])
    return totals


@functools.cache
def listen() -> None:
    """Start measuring, if OpenTelemetry is installed."""
    try:
        from opentelemetry.metrics import Observation, get_meter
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

    def gauge(name: str, unit: str, about: str, column: int, combine: Callable[[float, float], float]) -> None:
        def observe(_: object) -> list[Observation]:
            return [Observation(total, {"queue": queue}) for queue, total in _by_queue(column, combine).items()]

        meter.create_observable_gauge(name, [observe], unit, about)

    gauge("dblock.waiting", "{call}", "Calls that are parked", 0, operator.add)
    gauge("dblock.waiting.oldest", "s", "How long the oldest parked call has waited", 1, max)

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
