"""The pauses and overrides that operators have set. One record has them all, so that a process can keep a copy.

Each is for a *pattern*: one key, or "NAME:*" for a name and all of its keys.
"""

from typing import Any, NamedTuple

from celery_dblock.policy.model import Limits
from celery_dblock.policy.rate import with_override
from celery_dblock.policy.record import Pause
from celery_dblock.util.units import LONGEST, Rate

EVERY_KEY = ":*"


class Override(NamedTuple):
    """What is None follows the code."""

    concurrency: int | None
    rate: Rate | None
    interval: int | None

    @classmethod
    def of(cls, stored: Any) -> "Override":
        concurrency, rate, interval = stored[:3]
        return cls(concurrency, rate and Rate(*rate), interval)


def patterns_for(key: str) -> list[str]:
    """Return the patterns that cover a key, the narrowest first. A name may have colons too."""
    parts = key.removesuffix(EVERY_KEY).split(":")
    wide = [":".join(parts[:count]) + EVERY_KEY for count in range(len(parts), 0, -1)]
    return wide if key.endswith(EVERY_KEY) else [key, *wide]


def covers(pattern: str, key: str) -> bool:
    return pattern in patterns_for(key)


class Steering:
    """The decoded record. Making one costs the same however much it has."""

    def __init__(self, data: dict[str, Any], now: int = 0) -> None:
        self.pauses: dict[str, Any] = data.get("pauses", {})
        self.overrides: dict[str, Any] = data.get("overrides", {})
        self._data = data

    def encode(self, now: int) -> tuple[dict[str, Any], int]:
        data = {**self._data, "pauses": self.live_pauses(now), "overrides": self.overrides}
        data = {name: part for name, part in data.items() if part}
        return data, now + LONGEST if data else 0

    def live_pauses(self, now: int) -> dict[str, Any]:
        return {pattern: pause for pattern, pause in self.pauses.items() if pause[0] > now}

    def pause_of(self, key: str) -> tuple[str, Pause] | None:
        """Return the pause that lasts longest, which may be over, and its pattern."""
        pauses = [
            (pattern, Pause(*self.pauses[pattern][:2])) for pattern in patterns_for(key) if pattern in self.pauses
        ]
        return max(pauses, key=lambda each: each[1], default=None)

    def override_of(self, key: str) -> tuple[str, Override] | None:
        """Return the override with the narrowest pattern, and that pattern."""
        pattern = next((pattern for pattern in patterns_for(key) if pattern in self.overrides), None)
        return None if pattern is None else (pattern, Override.of(self.overrides[pattern]))

    def applied_to(self, key: str, limits: Limits) -> Limits:
        """Return the limits that are in force at a key, given those in the code."""
        if pause := self.pause_of(key):
            limits = limits._replace(pause=pause[1])
        if override := self.override_of(key):
            limits = _overridden(limits, override[1])
        return limits


def pause(steering: Steering, now: int, pattern: str, length: int | None) -> bool:
    """Set the pause of exactly this pattern, and return whether it had one."""
    had_one = pattern in steering.pauses
    steering.pauses = {**steering.pauses, pattern: Pause(now + (length or LONGEST), now)}
    return had_one


def resume(steering: Steering, now: int, pattern: str) -> bool:
    """End the pauses that a pattern covers, and return whether there were any."""
    before = steering.live_pauses(now)
    steering.pauses = {each: pause for each, pause in before.items() if not covers(pattern, each)}
    return steering.pauses != before


def override(steering: Steering, now: int, pattern: str, new: Override | None) -> bool:
    """Set or clear the override of exactly this pattern, and return whether it had one."""
    had_one = pattern in steering.overrides
    others = {each: old for each, old in steering.overrides.items() if each != pattern}
    steering.overrides = others if new is None else {**others, pattern: new}
    return had_one


def _overridden(limits: Limits, override: Override) -> Limits:
    rates = with_override(limits.rates, override.rate)
    return limits._replace(
        concurrency=limits.concurrency if override.concurrency is None else override.concurrency,
        rate=rates[0] if rates else None,
        other_rates=tuple(rates[1:]),
        interval=override.interval or limits.interval,
        own=limits.own and _overridden(limits.own, override),
    )
