"""What each kind of store must provide.

Times are microseconds by the store's clock. Deadlines are seconds on this process's monotonic clock.
"""

import errno
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.crowding import Crowding, OutOfFiles, ServerFull
from celery_dblock.stores.edits import Edit, Edited
from celery_dblock.stores.items import ItemConnection
from celery_dblock.util.units import MINUTE, SECOND

GRACE = MINUTE
"""Expired records are kept for this long, so that versions, and with them fencing tokens, never go down."""

CLOCK_STEP = SECOND
"""If a record's version is further ahead of the store's clock than this, the clock has stepped back."""

PAGE = 500
PAGE_OF_KEYS = 10_000

# A PostgreSQL driver gives no error code for a refused connection, and Redis has none, so only their words tell.
_SERVER_FULL = re.compile(
    "too many (clients|connections)|remaining connection slots|no more connections|max_user_connections"
    "|max number of clients",
    re.IGNORECASE,
)


class Record(NamedTuple):
    version: int
    expires: int
    body: str


NO_RECORD = Record(0, 0, "")


class Reading(NamedTuple):
    """A record, and the store's time when it was read."""

    record: Record
    now: int


class Guard(NamedTuple):
    """A record that an operation on another depends on, and the version that it must still have."""

    key: bytes
    version: int


class GuardFailed(Exception):
    """The record of a `Guard` has changed, so nothing was written."""


class Page(NamedTuple):
    records: list[tuple[bytes, Record]]
    now: int
    cursor: Any
    """Where the next page starts, in a form that only the store knows. It is None after the last page."""


class Connection(ItemConnection):
    """A connection to a store. It is used by one thread at a time, and is closed after any error."""

    deadline = 0.0
    """When the calls that follow must have returned or raised."""

    @abstractmethod
    def read(self, key: bytes) -> Reading: ...

    @abstractmethod
    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | Reading | None:
        """Write `new` if the key is still at `version` and the store's clock is between the two times.

        After a write this returns the store's time, or 0 if that would cost another round trip. Otherwise it returns
        the record that it found, or None if that would cost another round trip.
        """

    def read_if(self, guard: Guard, key: bytes) -> Reading:
        """Do as `read` does, or raise `GuardFailed`. A store that can do so in one round trip overrides this."""
        self._check(guard)
        return self.read(key)

    def swap_if(
        self, guard: Guard | None, key: bytes, version: int, new: Record, earliest: int, latest: int
    ) -> int | Reading | None:
        """The same for `swap`, when the version is a guess. Only a store that swaps without reading overrides this."""
        if guard:
            self._check(guard)
        return self.swap(key, version, new, earliest, latest)

    def edit(self, guard: Guard | None, key: bytes, edit: Edit, latest: int) -> Edited | None:
        """Edit an open record, unless the store's clock is past `latest`. Returns None if the store declines."""
        return None

    def _check(self, guard: Guard) -> None:
        if self.read(guard.key).record.version != guard.version:
            raise GuardFailed

    @abstractmethod
    def page(self, prefix: bytes, cursor: Any) -> Page:
        """Read some of the records whose keys start with `prefix`. The first cursor is None."""

    @abstractmethod
    def keys(self, prefix: bytes, cursor: Any) -> tuple[list[bytes], Any]:
        """Do as `page` does, far faster, for the keys alone. Those of expired records may be left out."""

    def read_all(self, keys: Sequence[bytes]) -> list[Reading]:
        """A store whose `keys` has those of expired records overrides this, since there may be many to pass over."""
        return [self.read(key) for key in keys]

    @abstractmethod
    def close(self) -> None: ...

    def delete(self, records: list[tuple[bytes, Record]]) -> int:
        """Delete those of the records that have not changed, and count them. Only stores that need pruning do."""
        return 0

    def memory_limit(self) -> int | None:
        """Return how many bytes the server can hold, if it has a limit and tells it."""
        return None

    def warnings(self) -> list[str]:
        """List the settings of the server that put locks at risk, each with its remedy."""
        return []


class Backend(ABC):
    """One kind of store at one address. It opens connections."""

    label: str
    """The URL without its secrets."""

    secrets: tuple[str, ...] = ()
    """Text to remove from a driver's error messages."""

    transient_errors: tuple[type[Exception], ...] = ()
    """The driver's errors after which it is worth trying again."""

    timeout_errors: tuple[type[Exception], ...] = (TimeoutError,)
    """The errors that say only that no answer came."""

    needs_pruning = True
    """False for a store that removes expired records by itself."""

    clock_runs = True
    """Whether its clock keeps pace with real time, and so can be estimated between two readings."""

    swaps_without_reading = False
    """True if a swap that loses returns the record, and version 0 matches an expired one. That saves the first read."""

    makes_edits = False
    """Whether its connections implement `edit`. Otherwise no record is opened."""

    @abstractmethod
    def connect(self, deadline: float) -> Connection: ...

    def sleep(self, seconds: float) -> None:
        """Let time pass on the store's clock. The test fixture's store moves its clock instead."""
        time.sleep(seconds)

    def may_be_a_cache(self, broker: tuple[str, dict[str, Any]] | None) -> bool:
        """Whether nothing shows that the store keeps its data. `broker` has the URL and options of a Redis broker."""
        return False

    def schema(self) -> str:
        """Return the DDL of the store's table."""
        raise ConfigurationError(f"The store {self.label} is not a SQL database, and needs no schema")

    def describe(self, error: Exception) -> str:
        return str(error) or type(error).__name__

    def as_crowding(self, error: Exception) -> Crowding | None:
        """Return the kind of crowding that an error stands for, or None if it may be a sign of an outage."""
        if isinstance(error, Crowding):
            return error
        if os.strerror(errno.EMFILE) in (text := self.describe(error)) or _is_out_of_files():
            return OutOfFiles(text)
        return ServerFull(text) if _SERVER_FULL.search(text) else None


def _is_out_of_files() -> bool:
    """Ask the system, since PostgreSQL's drivers do not say so."""
    try:
        for descriptor in os.pipe():
            os.close(descriptor)
    except OSError:
        return True
    return False
