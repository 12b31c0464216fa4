"""What a process remembers of the records that it has used lately. It only ever saves a round trip."""

from celery_dblock.stores.base import NO_RECORD, Record
from celery_dblock.stores.edits import is_open

_MOST_KEYS = 128


class RecentRecords(dict[bytes, Record | None]):
    """Holds each record as this process last wrote it, or None for one that is open for edits."""

    def guess(self, key: bytes) -> Record:
        return self.get(key) or NO_RECORD

    def is_open(self, key: bytes) -> bool:
        return self.get(key, NO_RECORD) is None

    def note_write(self, key: bytes, record: Record | None) -> None:
        if record and not record.body:
            self.pop(key, None)
            return
        if len(self) >= _MOST_KEYS and key not in self:
            self.clear()
        self[key] = None if record is None or is_open(record.body) else record
