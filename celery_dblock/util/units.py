"""Reads durations and rates as people type them. Records keep time in whole microseconds, and so does this module."""

import math
import re
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

MILLISECOND = 1_000
SECOND = 1_000 * MILLISECOND
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
LONGEST = 100 * 365 * DAY
"""The longest duration. It keeps every stored time exact in Redis's Lua, whose only numbers are doubles."""

Duration = float | timedelta | str

_LONGEST_TEXT = 200
"""No duration or rate needs more characters, and reading far more would be slow."""
_MOST_STARTS = 2**63
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
_UNITS = {
    spelling: length
    for length, spellings in {
        MILLISECOND: "ms msec msecs millisecond milliseconds",
        SECOND: "s sec secs second seconds",
        MINUTE: "m min mins minute minutes",
        HOUR: "h hr hrs hour hours",
        DAY: "d day days",
        7 * DAY: "w wk week weeks",
    }.items()
    for spelling in spellings.split()
}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = rf"({_NUMBER})\s*([a-z]+)\s*"
_ISO_8601 = rf"p((?:{_NUMBER}[wd])*)(?:t((?:{_NUMBER}[hms])+))?"


class Rate(NamedTuple):
    starts: int
    period: int


def parse_duration(value: object, least: int = 1) -> int:
    """Convert seconds, a timedelta or text to microseconds. For anything else, a ValueError says what to give."""
    if math.isnan(length := measure(value)):
        raise ValueError('give a number of seconds, a timedelta, or text such as "10m" or "1h30m"')
    if length < least:
        raise ValueError(f"give at least {least / SECOND:g} s" if least > 1 else "give a duration above zero")
    if length > LONGEST:
        raise ValueError("give at most 100 years")
    return round(length)


def measure(value: object) -> float:
    """Return a duration in microseconds, whatever its size and sign, or NaN for what is no duration."""
    if isinstance(value, timedelta):
        return value.total_seconds() * SECOND
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return to_float(value) * SECOND
    return _spelled_duration(_short_text(value)) if isinstance(value, str) else math.nan


def spell_duration(length: int) -> str:
    """Return text such as "1h30m", which `parse_duration` reads back."""
    words = []
    for unit, size in {"d": DAY, "h": HOUR, "m": MINUTE}.items():
        count, length = divmod(length, size)
        words += [f"{count}{unit}"] if count else []
    return "".join(words) + (f"{Decimal(length) / SECOND:f}s" if length or not words else "")


def to_float(value: Any) -> float:
    """Convert as ``float`` does, but give infinity for a number that is too large, and NaN for what is no number."""
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError):
        return math.nan


def _short_text(value: object) -> str:
    """Return a value as text in lower case, or "" if that is too long to be a duration or a rate."""
    try:
        text = str(value).strip().lower()
    except ValueError:
        return ""  # Python refuses to print a number with thousands of digits.
    return text if len(text) <= _LONGEST_TEXT else ""


def _spelled_duration(text: str) -> float:
    if re.fullmatch(_NUMBER, text):
        return float(text) * SECOND
    if iso := re.fullmatch(_ISO_8601, text.replace(" ", "")):
        text = iso[1] + (iso[2] or "")
    terms = re.findall(_TERM, text) if re.fullmatch(f"(?:{_TERM})+", text) else []
    return sum(float(number) * _UNITS.get(unit, math.nan) for number, unit in terms) if terms else math.nan


def parse_rate(value: object) -> Rate:
    """Read "100/m", "1 per hour" or "5/10m". As in Celery, a bare number means so many a second."""
    remedy = 'give a count above zero and a period, such as "100/m", "1 per hour" or "5/10m"'
    match = re.fullmatch(rf"({_NUMBER})\s*(?:(?:/|per)\s*(.+))?", _short_text(value))
    if not match or not (starts := Fraction(match[1])):
        raise ValueError(remedy)
    spelled = match[2] or "s"
    try:
        period = _UNITS.get(spelled) or parse_duration(spelled)
    except ValueError:
        raise ValueError(remedy) from None
    # Scale a fraction to whole starts: "0.5/s" is one in two seconds, and "2.5/s" is two in 0.8 s.
    whole = max(1, math.floor(starts))
    if whole > _MOST_STARTS:
        raise ValueError("give a smaller count, or None for no limit")
    if (scaled := math.ceil(period * whole / starts)) > LONGEST:
        raise ValueError("give at least one start in 100 years")
    return Rate(whole, scaled)


def to_datetime(moment: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment)


def to_moment(aware: datetime) -> int:
    """Convert to microseconds since 1970."""
    return (aware - _EPOCH) // timedelta(microseconds=1)


def brief(value: object) -> str:
    """Return a value's ``repr`` for an error message, which must neither fail nor be long, whatever the value."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "<a huge number>"
    try:
        text = repr(value[: _LONGEST_TEXT + 1] if isinstance(value, str | bytes) else value)
    except Exception:
        return f"<{type(value).__name__}>"
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}..."
