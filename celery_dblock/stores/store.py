"""Applies a pure rule to a record, with one retry loop for lost races, deadlocks and dropped connections."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote

from celery_dblock import signals
from celery_dblock.errors import ConfigurationError, Contended, StoreUnavailable
from celery_dblock.settings import Settings
from celery_dblock.stores.base import GRACE, NO_RECORD, Backend, Link, Record
from celery_dblock.stores.contention import Crowds
from celery_dblock.stores.pool import LostRace, Pool
from celery_dblock.util import jitter
from celery_dblock.util.text import json_encoder, to_bytes
from celery_dblock.util.units import MILLISECOND, SECOND

T = TypeVar("T")
Data = dict[str, Any]
Rule = Callable[[Data, int], tuple[T, Data | None, int]]
"""From a record's data and the time to a verdict, the new data (None writes nothing), and when that expires.

A rule may run many times for one update, and may meet its own write, if the reply to that was lost. Its time is the
version that its write gets, so it only grows, per key.
"""

FORMAT = 1
CLOCK_ERROR = 50 * MILLISECOND
"""How far behind the store's clock a rule's time may be, where that was estimated."""

_CLOCK_GRAIN = 2 * MILLISECOND
_REMEMBERED = 128

_encode = json_encoder(sort_keys=False)
_decode = json.JSONDecoder().raw_decode

_CONTENTION = "other writers kept changing the record"


class Store:
    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings
        self.pool = Pool(backend)
        self.was_used = False
        self._prefix = f"{quote(settings.namespace, safe='')}:"
        self._timeout = settings.timeout / SECOND
        self._clock_offset: int | None = None
        self._recent: dict[bytes, Record] = {}
        self._crowds = Crowds()
        self._failing = False
        self._passing_errors: tuple[type[Exception], ...] = (OSError, *backend.errors)

    def update(
        self, key: str, rule: Rule[T], known: Record | None = None, timeout: float | None = None
    ) -> tuple[T, Record]:
        """Apply a rule atomically. `known` is the record as last seen, which saves a read if it still stands."""
        stored_key = to_bytes(self._prefix + key)
        # Only what starts afresh gives way. A release or a renewal has a lease to look after.
        if stored_key in self._crowds and known is None and timeout is None:
            time.sleep(pause := min(self._crowds.pause(stored_key), self._timeout / 10))
            timeout = self._timeout - pause
        if known is None and self.backend.swaps_blind:
            known = self._recent.get(stored_key, NO_RECORD)

        return self.retrying(self._try_update, stored_key, rule, [known] if known else [], timeout=timeout)

    def _try_update(self, link: Link, key: bytes, rule: Rule[T], guesses: list[Record]) -> tuple[T, Record]:
        if guesses and (clock := self.clock()):
            # A guess is good for one try.
            record, guessed = guesses.pop(), True
        else:
            (record, clock), guessed = link.read(key), False
            self._set_clock(clock)
        while True:
            now = max(clock, record.version + 1)
            verdict, data, expires = rule(self._data(key, record, now), now)
            reading = None
            if data is not None:
                new = Record(now, max(expires, now), _encode({"format": FORMAT, **data}) if data else "")
                latest = clock + (CLOCK_ERROR if guessed else GRACE // 2)
                answer = link.swap(key, record.version, new, clock - _CLOCK_GRAIN, latest)
                if isinstance(answer, int):
                    self._set_clock(answer)
                    self._note_write(key, new)
                    return verdict, new
                if not guessed:
                    self._crowds.lost(key)
                    raise LostRace(key)
                reading = answer
            elif not guessed:
                self._crowds.pop(key, None)
                return verdict, record
            (record, clock), guessed = reading or link.read(key), False
            self._set_clock(clock)

    def clock(self) -> int:
        """An estimate of the store's time, or 0 before its first answer."""
        return 0 if self._clock_offset is None else time.monotonic_ns() // 1000 + self._clock_offset

    def read(self, key: str) -> tuple[Data, int]:
        """A record's data, empty if there is none, and the store's time."""
        return self.update(key, lambda data, now: ((data, now), None, 0))[0]

    def scan(self, prefix: str) -> Iterator[tuple[str, Data, int]]:
        """The key and data of each live record under a prefix, and the time. It holds one page in memory."""
        for key, record, now in self.records(to_bytes(self._prefix + prefix)):
            if data := self._data(key, record, now):
                yield key.decode("utf-8", "surrogatepass").removeprefix(self._prefix), data, now

    def records(self, prefix: bytes) -> Iterator[tuple[bytes, Record, int]]:
        cursor = None
        while True:
            page = self.retrying(lambda link, cursor: link.page(prefix, cursor), cursor)
            for key, record in page.records:
                yield key, record, page.now
            if (cursor := page.cursor) is None:
                return

    def retrying(self, attempt: Callable[..., T], *arguments: Any, timeout: float | None = None) -> T:
        """Call ``attempt(link, *arguments)`` until it returns, or time is up."""
        self.was_used = True
        began = time.monotonic()
        timeout = self._timeout if timeout is None else min(timeout, self._timeout)
        deadline = began + timeout
        tries, cause = 0, ""
        while True:
            try:
                # Half the time, so that a connection that has gone silent leaves the other half for a new one.
                result = self.pool.use(attempt, arguments, deadline, timeout / 2)
                break
            except LostRace as race:
                # The longer an operation has waited, the sooner it tries again.
                hurry = max(deadline - time.monotonic(), 0) / timeout
                cause, pause = _CONTENTION, min(self._crowds.pause(race.args[0]), timeout / 10) * hurry**2
            except self._passing_errors as error:
                # The last try is often cut short by the deadline, and the one before says more.
                if not cause or time.monotonic() < deadline:
                    cause = self.backend.describe(error)
                pause = jitter.backoff(tries, 0.01, 0.5)
            if time.monotonic() + pause >= deadline:
                raise self._unavailable(cause)
            time.sleep(pause)
            tries += 1
        if self._failing:
            self._failing = False
            signals.store_recovered.send(None, store=self.backend.label)
        if signals.store_answered.receivers:
            signals.store_answered.send(None, seconds=time.monotonic() - began)
        return result

    def _unavailable(self, cause: str) -> StoreUnavailable:
        for secret in self.backend.secrets:
            cause = cause.replace(secret, "***")
        kind = Contended if cause == _CONTENTION else StoreUnavailable
        error = kind(f"The store {self.backend.label} is unavailable: {' '.join(cause.split())}")
        self._failing = True
        signals.store_failed.send(None, store=self.backend.label, error=error)
        return error

    def _set_clock(self, now: int) -> None:
        if now and self.backend.clock_runs:
            # The reply took a while, so an estimate from it is behind the store's clock, never ahead.
            self._clock_offset = now - time.monotonic_ns() // 1000

    def _note_write(self, key: bytes, record: Record) -> None:
        if key in self._crowds:
            self._crowds.won(key)
        if not record.body:
            self._recent.pop(key, None)
        elif self.backend.swaps_blind:
            if len(self._recent) >= _REMEMBERED:
                self._recent.clear()
            self._recent[key] = record

    def _data(self, key: bytes, record: Record, now: int) -> Data:
        if record.expires <= now or not record.body:
            return {}
        try:
            data: Data = _decode(record.body)[0]
            written_in = data.pop("format")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ConfigurationError(f"The record {key!r} in {self.backend.label} is damaged: delete it") from None
        if written_in > FORMAT:
            raise ConfigurationError(
                f"The record {key!r} has format {written_in}, and this release reads up to {FORMAT}: "
                "upgrade celery-dblock on this host"
            )
        return data
