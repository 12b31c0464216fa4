"""Reads time zones and ISO 8601 times as people type them."""

import difflib
import functools
import re
from datetime import date, datetime, time, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from dateutil.parser import isoparse

from celery_dblock.util.units import to_moment

DATE_OR_TIMESTAMP = r"2[01]\d\d[01]\d[0-3]\d|\d{10}(\.\d*)?"
"""Digits that could be a number of seconds, but are more likely meant as a time."""

_LONGEST_TEXT = 100
_FIRST_YEAR, _LAST_YEAR = 1000, 8999

zone_named = functools.cache(ZoneInfo)
"""Python itself keeps only the last eight zones, and reads any other from disk again."""


def parse_zone(value: object) -> ZoneInfo:
    """Take a zone's name in any letter case, or a zone that has a name."""
    remedy = 'give the name of a time zone, such as "Europe/Paris" or "UTC"'
    if not isinstance(value, str | tzinfo):
        raise ValueError(remedy)
    spelled, names = re.sub(r"\s*/\s*", "/", str(value)[:_LONGEST_TEXT].strip().lower()), _zone_names()
    if name := names.get("_".join(spelled.split())):
        return zone_named(name)
    if not isinstance(value, str):
        raise ValueError(f"that zone has no name: {remedy}")
    cities = [each for each in names if each.endswith("/" + "_".join(spelled.split()))]
    close = cities or difflib.get_close_matches(spelled, names, n=1, cutoff=0.8)
    raise ValueError(f"there is no such time zone: {f'did you mean {names[close[0]]}?' if close else remedy}")


@functools.cache
def _zone_names() -> dict[str, str]:
    """Leave out "localtime", which is another zone on each host."""
    return {name.lower(): name for name in sorted(available_timezones() - {"localtime"})}


def parse_time(value: object, zone: tzinfo) -> int:
    """Convert a datetime, a date or ISO 8601 text to microseconds since 1970. If it has no zone, `zone` applies."""
    given = _read(value) if isinstance(value, str) else value
    if not isinstance(given, date):
        raise ValueError("give a datetime, or text such as 2030-01-31, 2030-01-31T09:00 or 2030-01-31T09:00Z")
    if not _FIRST_YEAR <= given.year <= _LAST_YEAR:
        raise ValueError(f"give a year from {_FIRST_YEAR} to {_LAST_YEAR}")
    if not isinstance(given, datetime):
        return to_moment(datetime.combine(given, time(), zone))
    if given.tzinfo:
        return to_moment(given)
    first, second = (to_moment(given.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
    # Midnight stands for the start of its day, even if the clocks change then.
    if first != second and given.time() != time():
        raise ValueError(f"the clocks of {zone} {'repeat' if first < second else 'skip'} that time: add an offset")
    return first


def is_like_a_date(text: str) -> bool:
    return re.match(r"\s*(\d{4}[-/.]\d|\d{8}t|\d{1,2}[-/.]\d{1,2}[-/.]\d{4})", text, re.IGNORECASE) is not None


def _read(text: str) -> datetime | None:
    spelled = " ".join(text[: _LONGEST_TEXT + 1].upper().split())
    spelled = re.sub(r" ?(UTC|GMT)$| (?=Z$)", lambda found: "Z" if found[1] else "", spelled)
    spelled = re.sub(r" (?=[+-]\d)", "", spelled).replace(" T", "T").replace("T ", "T")
    if numbers := re.match(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)(?:[T ](\d\d?)(?!\d)|$)", spelled):
        year, month, day, hour = numbers.groups()
        spelled = f"{year}-{month:0>2}-{day:0>2}{f'T{hour:0>2}' if hour else ''}{spelled[numbers.end() :]}"
    try:
        moment: datetime = isoparse(spelled)
    except (OverflowError, ValueError) as error:
        if re.search("out of range|must be in", str(error)):
            raise ValueError(f"there is no such date or time: {error}") from None
        return None
    return moment
