"""Finds the instants at which a crontab matches. Clock changes are treated as Debian's cron treats them."""

import bisect
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, datetime, timedelta, tzinfo

from celery_dblock.errors import ConfigurationError
from celery_dblock.util.units import SECOND, to_datetime, to_moment

# The 29th of February on a given weekday can be 40 years away.
_LONGEST_SEARCH = 41 * 366


@dataclass(frozen=True)
class Cron:
    minutes: tuple[int, ...]
    hours: tuple[int, ...]
    weekdays: tuple[int, ...]
    """Sunday is 0. As in Celery, a date must match both this and `days`."""
    days: tuple[int, ...]
    months: tuple[int, ...]
    fixed_time: bool
    """True unless the minute or the hour starts with "*". A fixed time runs once across a clock change."""
    zone: tzinfo

    def next_after(self, moment: int) -> int:
        found, last_day = None, date.max
        # A clock change can move an instant past midnight, so look at the days on either side too.
        for day in self._matching_days(to_datetime(moment).astimezone(self.zone).date() - timedelta(days=1)):
            if day > last_day:
                break
            instants = _instants(self, day)
            if (index := bisect.bisect_right(instants, moment)) < len(instants):
                found = min(found or instants[index], instants[index])
                last_day = min(last_day, day + timedelta(days=1))
        if found is None:
            raise ConfigurationError("its crontab matches no date and time that exists")
        return found

    def _matching_days(self, first: date) -> Iterator[date]:
        for offset in range(_LONGEST_SEARCH):
            day = first + timedelta(days=offset)
            if day.month in self.months and day.day in self.days and day.isoweekday() % 7 in self.weekdays:
                yield day


@functools.lru_cache(maxsize=1024)
def _instants(cron: Cron, day: date) -> tuple[int, ...]:
    found = set()
    for hour in cron.hours:
        for minute in cron.minutes:
            local = datetime(day.year, day.month, day.day, hour, minute, tzinfo=cron.zone)
            first, second = to_moment(local), to_moment(local.replace(fold=1))
            if first <= second:
                found.update([first] if cron.fixed_time else [first, second])
            elif cron.fixed_time:
                found.add(_end_of_gap(second, first, cron.zone))
    return tuple(sorted(found))


def _end_of_gap(before: int, after: int, zone: tzinfo) -> int:
    """Return the instant between the two at which the clock jumped forward."""
    seconds = range(before, after + 1, SECOND)
    offset = to_datetime(after).astimezone(zone).utcoffset()
    first = bisect.bisect_left(seconds, True, key=lambda at: to_datetime(at).astimezone(zone).utcoffset() == offset)
    return seconds[first]
