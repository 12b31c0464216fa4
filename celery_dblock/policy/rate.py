"""``lock_rate``: a sliding window of starts, in a bounded number of buckets. All rounding is to the strict side."""

from collections.abc import Sequence

from celery_dblock.policy.model import Attempt, Wait
from celery_dblock.policy.record import LockRecord, Window
from celery_dblock.util.units import MILLISECOND, Rate

_BUCKETS = 50
_MOST_WINDOWS = 4


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | None:
    left = next_start(record.windows, attempt.limits.rate) - now if attempt.limits.rate else 0
    return Wait("rate", None, left, left) if left > 0 else None


def next_start(windows: Sequence[Window], rate: Rate) -> int:
    """Return the earliest time at which the rate allows one more start."""
    counted = 0
    for latest, starts in reversed(_buckets(windows, rate)):
        counted += starts
        if counted >= rate.starts:
            return latest + _window_length(rate.period)
    return 0


def starts_left(windows: Sequence[Window], now: int, rate: Rate) -> int:
    """Return how many starts the rate allows now."""
    since = now - _window_length(rate.period)
    return rate.starts - sum(starts for latest, starts in _buckets(windows, rate) if latest > since)


def count_start(record: LockRecord, now: int, rate: Rate | None) -> None:
    """Count a start in the windows of all the tasks that share the lock, but extend the life only of its own."""
    windows = record.windows
    if rate:
        own = Window(now + _window_length(rate.period), rate.starts, rate.period, _buckets(windows, rate))
        windows = [*(window for window in windows if window.period != rate.period), own][-_MOST_WINDOWS:]
    if windows:
        record.windows = [window._replace(buckets=_with_start(window, now)) for window in windows]


def spacing(rate: Rate) -> int:
    """Return the shortest gap between starts that the window allows for ever."""
    return (_window_length(rate.period) + rate.period // _BUCKETS) // rate.starts


def _window_length(period: int) -> int:
    """A start counts for a little more than the period, since the time from a decision to the task's body varies."""
    return period + min(period // _BUCKETS, 100 * MILLISECOND) + 1


def _buckets(windows: Sequence[Window], rate: Rate) -> list[list[int]]:
    """If the key has no window for this period yet, start from the window whose period is nearest."""
    return min(windows, key=lambda window: abs(window.period - rate.period)).buckets if windows else []


def _with_start(window: Window, now: int) -> list[list[int]]:
    """Starts are put together only where there may be too many to keep, since that makes them count for longer."""
    length = _window_length(window.period)
    width = max(window.period // _BUCKETS, 1) if max(window.starts, len(window.buckets)) > _BUCKETS else 1
    buckets: list[list[int]] = []
    for latest, starts in [*window.buckets, [now, 1]]:
        if buckets and buckets[-1][0] // width == latest // width:
            buckets[-1] = [latest, buckets[-1][1] + starts]
        elif latest + length > now:
            buckets.append([latest, starts])
    return buckets
