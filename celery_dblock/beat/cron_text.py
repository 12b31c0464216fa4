"""Reads five-field cron text as people type it. Celery's parser has no 7 for Sunday, and takes "mon" for an hour."""

import calendar
import re
from typing import Any, NamedTuple

from celery.schedules import crontab

_LONGEST_TEXT = 1000
_LEAP_YEAR = 2000
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * sun",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"
_MONTHS = "january february march april may june july august september october november december"


class _Field(NamedTuple):
    label: str
    first: int
    last: int
    names: str = ""


_WEEKDAY = _Field("day of the week", 0, 7, _WEEKDAYS)
_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, _MONTHS),
    _WEEKDAY,
)


def parse(text: str) -> str:
    """Check what a user has typed, and return it in the form that `to_crontab` reads."""
    if len(text) > _LONGEST_TEXT:
        raise ValueError(f"cron text has at most {_LONGEST_TEXT} characters")
    spelled = re.sub(r" ?([,/-]) ?", r"\1", " ".join(text.lower().split()))
    if spelled.startswith("@") and spelled not in _ALIASES:
        raise ValueError(f"give one of {', '.join(_ALIASES)}")
    fields = _ALIASES.get(spelled, spelled).replace("?", "*").split(" ")
    if len(fields) != len(_FIELDS):
        labels = ", ".join(field.label for field in _FIELDS)
        seconds = ' It has no seconds and no year: for seconds, give a duration such as "30s"' * (len(fields) > 5)
        raise ValueError(f"cron text has five fields ({labels}), and this has {len(fields)}.{seconds}".rstrip("."))
    to_crontab(spelled := " ".join(fields))
    if fields[2] not in ("*", "*/1") and fields[4] not in ("*", "*/1"):
        raise ValueError(
            "it restricts both the day of the month and the day of the week. cron would run on either, and Celery "
            "only on both: save one entry for each, or give a crontab() for both"
        )
    return spelled


def to_crontab(text: str) -> crontab:
    typed = text.split(" ")
    minutes, hours, days, months, weekdays = (_values(*pair) for pair in zip(typed, _FIELDS, strict=True))
    if min(days) > max(calendar.monthrange(_LEAP_YEAR, month)[1] for month in months):
        raise ValueError(f"{_MONTHS.split()[min(months) - 1].title()} has no day {min(days)}")
    # At a clock change it matters whether the minute or the hour starts with a star, so those stay text.
    minute, hour = (_keeping_star(spelled, values) for spelled, values in zip(typed, (minutes, hours), strict=False))
    return crontab(minute, hour, {day % 7 for day in weekdays}, days, months)  # type: ignore[arg-type]


def spell(schedule: Any) -> str:
    """Return the text for which `to_crontab` gives the same slots."""
    typed = crontab.__reduce__(schedule)[1]
    sets = (schedule.minute, schedule.hour, schedule.day_of_month, schedule.month_of_year, schedule.day_of_week)
    if not all(sets):
        raise ValueError("one of the crontab's fields is empty, so it matches no time")
    starred = (str(typed[0]).startswith("*"), str(typed[1]).startswith("*"), None, None, None)
    return " ".join(_spell_field(*each) for each in zip(map(sorted, sets), _FIELDS, starred, strict=True))


def _spell_field(values: list[int], field: _Field, has_star: bool | None) -> str:
    """`has_star` is None for a field in which a star makes no difference."""
    every = range(field.first, field.last + (field is not _WEEKDAY))
    if has_star is not False and values == list(every):
        return "*"
    if has_star:
        step = next(step for step in range(2, len(every) + 1) if set(every[::step]) <= set(values))
        return ",".join([f"*/{step}", *(str(value) for value in values if value not in every[::step])])
    is_a_run = len(values) > 2 and values == list(range(values[0], values[-1] + 1))
    return f"{values[0]}-{values[-1]}" if is_a_run else ",".join(map(str, values))


def _keeping_star(spelled: str, values: set[int]) -> str | set[int]:
    """A step that is longer than the field matches only zero, as anything that starts with a star does."""
    return ",".join(["*/60", *map(str, values)]) if spelled.startswith("*") else values


def _values(spelled: str, field: _Field) -> set[int]:
    return {value for part in spelled.split(",") for value in _values_of_part(part, field)}


def _values_of_part(part: str, field: _Field) -> list[int]:
    if not (found := re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/(\d+))?", part, re.ASCII)):
        raise ValueError(f'the {field.label} has {part!r}: give a value, a range or a step, as in "5", "1-5" or "*/5"')
    start, end, step = found.groups()
    top = field.last - (field is _WEEKDAY)
    size = top - field.first + 1
    first = _number(start, field) if start else field.first
    last = _number(end, field) if end else first if start and not step else max(top, first)
    if not 1 <= int(step or 1) <= size:
        remedy = 'for a longer period, give a duration such as "90m"'
        raise ValueError(f"the step of the {field.label} must be from 1 to {size}: {remedy}")
    # As in Celery, a range may go round the end, as "22-2" and "fri-mon" do.
    values = range(first, last + 1) if first <= last else [*range(first, top + 1), *range(field.first, last + 1)]
    return list(values)[:: int(step or 1)]


def _number(word: str, field: _Field) -> int:
    if word.isdigit() and field.first <= int(word) <= field.last:
        return int(word)
    for number, name in enumerate(field.names.split(), field.first):
        if len(word) >= 3 and name.startswith(word):
            return number
    names = f", or a name such as {field.names[:3]}" if field.names else ""
    raise ValueError(f"the {field.label} has {word[:20]}: give a number from {field.first} to {field.last}{names}")
