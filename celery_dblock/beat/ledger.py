"""The ledger is an entry's record in the store. It has the slots that are claimed, and how far the entry has come.

A beat claims a slot, publishes it, and confirms the claim. If a claim stays unconfirmed, another beat takes it over
and publishes too. There may then be two messages for the slot, and only the first to reach a worker runs.

The rules here are pure, as are those in `visits`, which make the claims, and those in `pauses`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

from celery_dblock.beat import gaps
from celery_dblock.stores.rules import Data
from celery_dblock.util.text import shorten
from celery_dblock.util.units import DAY, SECOND

CLAIM_TIME = 4 * SECOND

KEEP = 35 * DAY
"""A record is kept for this long after the entry's next slot. That is extended when half of it is left."""

KEEP_RETIRED = 2 * DAY
"""The record of a stored entry that is gone is kept for this long, for those of its messages that are still queued."""


class Claim(NamedTuple):
    """One beat's right to publish a slot."""

    slot: int
    token: str
    until: int
    """After this, any beat may take the claim over."""
    attempt: int


class Takeover(NamedTuple):
    """A slot that may have more than one message."""

    slot: int
    winner: str | None
    """The token of the first of them to reach a worker."""
    expires: int


class Asker(TypedDict):
    """The replica that asks a user-written schedule."""

    replica: str
    until: int
    """After this, any beat may take its place."""


class LastYes(TypedDict):
    """The latest time that a user-written schedule was due. `asking.Question` explains the fields."""

    slot: int
    clock: int
    wait: int
    longest_gap: int
    replica: str
    settings: str


class Pause(TypedDict):
    since: int
    until: int | None
    """None until the entry is resumed."""


class Ledger:
    """A decoded record. Each attribute has the name under which it is stored. Unknown fields are kept as they are."""

    # Most entries never have these, and they are stored only once they are set.
    skipped: Sequence[gaps.Gap] = ()
    asker: Asker | None = None
    last_yes: LastYes | None = None
    pauses: Sequence[Pause] = ()

    def __init__(self, data: Data, now: int) -> None:
        self.cursor: int = 0
        """All slots up to this time are claimed or skipped. An interval's slots are whole periods after it."""
        self.sent: int | None = None
        """The latest slot that was claimed."""
        self.fingerprint = ""
        self.queue = ""
        self.spent: list[str] = []
        """The latest values of `Entry.one_off` that have fired."""
        self.edit: list[Any] | None = None
        """The fingerprint of a new definition that has had no slot yet, and when it was first loaded."""
        self.expires = 0
        vars(self).update(data)
        self.claims = [Claim(*claim) for claim in data.get("claims", ())]
        self.contests = [Takeover(*takeover) for takeover in data.get("contests", ()) if takeover[2] > now]

    @property
    def is_paused(self) -> bool:
        return bool(self.pauses) and self.pauses[-1]["until"] is None

    def encode(self, now: int) -> tuple[Data, int]:
        return vars(self), self.expires


def key_of(name: str) -> str:
    return f"beat:{shorten(name)}"


def confirm(ledger: Ledger, now: int, done: list[Claim], failed: list[Claim]) -> None:
    """Remove the claims that are done. Those whose publish failed expire early, so that any beat tries again soon."""
    ledger.claims = [
        claim._replace(until=min(claim.until, now + (claim.attempt - 1) * SECOND)) if claim in failed else claim
        for claim in ledger.claims
        if claim not in done
    ]


def accept_message(ledger: Ledger, now: int, slot: int, token: str) -> bool | None:
    """Return whether a message that has reached a worker may run, or None if the entry is unknown.

    Its arrival proves that the slot was published, so this also confirms the claim.
    """
    if not ledger.cursor:
        return None
    for takeover in ledger.contests:
        if takeover.slot == slot:
            if takeover.winner not in (None, token):
                return False
            won = takeover._replace(winner=token)
            ledger.contests = [won if other is takeover else other for other in ledger.contests]
    ledger.claims = [claim for claim in ledger.claims if claim.slot != slot]
    return True


def retire(ledger: Ledger, now: int, gone_at: int) -> bool:
    """Drop the claims and pauses of an entry that is gone, and let its record expire. A new entry's are kept.

    Returns whether it was paused.
    """
    was_paused = ledger.is_paused
    if ledger.expires:
        ledger.claims = [claim for claim in ledger.claims if claim.slot > gone_at]
        ledger.pauses = [pause for pause in ledger.pauses if gone_at < pause["since"] <= now]
        if not ledger.is_paused:
            ledger.expires = min(ledger.expires, now + (KEEP_RETIRED if (ledger.sent or 0) <= gone_at else KEEP))
    return was_paused
