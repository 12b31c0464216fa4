"""Keeps a copy of one record up to date, at no cost in round trips while that record does not change."""

import math
import time

from celery_dblock.stores.base import Guard
from celery_dblock.stores.rules import Data


class Watch:
    """Give it to `Store.revise`, and the rule's result counts only if the rule has seen the latest `data`.

    The store compares the watched record's version in the same round trip as it reads or swaps the other record.
    """

    def __init__(self, key: bytes) -> None:
        self._copy: tuple[Guard, Data] = Guard(key, 0), {}
        """Threads replace it as a whole, so that the version always belongs to the data."""
        self.checked_at = -math.inf
        """When the copy was last known to be current, on the monotonic clock."""

    @property
    def guard(self) -> Guard:
        return self._copy[0]

    @property
    def data(self) -> Data:
        return self._copy[1]

    def replace(self, version: int, data: Data) -> None:
        self._copy = self.guard._replace(version=version), data

    def distrust(self) -> None:
        self.checked_at = -math.inf

    def unless_checked_within(self, seconds: float) -> "Watch | None":
        return self if time.monotonic() - self.checked_at >= seconds else None
