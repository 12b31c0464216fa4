"""The rules for an entry's record: which slots are claimed, taken over and confirmed. They are pure.

A beat claims a slot, publishes it, and confirms. Another takes over a claim that stays unconfirmed, and from then on
the slot is contested: of its messages, the first to reach a worker wins.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from celery_dblock.beat.entries import Entry
from celery_dblock.beat.slots import Clocked, Interval, UserWritten
from celery_dblock.stores.rules import Draft
from celery_dblock.stores.store import Data
from celery_dblock.util.text import shorten
from celery_dblock.util.units import DAY, SECOND

CLAIM_TIME = 4 * SECOND
_BATCH = 10
_MOST_CLAIMS = 100
_MOST_SPENT = 8
_MOST_CONTESTS = 500
_KEEP = 35 * DAY
"""How long a record outlasts the slot that it waits for."""


class Claim(NamedTuple):
    slot: int
    token: str
    until: int
    attempt: int


class Contest(NamedTuple):
    slot: int
    winner: str | None
    expires: int


class Missed(NamedTuple):
    slot: int
    skipped: int
    reason: str


@dataclass
class Visit:
    """What a replica is to do about an entry."""

    now: int
    claims: list[Claim] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)
    come_back: int | None = None
    last: int = 0
    other_queue: str | None = None
    is_over: bool = False
    """A one-off that has been sent, or an entry past its end."""
    spent_on: int | None = None
    """The slot of such a one-off."""


class Ledger(Draft):
    """Fields that it has no name for are kept as they are."""

    def __init__(self, data: Data, now: int) -> None:
        self.cursor: int = 0
        """Slots up to here are dealt with. An interval's grid runs through it."""
        self.sent: int | None = None
        self.fingerprint = ""
        self.queue = ""
        self.spent: list[str] = []
        """The latest armings of a one-off that have fired."""
        self.edit: list[Any] | None = None
        """The fingerprint of a new definition that has had no slot yet, and when it was first loaded."""
        self.expires = 0
        vars(self).update(data)
        self.claims = [Claim(*claim) for claim in data.get("claims", ())]
        self.contests = [Contest(*contest) for contest in data.get("contests", ()) if contest[2] > now]

    def encode(self, now: int) -> tuple[Data, int]:
        return vars(self), self.expires


def key_of(name: str) -> str:
    return f"beat:{shorten(name)}"


def visit(ledger: Ledger, now: int, entry: Entry, token: str, can_send: bool) -> Visit:
    """Claim what is due and what others have abandoned. A claim's token is `token` and a number."""
    result = Visit(now)
    if not ledger.cursor:
        if entry.retired:
            return result
        _open(ledger, now, entry, result)
    if not entry.retired:
        _note_edit(ledger, now, entry)
    if can_send:
        _take_over(ledger, now, token)
        if not entry.retired and not any(claim.token.startswith(token) for claim in ledger.claims):
            _claim_due(ledger, now, entry, token, result)
    # Read back from the record, so that a visit whose reply was lost still finds its claims.
    result.claims = [claim for claim in ledger.claims if claim.token.startswith(token)]
    result.last = ledger.cursor
    over = _has_ended(ledger, now, entry)
    upcoming = None if over or entry.retired else entry.timetable.next_after(_starting_point(ledger, entry))
    others = [claim.until for claim in ledger.claims if claim not in result.claims]
    result.come_back = min([*others, *filter(None, [upcoming, None if over else entry.not_after])], default=None)
    result.is_over = over and not others
    result.spent_on = ledger.sent if entry.one_off in ledger.spent else None
    if ledger.expires < max(upcoming or 0, now) + _KEEP // 2:
        ledger.expires = max(upcoming or 0, now) + _KEEP
    return result


def settle(ledger: Ledger, now: int, done: list[Claim], failed: list[Claim]) -> None:
    """Close the claims that are sent or given up, and leave those that failed for anybody to take soon."""
    ledger.claims = [
        claim._replace(until=min(claim.until, now + (claim.attempt - 1) * SECOND)) if claim in failed else claim
        for claim in ledger.claims
        if claim not in done
    ]


def arrive(ledger: Ledger, now: int, slot: int, token: str) -> bool | None:
    """Whether a message that has reached a worker may run, or None if the entry is unknown."""
    if not ledger.cursor:
        return None
    for contest in ledger.contests:
        if contest.slot == slot:
            if contest.winner not in (None, token):
                return False
            ledger.contests = [other._replace(winner=token) if other is contest else other for other in ledger.contests]
    ledger.claims = [claim for claim in ledger.claims if claim.slot != slot]
    return True


