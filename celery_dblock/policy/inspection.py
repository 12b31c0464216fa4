"""The rules for an operator, who looks at a lock or frees it by hand.

No call is at hand here, so a lock is judged by the limits of the calls that wrote its record.
"""

from collections.abc import Iterator

from celery_dblock.policy import concurrency, lanes, rate
from celery_dblock.policy.model import Refusal
from celery_dblock.policy.record import LockRecord
from celery_dblock.util.units import Rate


def refusals(record: LockRecord, now: int) -> Iterator[Refusal]:
    """Yield each reason for which a new call would be refused now."""
    live = record.live_holders(now)
    if any(holder.limit and len(live) >= holder.limit for holder in live):
        yield Refusal("held", live[0].task_id, min(live).expires - now)
    yield from time_limits(record, now)
    for reason, mark in (*(("queued", mark) for mark in record.queued_marks), ("coalesced", record.pending)):
        if mark:
            yield Refusal(reason, mark.task_id, mark.expires - now)
    if record.burst and record.burst.began and record.burst.due > now:
        yield Refusal("debounce", record.burst.task_id, record.burst.due - now)


def time_limits(record: LockRecord, now: int) -> Iterator[Refusal]:
    """Yield the refusals of the interval and the rate alone."""
    if (start := record.start) and (until := min(start.at + start.interval, start.expires)) > now:
        yield Refusal("interval", start.task_id, until - now)
    for window in record.windows[-1:]:
        if (until := rate.next_start([window], Rate(window.starts, window.period))) > now:
            yield Refusal("rate", None, until - now)


def clear(record: LockRecord, now: int, reset: bool) -> bool:
    """Free a key's holders and marks, and with `reset` its interval and rate too. Returns whether there were any."""
    parts = ["queued", "also_queued", "pending", "overdue", *(["start", "windows", "line"] if reset else [])]
    present = [part for part in parts if getattr(record, part)]
    found = bool(record.live_holders(now) or set(present) - {"line"})
    concurrency.evict(record, now, lambda holder: True)
    for part in present:
        delattr(record, part)
    lanes.begin_turns(record, now, lambda waiter: True)
    return found
