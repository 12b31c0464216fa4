"""Counts a lock's recent history into bars. Each action has its own row and scale, so a storm hides nothing."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from celery_dblock.control.history import HistoryLine
from celery_dblock.util.units import DAY, HOUR, MINUTE, SECOND, to_datetime, to_moment

BARS = 48
_STEPS = (10 * SECOND, MINUTE, 5 * MINUTE, 30 * MINUTE, 2 * HOUR, 6 * HOUR, DAY)


@dataclass(frozen=True)
class Chart:
    starts: list[datetime]
    """When each bar begins."""
    width: int
    """How many microseconds a bar covers."""
    rows: dict[str, list[int]]
    """For each action, how many lines or calls each bar stands for."""


def of_lines(lines: Sequence[HistoryLine], now: datetime) -> Chart:
    """The bars are as narrow as they can be while all the lines fit, and begin at round times."""
    first = min(to_moment(line.time) for line in lines)
    last = max(to_moment(now), *(to_moment(line.until or line.time) for line in lines))
    wanted = (last - first) // (BARS - 1) + 1
    step = next((each for each in _STEPS if each >= wanted), (wanted // DAY + 1) * DAY)
    start = (last // step - BARS + 1) * step
    rows: dict[str, list[int]] = defaultdict(lambda: [0] * BARS)
    for line in lines:
        begins, ends = ((to_moment(each) - start) // step for each in (line.time, line.until or line.time))
        # Only the first and the last time of a storm are known, so its calls are spread evenly between them.
        share, left_over = divmod(line.count, ends - begins + 1)
        for index in range(begins, ends + 1):
            rows[line.action][index] += share + (index - begins < left_over)
    return Chart([to_datetime(start + index * step) for index in range(BARS)], step, dict(sorted(rows.items())))
