"""Stores an operator's pauses and overrides, tells the lanes of them, and says which are in force."""

from dataclasses import dataclass
from datetime import datetime

from celery import Celery

from celery_dblock.errors import ConfigurationError
from celery_dblock.history import recorder
from celery_dblock.locks import alarms, steering
from celery_dblock.policy import steering as rules
from celery_dblock.policy.model import Limits, parse_concurrency
from celery_dblock.policy.pauses import UNTIL_RESUMED
from celery_dblock.policy.steering import EVERY_KEY, Override, Steering
from celery_dblock.settings import checked
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.util.text import shorten
from celery_dblock.util.units import SECOND, brief, parse_duration, parse_rate, spell_duration, to_datetime
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.needs import as_noted


@dataclass(frozen=True)
class PauseStatus:
    key: str
    """As it was given to `Locks.pause`."""
    since: datetime
    until: datetime | None


@dataclass(frozen=True)
class OverrideStatus:
    key: str
    concurrency: int | None
    rate: str | None
    interval: float | None

    @property
    def limits(self) -> str:
        """What it sets, in words."""
        values = {
            "concurrency": self.concurrency,
            "rate": self.rate,
            "interval": self.interval and f"{self.interval:.15g}s",
        }
        return ", ".join(f"{name} {value}" for name, value in values.items() if value is not None)


def pattern_of(key: object) -> str:
    """Check a key or "NAME:*", and shorten it as a call's key is."""
    if not isinstance(key, str) or not (name := key.removesuffix(EVERY_KEY)):
        raise ConfigurationError(f"The key {brief(key)} is not valid: give it as text, as `dblock list` spells it")
    return shorten(name) + key[len(name) :]


def pause(store: Store, pattern: str, duration: object) -> None:
    length = None if duration is None else checked(f"The duration {brief(duration)}", duration, parse_duration)
    had_one = steering.change(store, rules.pause, pattern, length)
    recorder.note_action(store, "paused", f"for {spell_duration(length)}" if length else None, key=pattern)
    if had_one:
        # The pause that this replaces may have been longer.
        steering.tell_locks(store, pattern)


def resume(store: Store, pattern: str) -> bool:
    was_paused = steering.change(store, rules.resume, pattern)
    if has_ended := steering.tell_locks(store, pattern, ends_back_offs=True) or was_paused:
        recorder.note_action(store, "resumed", key=pattern)
    return has_ended


def parse_override(concurrency: object, rate: object, interval: object) -> Override:
    if concurrency is None and rate is None and interval is None:
        raise ConfigurationError("The override changes nothing: give a concurrency, a rate or an interval, or clear it")
    return Override(
        checked(f"concurrency={brief(concurrency)}", concurrency, lambda value: parse_concurrency(value, least=0)),
        None if rate is None else checked(f"rate={brief(rate)}", rate, parse_rate),
        None if interval is None else checked(f"interval={brief(interval)}", interval, parse_duration),
    )


def override(store: Store, pattern: str, new: Override | None) -> bool:
    before, _ = steering.read(store)
    had_one = steering.change(store, rules.override, pattern, new)
    if new:
        recorder.note_action(store, "overridden", _status_of_override(pattern, new).limits, key=pattern)
    elif had_one:
        recorder.note_action(store, "override_cleared", key=pattern)
    steering.tell_locks(store, pattern)
    # A lock lists only a few of the lanes for which it has no room at all, and no ordered one that waits for a run.
    for first in (backlog.first for backlog in census.of_pattern(Calls(store), pattern)):
        at_each_key = needs.at_each_key if (needs := as_noted(first, Limits())) else []
        if first.lane.is_ordered or any(before.applied_to(key, limits).closed_by for key, limits in at_each_key):
            alarms.ring(store, first.route, first.lane.name)
    return had_one


def in_force_at(app: Celery, key: str) -> tuple[PauseStatus | None, OverrideStatus | None]:
    return _status(*steering.read(store_for(app)), pattern_of(key))


def in_force_under(app: Celery, prefix: str) -> list[PauseStatus | OverrideStatus]:
    """Return the pauses and overrides that were set for keys that start with `prefix`."""
    current, now = steering.read(store_for(app))
    own = [Steering({"pauses": {pattern: each}}) for pattern, each in current.live_pauses(now).items()]
    own += [Steering({"overrides": {pattern: each}}) for pattern, each in current.overrides.items()]
    found = (status for each in own for status in _status(each, now, next(iter(each.pauses or each.overrides))))
    return sorted((status for status in found if status and status.key.startswith(prefix)), key=lambda each: each.key)


def narrower_than(app: Celery, pattern: str) -> list[PauseStatus | OverrideStatus]:
    """Return the pauses and overrides of the keys that "NAME:*" covers. A single key has none."""
    found = in_force_under(app, pattern.removesuffix(EVERY_KEY)) if pattern.endswith(EVERY_KEY) else []
    return [each for each in found if each.key != pattern and rules.covers(pattern, each.key)]


def _status(current: Steering, now: int, key: str) -> tuple[PauseStatus | None, OverrideStatus | None]:
    paused = overridden = None
    if (found := current.pause_of(key)) and (left := found[1].expires - now) > 0:
        until = to_datetime(found[1].expires) if left < UNTIL_RESUMED else None
        paused = PauseStatus(found[0], to_datetime(found[1].since), until)
    if chosen := current.override_of(key):
        overridden = _status_of_override(*chosen)
    return paused, overridden


def _status_of_override(pattern: str, override: Override) -> OverrideStatus:
    concurrency, rate, interval = override
    spelled = f"{rate.starts}/{rate.period / SECOND:.15g}s" if rate else None
    return OverrideStatus(pattern, concurrency, spelled, interval and interval / SECOND)
