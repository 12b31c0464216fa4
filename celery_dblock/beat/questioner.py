"""Asks a user-written schedule whether it is due, in the way that stock beat does.

This happens between visits, and never inside a rule, because a rule may run many times for one update.
"""

import math
import numbers
import time
from datetime import datetime, timezone
from typing import Any

from celery_dblock.beat.asking import Question, Replica, Yes
from celery_dblock.beat.entries import Entry
from celery_dblock.util.units import DAY, LONGEST, SECOND, to_datetime, to_moment

_SHORTEST_WAIT = 0.01
_LONG_AGO = 30 * 365 * DAY


class Questioner:
    """One replica's memory of one entry: when it last ran, when to ask again, and a yes that is not yet claimed."""

    def __init__(self, scheduler: Any, replica: str) -> None:
        self.asks_at = -math.inf
        """On the monotonic clock, so that no step of the store's clock changes the wait."""
        self.yes: Yes | None = None
        self._scheduler = scheduler
        self._replica = replica
        self._slot: int | None = None
        self._last_run_at: int | None = None

    def replica(self) -> Replica:
        return Replica(self._replica, round(max(self.asks_at - time.monotonic(), 0) * SECOND), self.yes)

    def ask_if_time(self, entry: Entry, question: Question, answered: float) -> None:
        """`answered` is the time, on the monotonic clock, at which the store gave the question."""
        message = entry.message
        now = message.default_now()
        # If the store has lost the entry, this replica still knows when it last ran.
        if self._last_run_at is None or question.slot not in (None, self._slot):
            self._last_run_at = _last_run_at(entry, question, _moment(now), time.monotonic() - answered)
            if not (question.is_own and self.asks_at > -math.inf):
                self.asks_at = answered + question.wait / SECOND
        self._slot = question.slot
        if time.monotonic() < self.asks_at:
            return
        last = to_datetime(self._last_run_at)
        message.last_run_at = last.astimezone(now.tzinfo) if now.tzinfo else last.replace(tzinfo=None)
        is_due, seconds = self._scheduler.is_due(message)
        longest = LONGEST / SECOND if is_due else self._scheduler.max_interval
        if not isinstance(seconds, numbers.Number):
            seconds = 0 if is_due else longest
        wait = max(_SHORTEST_WAIT, min(float(seconds), longest))
        self.asks_at = time.monotonic() + wait
        if is_due:
            # A time from before the answer could precede the occurrence that it was for, which would then come twice.
            self.yes = Yes(question.slot, _moment(message.default_now()), round(wait * SECOND))


def _last_run_at(entry: Entry, question: Question, clock: int, delay: float) -> int:
    if entry.is_overdue(question.slot):
        return clock - _LONG_AGO
    if question.slot is None and entry.last_run_at is not None:
        return entry.last_run_at
    return question.last_run_at(clock - round(delay * SECOND))


def _moment(reading: datetime) -> int:
    return to_moment(reading if reading.tzinfo else reading.replace(tzinfo=timezone.utc))
