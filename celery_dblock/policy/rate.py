"""``lock_rate``: a sliding window of starts, in a bounded number of buckets. All rounding is to the strict side."""

from collections.abc import Sequence

from celery_dblock.policy.model import Attempt, Limits, Wait
from celery_dblock.policy.record import LockRecord, Window
from celery_dblock.util.units import MILLISECOND, Rate

BUCKETS = 50
_MOST_WINDOWS = 9
"""A task's own rate and those of all its shared limits may have one key."""


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | None:
    left = time_to_afford(record, now, attempt.limits, attempt.limits.cost)
    return Wait("rate", None, left, left) if left > 0 else None


def time_to_afford(record: LockRecord, now: int, limits: Limits, cost: int) -> int:
    """Return how long it is until all the rates allow a cost."""
    return max([now, *(next_start(record.windows, rate, cost) for rate in limits.rates)]) - now if cost else 0


def next_start(windows: Sequence[Window], rate: Rate, cost: int = 1) -> int:
    """Return the earliest time at which the rate allows one more start of that cost."""
    counted = cost
    for latest, starts in reversed(_buckets(windows, rate)):
        counted += starts
        if counted > rate.starts:
            return latest + window_length(rate.period)
    return 0


def starts_left(windows: Sequence[Window], now: int, rate: Rate) -> int:
    """Return how many starts the rate allows now."""
    since = now - window_length(rate.period)
    return rate.starts - sum(starts for latest, starts in _buckets(windows, rate) if latest > since)


def count_start(record: LockRecord, now: int, rates: Sequence[Rate], cost: int) -> None:
    """Count a start in the windows of all the tasks that share the lock, but extend the life only of its own."""
    windows = record.windows
    for rate in rates:
        own = Window(now + window_length(rate.period), rate.starts, rate.period, _buckets(record.windows, rate))
        windows = [*(window for window in windows if window.period != rate.period), own][-_MOST_WINDOWS:]
    if windows and cost:
        record.windows = [window._replace(buckets=_with_start(window, now, cost)) for window in windows]


def refund(record: LockRecord, now: int, charged_at: int, amount: int) -> None:
    """Take back some of what was counted at a time, from each window that it is still in."""
    record.windows = [
        window._replace(buckets=_without(window, charged_at, amount))
        if charged_at + window_length(window.period) > now
        else window
        for window in record.windows
    ]


def with_override(rates: Sequence[Rate], new: Rate | None) -> list[Rate]:
    """Put a rate in the place of the one whose period is nearest. Slowing a key down must not lift its daily cap."""
    if new is None:
        return list(rates)
    return [new, *sorted(rates, key=lambda rate: max(rate.period / new.period, new.period / rate.period))[1:]]


def latest_windows(record: LockRecord) -> list[Window]:
    """Return the windows of the call that started last."""
    counted_at = [window.expires - window_length(window.period) for window in record.windows]
    return [window for window, at in zip(record.windows, counted_at, strict=True) if at == counted_at[-1]]


def spacing(rate: Rate) -> int:
    """Return the shortest gap between starts that the window allows for ever."""
    return (window_length(rate.period) + rate.period // BUCKETS) // rate.starts


def window_length(period: int) -> int:
    """A start counts for a little more than the period, since the time from a decision to the task's body varies."""
    return period + min(period // BUCKETS, 100 * MILLISECOND) + 1


def bucket_width(period: int) -> int:
    return max(period // BUCKETS, 1)


def _buckets(windows: Sequence[Window], rate: Rate) -> list[list[int]]:
    """If the key has no window for this period yet, start from the window whose period is nearest."""
    return min(windows, key=lambda window: abs(window.period - rate.period)).buckets if windows else []


def _with_start(window: Window, now: int, cost: int) -> list[list[int]]:
    """Starts are put together only where there may be too many to keep, since that makes them count for longer."""
    length = window_length(window.period)
    width = bucket_width(window.period) if max(window.starts, len(window.buckets)) > BUCKETS else 1
    buckets: list[list[int]] = []
    for latest, starts in [*window.buckets, [now, cost]]:
        if buckets and buckets[-1][0] // width == latest // width:
            buckets[-1] = [latest, buckets[-1][1] + starts]
        elif latest + length > now:
            buckets.append([latest, starts])
    return buckets


def _without(window: Window, charged_at: int, amount: int) -> list[list[int]]:
    """The charge may be gone, as after a reset. Then no later one is touched."""
    buckets, width = window.buckets, bucket_width(window.period)
    for index, (latest, starts) in enumerate(buckets):
        if latest >= charged_at and latest // width == charged_at // width:
            return [*buckets[:index], *([[latest, starts - amount]] if starts > amount else []), *buckets[index + 1 :]]
    return buckets
