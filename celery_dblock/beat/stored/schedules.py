"""A stored entry's schedule: how users give it, how it is kept in JSON, and which slots it has across changes."""

import bisect
import math
import re
from collections.abc import Sequence
from datetime import date, datetime, timedelta, tzinfo
from typing import Any

from celery import schedules

from celery_dblock.beat import cron_text
from celery_dblock.beat.slots import MOST_SLOTS, Clocked, Interval, Timetable, UserWritten, timetable_of
from celery_dblock.util.times import DATE_OR_TIMESTAMP, is_like_a_date, parse_time
from celery_dblock.util.units import LONGEST, measure, parse_duration, to_datetime

Stored = list[Any]
"""One of ["every", microseconds], ["cron", text], ["solar", event, latitude, longitude] and ["at", time]."""

_START_OF_CRON = r"\s*([@*]|\d[\d,/-]*\s[\s\S]{0,1000}\*|\d[\d,/-]*\s+[\d,/-])"


def parse(given: Any, zone: tzinfo, is_zone_given: bool) -> Stored:
    """Convert what a user has given. A ValueError says what is wrong with it."""
    if isinstance(given, date) or (isinstance(given, str) and is_like_a_date(given)):
        # Such a value could as well be from now() as from utcnow().
        if isinstance(given, datetime) and not (given.tzinfo or is_zone_given):
            raise ValueError("it has no time zone: give an aware datetime, or a timezone")
        return ["at", parse_time(given, zone)]
    if isinstance(given, schedules.BaseSchedule):
        return _of_celerys(given, zone)
    if not math.isnan(length := measure(given)):
        if length <= LONGEST and re.fullmatch(DATE_OR_TIMESTAMP, str(given).strip()):
            raise ValueError("it could be seconds or a time: add a unit, or give a time such as 2030-01-31")
        return ["every", parse_duration(given)]
    if isinstance(given, str) and re.match(_START_OF_CRON, given):
        return ["cron", cron_text.parse(given)]
    raise ValueError('give a duration such as "10m", cron text such as "0 9 * * mon-fri", or a time for one run')


def _of_celerys(given: Any, zone: tzinfo) -> Stored:
    if isinstance(timetable := timetable_of(given, zone), UserWritten):
        raise ValueError("a schedule with code of your own cannot be stored: put it in beat_schedule")
    if isinstance(given, schedules.crontab):
        return ["cron", cron_text.spell(given)]
    if isinstance(given, schedules.solar):
        return ["solar", given.event, float(given.lat), float(given.lon)]
    if isinstance(timetable, Clocked):
        return ["at", timetable.at]
    if not isinstance(timetable, Interval):
        raise ValueError('an interval with relative=True cannot be stored: give cron text, such as "0 * * * *"')
    return ["every", parse_duration(given.run_every)]


def load(stored: Stored, zone: tzinfo) -> tuple[Any, Timetable]:
    """Return Celery's own schedule, which is for monitors to read and is None for one run, and the timetable."""
    schedule: Any
    match stored:
        case ["at", moment]:
            return None, Clocked(to_datetime(moment))
        case ["every", period]:
            schedule = schedules.schedule(timedelta(microseconds=period))
        case ["cron", text]:
            schedule = cron_text.to_crontab(text)
        case ["solar", event, latitude, longitude]:
            schedule = schedules.solar(event, latitude, longitude)
        case _:
            raise ValueError("its kind of schedule is unknown: upgrade celery-dblock on this host")
    schedule.tz = zone
    return schedule, timetable_of(schedule, zone)


class Edited(Timetable):
    """The slots that a recurring schedule has had since it was saved, after those that earlier schedules left unsent.

    So the ledger needs to know nothing of changes: whenever one lands, no slot comes twice, and none goes missing.
    """

    def __init__(self, current: Timetable, since: int, grid: int, owed: Sequence[int]) -> None:
        self.current, self.grid, self.definition = current, grid, current.definition
        self._since, self._owed = since, owed

    def next_after(self, last: int) -> int | None:
        if (index := bisect.bisect_right(self._owed, last)) < len(self._owed):
            return self._owed[index]
        return self.current.next_after(self._start(last))

    def due(self, last: int, now: int) -> tuple[Sequence[int], int]:
        owed = [slot for slot in self._owed if last < slot <= now]
        slots, count = self.current.due(self._start(last), now)
        return [*owed, *slots][-MOST_SLOTS:], len(owed) + count

    def _start(self, last: int) -> int:
        last = max(last, self._since)
        return last - (last - self.grid) % self.current.period if isinstance(self.current, Interval) else last
