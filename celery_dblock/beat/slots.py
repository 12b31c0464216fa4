"""Turns each kind of Celery schedule into a timetable of slots. Times are microseconds by the store's clock."""

import contextlib
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from celery import schedules

from celery_dblock.beat.cron import Cron
from celery_dblock.errors import ConfigurationError
from celery_dblock.util.units import DAY, HOUR, MINUTE, to_datetime, to_moment

MOST_SLOTS = 1000
_LIBRARIES = ("celery.", "django_celery_beat.")
_DECIDING = ("is_due", "remaining_estimate", "remaining_delta")
_COMPUTABLE = ("run_every", "seconds", "minute", "hour", "day_of_week", "day_of_month", "month_of_year")


class Timetable(ABC):
    definition: str
    """Equal for timetables that have the same slots."""

    @abstractmethod
    def next_after(self, last: int) -> int | None:
        """Return the first slot after `last`, if there is one."""

    def due(self, last: int, now: int) -> tuple[Sequence[int], int]:
        """Return the latest thousand slots after `last` and up to `now`, and how many there are in all."""
        slots: deque[int] = deque(maxlen=MOST_SLOTS)
        count, slot = 0, self.next_after(last)
        while slot is not None and slot <= now:
            slots.append(slot)
            count, slot = count + 1, self.next_after(slot)
        return list(slots), count

    def resume_after(self, last_run: int, now: int) -> int:
        """Return the time to go on from after a run at `last_run`, so that one slot at most is overdue."""
        # Look back a little at first, since a frequent schedule has millions of slots since a run of long ago.
        for span in (HOUR, 2 * DAY, 40 * DAY, now):
            if slots := self.due(max(last_run, now - span), now)[0]:
                return slots[-1] - 1
        return last_run


class Interval(Timetable):
    def __init__(self, period: int) -> None:
        self.period = period
        self.definition = f"every {period}"

    def next_after(self, last: int) -> int:
        return last + self.period

    def due(self, last: int, now: int) -> tuple[Sequence[int], int]:
        slots = range(last + self.period, now + 1, self.period)
        return slots[-MOST_SLOTS:], len(slots)

    def resume_after(self, last_run: int, now: int) -> int:
        if last_run + self.period > now:
            return last_run
        # Keep the grid if its latest slot has only just passed. Otherwise the second run would follow too soon.
        lateness = (now - last_run) % self.period
        return now - self.period - (lateness if lateness < MINUTE else 0)


class RelativeInterval(Timetable):
    """An interval whose slots are rounded down to the whole day, hour or minute."""

    def __init__(self, period: int, zone: tzinfo) -> None:
        self._period, self._zone = period, zone
        self.definition = f"about every {period} {zone}"

    def next_after(self, last: int) -> int:
        if self._period >= DAY:
            local = to_datetime(last).astimezone(self._zone) + timedelta(microseconds=self._period)
            slot = to_moment(local.replace(hour=0, minute=0, second=0, microsecond=0, fold=0))
        else:
            local = to_datetime(last + self._period).astimezone(self._zone)
            slot = to_moment(local.replace(minute=0 if self._period >= HOUR else local.minute, second=0, microsecond=0))
        return slot if slot > last else last + self._period

    def resume_after(self, last_run: int, now: int) -> int:
        return max(last_run, now - self._period)


class Crontab(Timetable):
    def __init__(self, schedule: Any, zone: tzinfo) -> None:
        fields = (schedule.minute, schedule.hour, schedule.day_of_week, schedule.day_of_month, schedule.month_of_year)
        minutes, hours, weekdays, days, months = (tuple(sorted(field)) for field in fields)
        # At a clock change, cron treats "*/30" and "0,30" differently. A crontab's pickle has the fields as typed.
        fixed_time = not any(str(typed).startswith("*") for typed in schedules.crontab.__reduce__(schedule)[1][:2])
        self._cron = Cron(minutes, hours, weekdays, days, months, fixed_time, zone)
        self.definition = f"cron {minutes} {hours} {weekdays} {days} {months} {fixed_time} {zone}"

    def next_after(self, last: int) -> int:
        return self._cron.next_after(last)


