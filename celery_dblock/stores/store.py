"""Applies a pure rule to a record, by compare-and-swap."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar
from urllib.parse import quote

from celery_dblock.errors import ConfigurationError
from celery_dblock.settings import Settings
from celery_dblock.stores import edits
from celery_dblock.stores.base import (
    CLOCK_STEP,
    GRACE,
    NO_RECORD,
    Backend,
    Connection,
    Guard,
    GuardFailed,
    Reading,
    Record,
)
from celery_dblock.stores.collections import Collections
from celery_dblock.stores.contention import ContentionBackoff
from celery_dblock.stores.crowding import LostRace
from celery_dblock.stores.edits import Shortcut
from celery_dblock.stores.recent import RecentRecords
from celery_dblock.stores.retrying import Retrier, time_allowed
from celery_dblock.stores.rules import Data, Revision, Rule
from celery_dblock.stores.watch import Watch
from celery_dblock.util.text import to_bytes
from celery_dblock.util.units import MILLISECOND, SECOND

T = TypeVar("T")

FORMAT = 1
CLOCK_ERROR = 50 * MILLISECOND
"""When a rule is given an estimate of the store's time, the estimate may be this far behind."""

STEERING = "steering"
"""The key of the record that has the pauses and overrides. Every admission depends on it."""

_CLOCK_RESOLUTION = 2 * MILLISECOND


@dataclass(slots=True)
class _Update(Generic[T]):
    """One call of `Store.revise`, over all its tries."""

    key: bytes
    revision: Revision[T]
    shortcut: Shortcut[T] | None
    guess: Record | None
    is_blind: bool
    """The caller has not seen the record, so it is worth asking for it in the same round trip as the swap."""


