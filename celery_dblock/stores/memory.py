"""A store inside one process, for tests and eager mode."""

import time
from typing import Any

from celery_dblock.stores.base import NO_RECORD, Backend, Connection, Page, Reading, Record
from celery_dblock.util.threads import native


class MemoryBackend(Backend, Connection):
    label = "memory://"

    def __init__(self) -> None:
        self._records: dict[bytes, Record] = {}
        self._mutex = native("_thread", "allocate_lock")()

    def now(self) -> int:
        return time.time_ns() // 1000

    def connect(self, deadline: float) -> Connection:
        return self

    def read(self, key: bytes) -> Reading:
        return Reading(self._records.get(key, NO_RECORD), self.now())

    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | Reading:
        with self._mutex:
            record, now = self.read(key)
            if record.version == version and earliest <= now <= latest:
                self._records[key] = new
                return now
            return Reading(record, now)

    def page(self, prefix: bytes, cursor: Any) -> Page:
        records = sorted(item for item in self._records.copy().items() if item[0].startswith(prefix))
        return Page(records, self.now(), None)

    def delete(self, records: list[tuple[bytes, Record]]) -> int:
        with self._mutex:
            unchanged = [key for key, record in records if self._records.get(key) == record]
            for key in unchanged:
                del self._records[key]
            return len(unchanged)

    def close(self) -> None:
        """There is no connection, and the records must stay."""
