"""Works out from history what has become of an entry's latest slots."""

import itertools
from datetime import datetime

from celery import Celery

from celery_dblock.control import history
from celery_dblock.control.history import HistoryLine

_LINES_FOR_A_SLOT = 2
_MOST_LINES = 2500
_FATES = ("sent", "missed", "dropped", "revoked", "failed", "succeeded", "ignored")
_OF_A_SECOND_MESSAGE = ("slot", "finished")


def latest_fates(app: Celery, name: str, count: int) -> list[HistoryLine]:
    """Return the line that says most about each of the latest slots, the earliest slot first."""
    fates: dict[datetime, HistoryLine] = {}
    latest: list[datetime] = []
    for line in itertools.islice(history.latest(app, _LINES_FOR_A_SLOT * count + 4, entry=name), _MOST_LINES):
        # After a backfill the newest lines are about old slots. But none comes before the time of its slot.
        if len(latest) == count and line.time < latest[0]:
            break
        if line.slot and line.action in _FATES and line.reason not in _OF_A_SECOND_MESSAGE:
            # A worker can be done with a slot before its beat has noted that it is sent.
            if line.slot not in fates or fates[line.slot].action == "sent":
                fates[line.slot] = line
            latest = sorted({*latest, line.slot})[-count:]
    return [fates[slot] for slot in latest]
