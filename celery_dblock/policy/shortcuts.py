"""Says when a lock is simple enough for the store to apply the rules itself. See `stores.edits`.

That is a semaphore, a large rate or both, with nobody waiting. tests/contract/test_edits.py holds the store's edits
equal to the rules.
"""

from celery_dblock.policy import rate
from celery_dblock.policy.model import WAKES_LANES, Attempt
from celery_dblock.policy.record import KEEP_EXPIRED_LEASE, LockRecord, Mark
from celery_dblock.util.units import DAY, MINUTE, SECOND, Rate

_PLAIN_PARTS = {"holders", "windows", "origins", "endings", "ousted", "adjustments"}
"""The last three mean nothing to a plain start, or to the renewal or release of a holder that is on record."""

_LONGEST_OPENING = 10 * SECOND
"""Only a swap removes what has expired."""

_KEEP_OLDER_WORKER = 10 * MINUTE
_LARGEST_RATE, _LONGEST_PERIOD = 10**14, 3650 * DAY


def is_plain(attempt: Attempt) -> bool:
    """Whether only the number of holders and one rate can refuse this call, on a record that has a summary."""
    limits = attempt.limits
    return (
        limits.concurrency != 1
        and limits.weight == 1
        and (limits.rate is None or (limits.cost > 0 and not limits.other_rates and _is_plain_rate(*limits.rate)))
        and not (limits.interval or limits.debounce or limits.done_for or limits.pause or limits.closed_by)
        and attempt.counts_as_start
        and not (attempt.is_repeat or attempt.leaves_trace or attempt.is_broadcast)
    )


def note_older_worker(record: LockRecord, now: int) -> None:
    """A worker of the first release can only swap, and would lose every race against edits. Keep them off for it."""
    if any(not holder.owner.endswith(WAKES_LANES) for holder in record.live_holders(now)):
        record.older_worker = Mark(now + _KEEP_OLDER_WORKER, "")


def summarize(record: LockRecord, now: int) -> list[int] | None:
    """Return the fields of a `stores.edits.Summary`, or None if the record is not fit for edits."""
    holders, windows = record.holders, record.windows
    if not _PLAIN_PARTS.issuperset(name for name, part in vars(record).items() if part) or not (holders or windows):
        return None
    if len(windows) > 1 or any(holder.limit == 1 for holder in holders):
        return None
    until = now + _LONGEST_OPENING
    first_lapse = min([until, *(holder.expires for holder in holders)])
    until = min(until, first_lapse + KEEP_EXPIRED_LEASE)
    if not windows:
        return [until, first_lapse, len(holders)]
    expires, starts, period, buckets = windows[0]
    if not (buckets and _is_plain_rate(starts, period)):
        return None
    counted = starts - rate.starts_left(windows, now, Rate(starts, period))
    return [min(until, expires), first_lapse, len(holders), starts, period, counted, *buckets[-1]]


def _is_plain_rate(starts: int, period: int) -> bool:
    """A small rate has a bucket for each start, and is never busy. A huge one has too many digits."""
    return rate.BUCKETS < starts < _LARGEST_RATE and period <= _LONGEST_PERIOD
