"""A sliding window of starts in a fixed number of buckets. Every rounding errs on the strict side."""

from collections.abc import Sequence

from celery_dblock.locks.state import Window
from celery_dblock.util.units import MILLISECOND, Rate

_BUCKETS = 50
_MOST_WINDOWS = 4


def _reach(period: int) -> int:
    """How long a start counts. The margin is for the varying time from a decision to the task's first line."""
    return period + min(period // _BUCKETS, 100 * MILLISECOND) + 1


def next_start(windows: Sequence[Window], rate: Rate) -> int:
    """The earliest time at which the rate allows one more start."""
    counted = 0
    for latest, starts in reversed(_history(windows, rate)):
        counted += starts
        if counted >= rate.starts:
            return latest + _reach(rate.period)
    return 0


def with_start(windows: Sequence[Window], rate: Rate | None, now: int) -> list[Window]:
    """A start counts in every window, but keeps only its own alive."""
    if rate:
        own = Window(now + _reach(rate.period), rate.starts, rate.period, _history(windows, rate))
        windows = [*(window for window in windows if window.period != rate.period), own][-_MOST_WINDOWS:]
    return [window._replace(buckets=_add(window.buckets, window.period, now)) for window in windows]


def _history(windows: Sequence[Window], rate: Rate) -> list[list[int]]:
    """A period that is new to the key starts from what the nearest one knows."""
    return min(windows, key=lambda window: abs(window.period - rate.period)).buckets if windows else []


def _add(history: list[list[int]], period: int, now: int) -> list[list[int]]:
    reach, width = _reach(period), max(period // _BUCKETS, 1)
    buckets: list[list[int]] = []
    for latest, starts in [*history, [now, 1]]:
        if buckets and buckets[-1][0] // width == latest // width:
            buckets[-1] = [latest, buckets[-1][1] + starts]
        elif latest + reach > now:
            buckets.append([latest, starts])
    return buckets


def spacing(rate: Rate) -> int:
    """The gap between starts that the window can keep up for ever."""
    return (_reach(rate.period) + rate.period // _BUCKETS) // rate.starts