def _open(ledger: Ledger, now: int, entry: Entry, result: Visit) -> None:
    ledger.cursor, ledger.fingerprint = now, entry.fingerprint
    if entry.last_seen and not isinstance(entry.timetable, UserWritten):
        # The store has lost the record. Another replica may have sent any slot up to now, so only the grid is kept.
        slots, count = entry.timetable.due(entry.last_seen, now)
        ledger.cursor = slots[-1] if slots else min(entry.last_seen, now)
        if slots:
            result.missed.append(Missed(slots[-1], count, "forgotten"))


def _note_edit(ledger: Ledger, now: int, entry: Entry) -> None:
    """Put on record from when a definition counts, so that a replica that starts later knows it too."""
    if ledger.fingerprint != entry.fingerprint:
        if not ledger.edit or ledger.edit[0] != entry.fingerprint:
            ledger.edit = [entry.fingerprint, entry.loaded_at]
    elif ledger.edit and ledger.edit[1] < entry.loaded_at:
        ledger.edit = None
    if entry.is_new and (point := _starting_point(ledger, entry)) <= now:
        ledger.cursor = max(ledger.cursor, point)


def _take_over(ledger: Ledger, now: int, token: str) -> None:
    abandoned = [claim for claim in ledger.claims if claim.until <= now][:_BATCH]
    for number, claim in enumerate(abandoned):
        mine = Claim(claim.slot, f"{token}{number:02x}", now + CLAIM_TIME, claim.attempt + 1)
        ledger.claims = [mine if other is claim else other for other in ledger.claims]
        others = [contest for contest in ledger.contests if contest.slot != claim.slot]
        ledger.contests = [*others, Contest(claim.slot, None, now + DAY)][-_MOST_CONTESTS:]


def _claim_due(ledger: Ledger, now: int, entry: Entry, token: str, result: Visit) -> None:
    if _has_ended(ledger, now, entry):
        return
    slots, count = entry.timetable.due(_starting_point(ledger, entry), now)
    if not slots:
        return
    wanted = list(slots if entry.catchup == "all" and not entry.one_off else slots[-1:])
    timely = [slot for slot in wanted if entry.one_off or now - slot <= (entry.max_lateness or now)]
    if skipped := count - len(timely):
        latest = slots[-len(timely) - 1] if len(timely) < len(slots) else slots[0]
        result.missed.append(Missed(latest, skipped, "late" if len(timely) < len(wanted) else "catchup"))
    claimed = timely[:_BATCH]
    ledger.cursor, ledger.fingerprint, ledger.edit = (claimed or slots)[-1], entry.fingerprint, None
    if not claimed:
        return
    if ledger.queue not in ("", entry.queue):
        result.other_queue = ledger.queue
    ledger.sent, ledger.queue = claimed[-1], entry.queue
    if entry.one_off:
        ledger.spent = [*ledger.spent, entry.one_off][-_MOST_SPENT:]
    ledger.contests = [contest for contest in ledger.contests if contest.slot not in claimed]
    claims = [*ledger.claims, *(Claim(slot, f"{token}{n:02x}", now + CLAIM_TIME, 1) for n, slot in enumerate(claimed))]
    ledger.claims = claims[-_MOST_CLAIMS:]
    result.missed += [Missed(claim.slot, 1, "unsendable") for claim in claims[:-_MOST_CLAIMS]]


def _starting_point(ledger: Ledger, entry: Entry) -> int:
    """The time after which slots are still to be sent."""
    timetable = entry.timetable
    if entry.one_off and isinstance(timetable, Clocked):
        # A row that is enabled is owed its run, however late it was written.
        return timetable.at - 1
    floor = entry.not_before - 1
    if isinstance(timetable, Interval) and ledger.cursor <= floor:
        return entry.not_before - timetable.period
    # An edit must not fire for a time at which the old definition was in force.
    if entry.is_new:
        floor = max(floor, entry.loaded_at)
    elif ledger.fingerprint != entry.fingerprint and ledger.edit:
        floor = max(floor, ledger.edit[1])
    if isinstance(timetable, Interval):
        return ledger.cursor + max(floor - ledger.cursor, 0) // timetable.period * timetable.period
    return ledger.cursor if isinstance(timetable, UserWritten) else max(ledger.cursor, floor)


def _has_ended(ledger: Ledger, now: int, entry: Entry) -> bool:
    return entry.one_off in ledger.spent or (entry.not_after is not None and now >= entry.not_after)
