"""What a process remembers of the records that it has used lately. It only ever saves a round trip."""

import time

from celery_dblock.stores.base import NO_RECORD, Record
from celery_dblock.stores.edits import is_open

_MOST_KEYS = 128
_STORM = 0.02


class RecentRecords(dict[bytes, Record | None]):
    """Holds each record as this process last wrote it, or None for one that is open for edits."""

    _last_miss = b"", 0.0

    def guess(self, key: bytes) -> Record | None:
        """There is none in a storm of refused calls, each of which would prepare a write in vain."""
        missed, at = self._last_miss
        return None if key == missed and time.monotonic() - at < _STORM else self.get(key) or NO_RECORD

    def note_refusal(self, key: bytes) -> None:
        self._last_miss = key, time.monotonic()

    def is_open(self, key: bytes) -> bool:
        return self.get(key, NO_RECORD) is None

    def note_write(self, key: bytes, record: Record | None) -> None:
        self._last_miss = b"", 0.0
        if record and not record.body:
            self.pop(key, None)
            return
        if len(self) >= _MOST_KEYS and key not in self:
            self.clear()
        self[key] = None if record is None or is_open(record.body) else record
