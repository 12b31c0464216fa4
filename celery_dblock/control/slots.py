"""Works out from history what has become of an entry's latest slots."""

from datetime import datetime

from celery import Celery

from celery_dblock.control import history
from celery_dblock.control.history import HistoryLine

_LINES_FOR_A_SLOT = 2
_FATES = ("sent", "missed", "dropped", "revoked", "failed", "succeeded")
_OF_A_SECOND_MESSAGE = ("slot", "finished")


def latest_fates(app: Celery, name: str, count: int) -> list[HistoryLine]:
    """Return the line that says most about each of the latest slots, the earliest slot first."""
    lines = history.latest(app, _LINES_FOR_A_SLOT * count + 4, entry=name)
    fates: dict[datetime, HistoryLine] = {}
    # A worker can be done with a slot before its beat has noted that it is sent.
    for line in sorted(lines, key=lambda line: line.action == "sent"):
        if line.slot and line.action in _FATES and line.reason not in _OF_A_SECOND_MESSAGE:
            fates.setdefault(line.slot, line)
    return [fates[slot] for slot in sorted(fates)[-count:]]
