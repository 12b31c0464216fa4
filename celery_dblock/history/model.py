"""What history holds, and how much of it."""

import enum
from dataclasses import dataclass

from celery_dblock.util.units import MINUTE

STORM_LENGTH = 10 * MINUTE
"""One event counts the repeats of this long. Later ones begin another."""

BYTES_WHEN_FULL = 45_000_000
"""About this much of Redis's memory is in use when every category is at its bound."""


class Category(enum.Enum):
    """Each has bounds of its own, so that a flood of one kind of event pushes out no other kind."""

    ROUTINE = "r", 2_500, 30_000
    """Slots that were sent, succeeded, were ignored, or were skipped for a pause."""
    TROUBLE = "t", 2_500, 10_000
    """Lost leases, killed holders, and slots that were missed or have failed."""
    REFUSED = "d", 2_500, 10_000
    """Calls that were dropped or revoked, or have backed off. Only these can become a storm."""
    REFUSED_SLOT = "s", 2_500, 10_000
    """The same for calls from beat, which stay apart, so that each slot has its fate."""
    ACTION = "a", 2_500, 5_000
    """What operators have done."""
    IN_STORM = "i", 15_000, 30_000
    """Calls that a storm has counted. They are not listed, and are only found by their task ids."""

    def __init__(self, letter: str, for_one: int, in_all: int) -> None:
        self.letter = letter
        self.for_one, self.in_all = for_one, in_all
        """The most events that are kept for one key or entry, and for all together."""


@dataclass(slots=True)
class Event:
    """Its fields from `action` on are stored in this order. A later release may add more at the end."""

    category: Category
    at: int
    serial: str
    """Tells it from others of the same microsecond, and sorts before that of any earlier event of its process.

    Its last six characters name that process.
    """
    action: str
    key: str | None = None
    task_id: str | None = None
    reason: str | None = None
    holder: str | None = None
    count: int = 1
    entry: str | None = None
    slot: int | None = None
    until: int = 0
    """For a storm, the time of the last call that it counts. Otherwise it is zero."""
    additions: str = ""
    """The serial of each writer's latest addition to a storm, so that none is made twice if its reply is lost."""

    @property
    def kind(self) -> str:
        """Events on one key that agree in this are repeats of each other."""
        return f"{self.action} {self.reason}"


def category_of(action: str, reason: str | None, entry: str | None) -> Category:
    if action in ("dropped", "revoked", "backed_off"):
        return Category.REFUSED if entry is None else Category.REFUSED_SLOT
    return Category.ROUTINE if action in ("sent", "succeeded", "ignored") or reason == "paused" else Category.TROUBLE
