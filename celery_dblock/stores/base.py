"""What a kind of store must provide. Times are microseconds by the store's clock; deadlines are monotonic seconds."""

import time
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from celery_dblock.util.units import MINUTE

GRACE = MINUTE
"""How long an expired record stays. Its version keeps a slow writer from taking the next one backwards."""

PAGE = 500


class Record(NamedTuple):
    version: int
    expires: int
    body: str


NO_RECORD = Record(0, 0, "")


class Reading(NamedTuple):
    record: Record
    now: int


class Page(NamedTuple):
    records: list[tuple[bytes, Record]]
    now: int
    cursor: Any
    """Where the next page starts, or None after the last."""


class Link(ABC):
    """One connection, used by one thread at a time, and closed after any error."""

    deadline = 0.0
    """When the calls that follow must have returned or raised."""

    @abstractmethod
    def read(self, key: bytes) -> Reading: ...

    @abstractmethod
    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | Reading | None:
        """Write `new` if the key is still at `version` and the clock is between the two times.

        If it was written, this returns the store's time, and if not, a reading. A store that learns neither on the
        way returns 0 and None.
        """

    @abstractmethod
    def page(self, prefix: bytes, cursor: Any) -> Page:
        """Some of the records whose keys start with `prefix`. The first cursor is None."""

    @abstractmethod
    def close(self) -> None: ...

    def delete(self, records: list[tuple[bytes, Record]]) -> int:
        """Remove those of the records that have not changed. A store that expires its own need not."""
        return 0

    def warnings(self) -> list[str]:
        """What about the server's set-up puts locks at risk, each with its remedy."""
        return []


class Backend(ABC):
    label: str
    """The URL without its secrets."""

    secrets: tuple[str, ...] = ()

    errors: tuple[type[Exception], ...] = ()
    """What a link may raise for a reason that can pass."""

    needs_pruning = True

    clock_runs = True
    """Whether its clock keeps pace with real time, and so can be estimated."""

    swaps_blind = False
    """Whether a swap that loses returns the record, and version 0 matches an expired one. Then no read comes first."""

    @abstractmethod
    def connect(self, deadline: float) -> Link: ...

    def sleep(self, seconds: float) -> None:
        """Let time pass on the store's clock."""
        time.sleep(seconds)

    def describe(self, error: Exception) -> str:
        return str(error) or type(error).__name__
