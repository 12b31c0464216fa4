"""Pure rules for pausing an entry. A pause is in the ledger, so a replica cannot claim a slot without seeing it.

The slots that fall in a pause are skipped. One from before it that no beat had claimed is held back until it ends.
"""

import itertools
from collections.abc import Sequence

from celery_dblock.beat.ledger import KEEP, Ledger, Pause
from celery_dblock.beat.slots import Timetable
from celery_dblock.util.units import LONGEST

_MOST_PAUSES = 100
"""Pauses only pile up while no beat runs."""


def pause(ledger: Ledger, now: int) -> None:
    if not ledger.is_paused:
        ledger.pauses = [*ledger.pauses, Pause(since=now, until=None)][-_MOST_PAUSES:]
        ledger.expires = now + LONGEST


def resume(ledger: Ledger, now: int) -> bool:
    """Returns whether the entry was paused."""
    if was_paused := ledger.is_paused:
        ledger.pauses = [*ledger.pauses[:-1], Pause(since=min(ledger.pauses[-1]["since"], now), until=now)]
        ledger.expires = now + KEEP
    return was_paused


def copy(ledger: Ledger, now: int, pauses: Sequence[Pause]) -> None:
    """Give the pauses of the shared ledger to the private one of an entry that every replica sends."""
    ledger.pauses, ledger.expires = list(pauses), max(ledger.expires, now + KEEP)


def review(ledger: Ledger, now: int) -> None:
    """Forget the pauses that are behind the cursor. One that ends in the future was ended by a clock that was ahead."""
    if ledger.pauses:
        ended = (Pause(since=each["since"], until=each["until"] and min(each["until"], now)) for each in ledger.pauses)
        ledger.pauses = [each for each in ended if each["until"] is None or each["until"] > ledger.cursor]


def covers(ledger: Ledger, slot: int) -> bool:
    return any(each["since"] < slot <= (each["until"] or slot) for each in ledger.pauses)


def due(ledger: Ledger, timetable: Timetable, start: int, end: int, wants_all: bool) -> tuple[Sequence[int], int]:
    """Do as `Timetable.due` does, but leave out the slots that must wait. If the last is in a pause, skip them all."""
    if not ledger.pauses:
        return timetable.due(start, end)
    # Find this out early, since the slots of a long pause would otherwise be counted at each visit.
    if wants_all and ledger.is_paused and not covers(ledger, timetable.next_after(start) or 0):
        return [], 0
    slots, count = timetable.due(start, end)
    if slots and wants_all:
        is_covered = covers(ledger, slots[0])
        alike = list(itertools.takewhile(lambda slot: covers(ledger, slot) == is_covered, slots))
        slots, count = alike, count - len(slots) + len(alike)
    return ([], 0) if slots and ledger.is_paused and not covers(ledger, slots[-1]) else (slots, count)