class Store:
    """The records of one app's namespace, on any backend."""

    def __init__(self, backend: Backend, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings
        self.was_used = False
        self._prefix = f"{quote(settings.namespace, safe='')}:"
        self._timeout = settings.timeout / SECOND
        self._clock_offset: int | None = None
        self._recent = RecentRecords()
        self._backoff = ContentionBackoff()
        self._retrier = Retrier(backend, self._timeout, self._backoff)
        self.pool = self._retrier.pool
        self.collections = Collections(self._prefix, self.retrying, self._set_clock)
        self.optional_collections = Collections(self._prefix, self._try_once, self._set_clock)
        """The same collections, for work that may be left undone. See `Retrier.try_once`."""
        self.steering = Watch(to_bytes(self._prefix + STEERING))

    def update(
        self, key: str, rule: Rule[T], known: Record | None = None, timeout: float | None = None
    ) -> tuple[T, Record]:
        """Apply a rule atomically, and return its result and the record.

        `known` is the record as the caller last saw it. If it has not changed since, that saves a read.
        """

        def revision(data: Data, stored: Record, clock: int) -> tuple[T, Data | None, int, int]:
            return *rule(data, clock), max(clock, stored.version + 1)

        return self.revise(key, revision, known, timeout)

    def revise(
        self,
        key: str,
        revision: Revision[T],
        known: Record | None = None,
        timeout: float | None = None,
        watch: Watch | None = None,
        shortcut: Shortcut[T] | None = None,
    ) -> tuple[T, Record]:
        """Do as `update` does, for a rule that chooses its own version, and may depend on a watched record.

        If the store takes the shortcut, the record is not known, and `NO_RECORD` is returned for it.
        """
        stored_key = to_bytes(self._prefix + key)
        # Back off before an acquire, but never before a release (it passes `known`) or a renewal (it passes `timeout`).
        if known is None and timeout is None and (pause := self._pause_before(stored_key, shortcut)):
            time.sleep(min(pause, time_allowed(self._timeout) / 10))
        guess = known or (self._recent.guess(stored_key) if self.backend.swaps_without_reading else None)
        update = _Update(stored_key, revision, shortcut, guess, is_blind=not (known and known.version))
        if watch:
            return self.retrying(self._try_watching, update, watch, timeout=timeout)
        return self.retrying(self._try_update, update, timeout=timeout)

    def _pause_before(self, key: bytes, shortcut: Shortcut[T] | None) -> float:
        if shortcut and self._recent.is_open(key):
            return edits.time_to_keep_quiet(self.clock()) / SECOND
        return self._backoff.pause(key) if key in self._backoff else 0

    def _try_watching(self, connection: Connection, update: _Update[T], watch: Watch) -> tuple[T, Record]:
        while True:
            asked_at, guard = time.monotonic(), watch.guard
            try:
                outcome = self._try_update(connection, update, guard)
            except GuardFailed:
                record, clock = connection.read(guard.key)
                watch.replace(record.version, self._data(guard.key, record, clock))
            else:
                watch.checked_at = asked_at
                return outcome

    def _try_update(self, connection: Connection, update: _Update[T], guard: Guard | None = None) -> tuple[T, Record]:
        """Read the record, run the rule, and swap.

        With a guess of the record, this first tries the guess and an estimated time, and reads only if the swap then
        fails. The guess is used up, so that the next try starts with a read. The guard goes with each round trip until
        the record has been seen. An open record is edited instead, if the store accepts that.
        """
        key, guess, update.guess = update.key, update.guess, None
        if self._recent.is_open(key):
            if edited := self._try_edit(connection, update, guard):
                return edited
            guess = None
        if guess and (clock := self.clock()):
            record, guessed = guess, True
        else:
            (record, clock), guessed, guard = _read(connection, key, guard), False, None
            self._set_clock(clock)
        has_closed = False
        while True:
            result, data, expires, version = update.revision(self._data(key, record, clock), record, clock)
            reading, is_open = None, not guessed and edits.is_open(record.body, clock)
            if data is not None:
                if is_open and (edited := self._try_edit(connection, update, None)):
                    return edited
                new = Record(version, max(expires, version), _body(data))
                latest = clock + (CLOCK_ERROR if guessed else GRACE // 2)
                if record.version > clock + CLOCK_STEP:
                    # A SQL statement that stalls after reading the clock sees this too. The swap tells the two apart.
                    latest = min(latest, record.version)
                swap = key, record.version, new, clock - _CLOCK_RESOLUTION, latest
                is_plain = not (guard or (guessed and update.is_blind))
                answer = connection.swap(*swap) if is_plain else connection.swap_if(guard, *swap)
                if isinstance(answer, int):
                    self._note_write(key, new, answer)
                    return result, new
                if is_open and not has_closed:
                    # Edits never lose a race, so they could starve this swap. Stop them, and try again at once.
                    connection.edit(None, key, edits.Close(), clock + GRACE)
                    has_closed, answer = True, None
                elif not guessed:
                    self._backoff.note_lost_race(key)
                    raise LostRace(key=key)
                reading = answer
            elif not guessed:
                self._backoff.pop(key, None)
                if update.shortcut:
                    self._recent.note_refusal(key)
                return result, record
            (record, clock), guessed, guard = reading or _read(connection, key, guard), False, None
            self._set_clock(clock)

    def _try_edit(self, connection: Connection, update: _Update[T], guard: Guard | None) -> tuple[T, Record] | None:
        if update.shortcut is None or (edit := update.shortcut.edit()) is None:
            return None
        latest = self.clock() + edits.VALID_FOR
        try:
            edited = connection.edit(guard, update.key, edit, latest)
        except Exception:
            # Unlike a swap, an edit is not voided by the next write. It may be on its way still, so outwait it.
            time.sleep(max(min((latest - self.clock()) / SECOND, connection.deadline - time.monotonic()), 0))
            raise
        if edited is None:
            self._recent.pop(update.key, None)
            return None
        self._note_write(update.key, None, 0)
        return update.shortcut.result(edited), NO_RECORD

    def clock(self) -> int:
        """Estimate the store's time. This is 0 until the store has answered once."""
        return 0 if self._clock_offset is None else time.monotonic_ns() // 1000 + self._clock_offset

    def read(self, key: str, watch: Watch | None = None) -> tuple[Data, int]:
        """Return a record's data, which is empty if there is no record, and the store's time."""
        return self.revise(key, lambda data, stored, now: ((data, now), None, 0, 0), watch=watch)[0]

    def scan(self, prefix: str) -> Iterator[tuple[str, Data, int]]:
        """Yield the key, the data and the store's time for each live record under a prefix, a page at a time."""
        for key, record, now in self.records(to_bytes(self._prefix + prefix)):
            if data := self._data(key, record, now):
                yield key.decode("utf-8", "surrogatepass").removeprefix(self._prefix), data, now

    def keys(self, prefix: str) -> Iterator[str]:
        """Yield what follows a prefix in each key, in any order and perhaps twice. Some records may have expired."""
        start, cursor = to_bytes(self._prefix + prefix), None
        while True:
            keys, cursor = self.retrying(lambda connection, cursor: connection.keys(start, cursor), cursor)
            yield from [key[len(start) :].decode("utf-8", "surrogatepass") for key in keys]
            if cursor is None:
                return

    def read_all(self, keys: Sequence[str]) -> list[tuple[Data, int]]:
        """Do as `read` does for each of some keys."""
        stored_keys = [to_bytes(self._prefix + key) for key in keys]
        readings = self.retrying(lambda connection: connection.read_all(stored_keys))
        return [(self._data(key, record, now), now) for key, (record, now) in zip(stored_keys, readings, strict=True)]

    def records(self, prefix: bytes) -> Iterator[tuple[bytes, Record, int]]:
        """Yield the raw records under a prefix, in any namespace, and including the expired ones."""
        cursor = None
        while True:
            page = self.retrying(lambda connection, cursor: connection.page(prefix, cursor), cursor)
            for key, record in page.records:
                yield key, record, page.now
            if (cursor := page.cursor) is None:
                return

    def retrying(self, operation: Callable[..., T], *arguments: object, timeout: float | None = None) -> T:
        """Call ``operation(connection, *arguments)`` until it returns. When time is up, raise `StoreUnavailable`."""
        self.was_used = True
        return self._retrier.run(operation, arguments, timeout)

    def answers(self) -> bool:
        """Try the store once, without reporting a failure."""
        return self._retrier.probe() is None

    def memory_limit(self) -> int | None:
        """Do as `Connection.memory_limit` does, as work that may be left undone."""
        limit: int | None = self._try_once(lambda connection: connection.memory_limit())
        return limit

    def _try_once(self, operation: Callable[..., T]) -> T:
        self.was_used = True
        return self._retrier.try_once(operation)

    def _set_clock(self, now: int) -> None:
        self._retrier.outage.note_answer()
        if now and self.backend.clock_runs:
            # The reply took time to arrive, so this estimate is behind the store's clock, and never ahead of it.
            self._clock_offset = now - time.monotonic_ns() // 1000

    def _note_write(self, key: bytes, record: Record | None, now: int) -> None:
        self._set_clock(now)
        if key in self._backoff:
            self._backoff.note_write(key)
        if self.backend.swaps_without_reading:
            self._recent.note_write(key, record)

    def _data(self, key: bytes, record: Record, clock: int) -> Data:
        if record.expires <= max(clock, record.version) or not record.body:
            return {}
        try:
            data: Data = json.loads(record.body)
            written_in = data.pop("format")
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ConfigurationError(f"The record {key!r} in {self.backend.label} is damaged: delete it") from None
        if written_in > FORMAT:
            raise ConfigurationError(
                f"The record {key!r} has format {written_in}, and this release reads up to {FORMAT}: "
                "upgrade celery-dblock on this host"
            )
        return data


def _read(connection: Connection, key: bytes, guard: Guard | None) -> Reading:
    return connection.read_if(guard, key) if guard else connection.read(key)


def _body(data: Data) -> str:
    if edits.SUMMARY in data:
        return edits.lay_out(data)
    return edits.encode({"format": FORMAT, **data}) if data else ""
