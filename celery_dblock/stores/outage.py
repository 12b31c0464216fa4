"""Remembers that a store is down, so that calls fail at once while a single probe watches for its return."""

import math
import time
from collections.abc import Callable

from celery_dblock.util import jitter
from celery_dblock.util.threads import Timer, probes

_PROBE_EVERY = 0.5
_WAIT_FOR_PROBE = 0.25
"""A call waits for a probe until that has run for this long. So the first call after the store's return succeeds."""

_KEEP_PROBING = 60.0
"""Probing stops if no call has needed the store for this long."""


class Outage:
    """What this process knows of one store's health. Times are on the monotonic clock.

    `probe` tries the store once. It returns what went wrong, or None if the store is up.
    """

    def __init__(self, timeout: float, probe: Callable[[], str | None]) -> None:
        self.answered_at = -math.inf
        self.cause: str | None = None
        """What went wrong, for as long as the store is known to be down."""
        self._timeout = timeout
        self._probe = probe
        self._failing_since = self._failed_at = self._needed_at = self._probe_began = -math.inf
        self._probes_ended = 0

    def note_answer(self) -> None:
        self.answered_at, self.cause = time.monotonic(), None

    def note_silence(self, since: float, cause: str) -> None:
        """Record that every try has failed since some time. Half of the timeout without an answer is an outage."""
        if self.answered_at > self._failing_since or since > self._failed_at + self._timeout + _PROBE_EVERY:
            self._failing_since = max(since, self.answered_at)
        self._failed_at = time.monotonic()
        if self._failed_at - self._failing_since >= self._timeout / 2:
            self.cause = cause

    def lasting_cause(self, give_up: float) -> str | None:
        """Look again at a store that was down, and return the cause if it still is."""
        if time.monotonic() > self._failed_at + self._timeout + 2 * _PROBE_EVERY:
            # No probe has looked lately, so the store may have been back for a long time.
            self.cause = None
        elif Timer.is_running_a_job():
            self.watch(after=_PROBE_EVERY)
        else:
            ended, until = self._probes_ended, min(self.watch() + _WAIT_FOR_PROBE, give_up)
            while self._probes_ended == ended and time.monotonic() < until:
                time.sleep(0.002)
        return self.cause

    def watch(self, after: float = 0) -> float:
        """Have the probe try the store, unless it is doing so. Returns when that try begins."""
        self._needed_at = now = time.monotonic()
        if now < self._probe_began + self._timeout:
            return self._probe_began
        probes.schedule(self._run_probe, due := max(now, self._failed_at + after))
        return due

    def _run_probe(self) -> None:
        self._probe_began = began = time.monotonic()
        try:
            if (cause := self._probe()) is None:
                self.note_answer()
            elif self.answered_at < began:
                self.note_silence(began, cause)
                if time.monotonic() < self._needed_at + _KEEP_PROBING:
                    probes.schedule(self._run_probe, time.monotonic() + jitter.around(_PROBE_EVERY))
        finally:
            self._probe_began = -math.inf
            self._probes_ended += 1
