"""A sliding window of starts in a fixed number of buckets. Every rounding errs on the strict side."""

from celery_dblock.locks.state import Window
from celery_dblock.units import MILLISECOND, Rate

_BUCKETS = 50


def _reach(period: int) -> int:
    """How long a start counts. The margin is for the varying time from a decision to the task's first line."""
    return period + min(period // _BUCKETS, 100 * MILLISECOND) + 1


def next_start(window: Window | None, rate: Rate) -> int:
    """The earliest time at which the rate allows one more start."""
    counted = 0
    for latest, starts in reversed(window.buckets if window else ()):
        counted += starts
        if counted >= rate.starts:
            return latest + _reach(rate.period)
    return 0


def with_start(window: Window | None, rate: Rate, now: int) -> Window:
    # Tasks that share a lock may differ in their periods, and the longest needs the most history.
    if window and window.period > rate.period:
        rate = Rate(window.starts, window.period)
    reach, width = _reach(rate.period), max(rate.period // _BUCKETS, 1)
    buckets: list[list[int]] = []
    for latest, starts in [*(window.buckets if window else ()), [now, 1]]:
        if buckets and buckets[-1][0] // width == latest // width:
            buckets[-1] = [latest, buckets[-1][1] + starts]
        elif latest + reach > now:
            buckets.append([latest, starts])
    return Window(now + reach, rate.starts, rate.period, buckets)


def spacing(rate: Rate) -> int:
    """The gap between starts that the window can keep up for ever."""
    return (_reach(rate.period) + rate.period // _BUCKETS) // rate.starts
