"""Remembers which stretches of an entry's slots were skipped, in case the store's clock goes back into one.

A clock that is an hour ahead for a moment makes a beat skip an hour of slots and send the latest. Moving the ledger's
cursor back afterwards would send that one twice. So the cursor stays, and the slots that were skipped are sent as their
time really comes.
"""

from collections.abc import Callable, Sequence
from typing import TypedDict

from celery_dblock.util.units import DAY, SECOND

SMALL_STEP = 10 * SECOND
"""A step of the clock that is shorter than this is simply waited out."""

_MOST_GAPS = 4


class Gap(TypedDict):
    """No slot after `start` and up to `end` has been claimed."""

    start: int
    end: int
    is_open: bool
    """The clock has been seen before `end`, so these slots were skipped too early, and are to be sent."""


def add(gaps: Sequence[Gap], start: int, end: int) -> list[Gap]:
    """Return the gaps with a new one. Only the longest of the last day are kept."""
    if end - start < SMALL_STEP:
        return list(gaps)
    recent = [gap for gap in gaps if gap["is_open"] or gap["end"] > start - DAY]
    recent.append(Gap(start=start, end=end, is_open=False))
    return sorted(recent, key=lambda gap: gap["end"] - gap["start"])[-_MOST_GAPS:]


def review(gaps: Sequence[Gap], now: int, next_after: Callable[[int], int | None]) -> list[Gap]:
    """Return the gaps with those opened that the clock has gone back into, and without those that are used up."""
    opened = (Gap(start=gap["start"], end=gap["end"], is_open=gap["is_open"] or now < gap["end"]) for gap in gaps)
    return [gap for gap in opened if not gap["is_open"] or 0 < (next_after(gap["start"]) or 0) <= gap["end"]]


def first_open(gaps: Sequence[Gap]) -> Gap | None:
    return min((gap for gap in gaps if gap["is_open"]), key=lambda gap: gap["start"], default=None)
