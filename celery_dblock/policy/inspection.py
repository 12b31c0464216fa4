"""The rules for an operator, who looks at a lock or frees it by hand.

No call is at hand here, so a lock is judged by the limits of the calls that wrote its record.
"""

from collections.abc import Iterator
from typing import NamedTuple

from celery_dblock.policy import concurrency, pauses, rate, waiters
from celery_dblock.policy.model import Limits, Refusal
from celery_dblock.policy.record import LockRecord
from celery_dblock.util.units import LONGEST, Rate

UNSTEERED = Limits(concurrency=None)
"""Stands for a key that has no pause and no override."""


class Usage(NamedTuple):
    """How much of one limit is used."""

    limit: str
    """One of "concurrency", "rate" and "interval"."""
    used: int
    most: int | None
    period: int | None = None


def usage(record: LockRecord, now: int, steered: Limits = UNSTEERED) -> Iterator[Usage]:
    live = record.live_holders(now)
    if live or steered.concurrency is not None:
        in_code = min((holder.limit for holder in live if holder.limit), default=None)
        yield Usage("concurrency", len(live), in_code if steered.concurrency is None else steered.concurrency)
    for each in _rates(record, steered):
        yield Usage("rate", each.starts - rate.starts_left(record.windows, now, each), each.starts, each.period)
    if interval := steered.interval or (record.start and record.start.interval):
        yield Usage("interval", int(_end_of_interval(record, steered) > now), 1, interval)


def refusals(record: LockRecord, now: int, steered: Limits = UNSTEERED) -> Iterator[Refusal]:
    """Yield each reason for which a new call would be refused now. `steered` has what an operator has set."""
    if record.done:
        yield Refusal("done", record.done.task_id, record.done.expires - now)
    live = record.live_holders(now)
    caps = [holder.limit for holder in live] if steered.concurrency is None else [steered.concurrency]
    if live and any(cap and len(live) >= cap for cap in caps):
        yield Refusal("held", live[0].task_id, min(live).expires - now)
    elif steered.concurrency == 0:
        yield Refusal("held", None, LONGEST)
    yield from time_limits(record, now, steered)
    for reason, mark in (*(("queued", mark) for mark in record.queued_marks), ("coalesced", record.pending)):
        if mark:
            yield Refusal(reason, mark.task_id, mark.expires - now)
    if record.burst and record.burst.began and record.burst.due > now:
        yield Refusal("debounce", record.burst.task_id, record.burst.due - now)


def time_limits(record: LockRecord, now: int, steered: Limits = UNSTEERED) -> Iterator[Refusal]:
    """Yield the refusals that no release would end: those of a pause, the interval and the rate."""
    if (wait := pauses.check(record, now, steered)) and wait.reason == "paused":
        yield wait
    if record.start and (until := _end_of_interval(record, steered)) > now:
        yield Refusal("interval", record.start.task_id, until - now)
    if (until := max((rate.next_start(record.windows, each) for each in _rates(record, steered)), default=0)) > now:
        yield Refusal("rate", None, until - now)


def _end_of_interval(record: LockRecord, steered: Limits) -> int:
    start = record.start
    return min(start.at + (steered.interval or start.interval), start.expires) if start else 0


def _rates(record: LockRecord, steered: Limits) -> list[Rate]:
    return rate.with_override([Rate(each.starts, each.period) for each in rate.latest_windows(record)], steered.rate)


def clear(record: LockRecord, now: int, reset: bool) -> bool:
    """Free a key's holders and marks, and with `reset` its interval, rate and success. Says if there were any."""
    parts = ["queued", "also_queued", "pending", "overdue", *(["start", "windows", "line", "done"] if reset else [])]
    present = [part for part in parts if getattr(record, part)]
    found = bool(record.live_holders(now) or set(present) - {"line"})
    concurrency.evict(record, now, lambda holder: True)
    for part in present:
        delattr(record, part)
    waiters.call(record, now, record.lanes)
    return found