class Solar(Timetable):
    def __init__(self, schedule: Any) -> None:
        self._schedule = schedule
        self.definition = f"solar {schedule.event} {schedule.lat} {schedule.lon}"

    def next_after(self, last: int) -> int | None:
        ephem, find = self._schedule.ephem, getattr(self._schedule.cal, self._schedule.method)
        options = {"use_center": True} if self._schedule.use_center else {}
        # The result varies a little with where the search starts, so start a minute late, or one event comes twice.
        for start in range(last + MINUTE, last + 370 * DAY, DAY // 2):
            with contextlib.suppress(ephem.CircumpolarError):
                event = find(ephem.Sun(), start=ephem.Date(to_datetime(start).replace(tzinfo=None)), **options)
                return to_moment(event.datetime().replace(microsecond=0, tzinfo=timezone.utc))
        return None


class Clocked(Timetable):
    def __init__(self, at: datetime) -> None:
        self.at = to_moment(at)
        self.definition = f"at {self.at}"

    def next_after(self, last: int) -> int | None:
        return self.at if last < self.at else None


class UserWritten(Timetable):
    """A user's own code can only say whether it is due now, so no slot is known ahead. See `asking`."""

    def __init__(self, definition: str) -> None:
        self.definition = definition

    def next_after(self, last: int) -> None:
        return None


def overrides(instance: object, *names: str) -> bool:
    """Return whether an object has any of these attributes from a class that a user wrote."""
    owners = (next((kind for kind in type(instance).__mro__ if name in vars(kind)), None) for name in names)
    return any(not owner.__module__.startswith(_LIBRARIES) for owner in owners if owner)


def zone_of(schedule: Any, app_zone: tzinfo) -> tzinfo:
    """Return the zone of a schedule's own clock, if it has one, or else the app's."""
    is_stock = hasattr(schedule, "is_due") and not overrides(schedule, *_DECIDING)
    zone = (is_stock and _has_own_clock(schedule) and schedule.now().tzinfo) or app_zone
    # Given to datetime(), a pytz zone would use one offset all year.
    return ZoneInfo(name) if (name := getattr(zone, "zone", None)) else zone


def timetable_of(schedule: Any, app_zone: tzinfo, zone: tzinfo | None = None) -> Timetable:
    """`zone` is the entry's, if it has one of its own."""
    if not hasattr(schedule, "is_due"):
        raise ConfigurationError(f"its schedule is {schedule!r}: give seconds, a timedelta, a crontab or the like")
    # A subclass that changes when it is due is user-written, whatever it inherits from.
    if overrides(schedule, *_DECIDING):
        return UserWritten(f"{type(schedule).__module__}.{type(schedule).__qualname__}")
    timetable = _stock_timetable(schedule, zone or zone_of(schedule, app_zone))
    # A period or a field that is computed may be different each time that Celery reads it.
    if overrides(schedule, *_COMPUTABLE) or "is_due" in vars(schedule) or _has_own_zone(schedule, app_zone):
        return UserWritten(timetable.definition)
    return timetable


def _has_own_zone(schedule: Any, zone: tzinfo) -> bool:
    """Whether a crontab has a ``tz`` of its own, but no clock that shows it. Celery must then say when it is due."""
    if _has_own_clock(schedule) or not isinstance(schedule, schedules.crontab):
        return False
    return overrides(schedule, "tz", "to_local") or str(vars(schedule).get("tz", zone)) != str(zone)


def _has_own_clock(schedule: Any) -> bool:
    return bool(getattr(schedule, "nowfun", None)) or overrides(schedule, "now")


def _stock_timetable(schedule: Any, zone: tzinfo) -> Timetable:
    if isinstance(schedule, schedules.crontab):
        return Crontab(schedule, zone)
    if isinstance(schedule, schedules.solar):
        return Solar(schedule)
    if hasattr(schedule, "clocked_time"):
        return Clocked(schedule.clocked_time)
    period = schedule.run_every // timedelta(microseconds=1)
    if period <= 0:
        raise ConfigurationError("its interval is not above zero")
    return RelativeInterval(period, zone) if schedule.relative and period >= MINUTE else Interval(period)
