"""How templates spell text, times and numbers."""

from datetime import datetime, timezone, tzinfo

from flask import Flask
from markupsafe import Markup, escape

from celery_dblock.control.history import why
from celery_dblock.telemetry.logs import REASONS
from celery_dblock.util.text import printable, sentence
from celery_dblock.util.units import DAY, HOUR, MINUTE, SECOND, spell_duration


def install(dashboard: Flask) -> None:
    dashboard.jinja_options = {"finalize": _visible, "trim_blocks": True, "lstrip_blocks": True}
    filters = (as_typed, clock, counted, from_now, sentence, why)
    dashboard.jinja_env.filters |= {function.__name__: function for function in filters}
    dashboard.jinja_env.filters |= {"duration": spell_duration, "number": "{:,}".format, "reason": REASONS.get}


def _visible(value: object) -> object:
    """Escaping stops markup. This also stops control characters from hiding or reordering the text around them."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value


def as_typed(text: str) -> Markup:
    """In a form's field, line ends and the like must stay what they are."""
    return escape(text.encode(errors="replace").decode())


def clock(moment: datetime, zone: tzinfo | None = None) -> str:
    return moment.astimezone(zone or timezone.utc).strftime("%Y-%m-%d %H:%M:%S %Z")


def from_now(moment: datetime) -> str:
    """Return text such as "in 1h30m" or "5s ago", with two units at most."""
    seconds = round((moment - datetime.now(timezone.utc)).total_seconds())
    length = abs(seconds) * SECOND
    length -= length % (HOUR if length >= DAY else MINUTE if length >= HOUR else SECOND)
    return f"in {spell_duration(length)}" if seconds > 0 else f"{spell_duration(length)} ago" if seconds else "now"


def counted(count: int, one: str, several: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else several or f'{one}s'}"
