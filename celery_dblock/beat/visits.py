"""Pure rules for a replica's visit to an entry's ledger: it claims the due slots, and takes over old claims."""

from dataclasses import dataclass, field
from typing import NamedTuple

from celery_dblock.beat import gaps, pauses
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.ledger import CLAIM_TIME, KEEP, Claim, Ledger, Takeover
from celery_dblock.beat.slots import Clocked, Crontab, Interval, UserWritten
from celery_dblock.util.units import DAY, SECOND

_BATCH = 10
_MOST_CLAIMS = 100
_MOST_SPENT = 8
_MOST_TAKEOVERS = 500
_WHILE_HELD = 2 * SECOND
"""Nobody tells a replica that an entry is resumed, so it looks this often while a pause holds a slot back."""


class Missed(NamedTuple):
    slot: int
    skipped: int
    reason: str


@dataclass
class Visit:
    """What a replica has learned from a visit to an entry's record, and which slots it must now send."""

    now: int
    claims: list[Claim] = field(default_factory=list)
    missed: list[Missed] = field(default_factory=list)
    next_visit: int | None = None
    last: int = 0
    sent: int | None = None
    other_queue: str | None = None
    has_ended: bool = False
    """The entry is a one-off that has been sent, or it is past its end."""
    one_off_slot: int | None = None
    """The slot at which such a one-off was sent."""
    is_paused: bool = False
    has_open_claims: bool = False
    """An earlier visit has claimed slots that are not confirmed yet."""

    def visit_by(self, moment: int) -> None:
        self.next_visit = min(self.next_visit or moment, moment)


def visit(ledger: Ledger, now: int, entry: Entry, token: str, can_send: bool) -> Visit:
    """Claim the slots that are due, and take over expired claims. Each claim's token is `token` and two digits."""
    result = Visit(now)
    if not ledger.cursor:
        if entry.is_removed:
            return result
        _create(ledger, now, entry, result)
    if not entry.is_removed:
        _note_edit(ledger, now, entry)
        _follow_clock_back(ledger, now, entry)
        pauses.review(ledger, now)
    if can_send:
        _take_over(ledger, now, token)
        if not entry.is_removed and not any(claim.token.startswith(token) for claim in ledger.claims):
            _claim_due(ledger, now, entry, token, result)
    # Read the claims back from the record, so that a visit that is repeated after a lost reply still finds them.
    result.claims = [claim for claim in ledger.claims if claim.token.startswith(token)]
    result.last, result.sent, result.is_paused = ledger.cursor, ledger.sent, ledger.is_paused
    over = has_ended(ledger, now, entry)
    upcoming = None if over or entry.is_removed else next_slot(ledger, now, entry)
    if upcoming and upcoming <= now and ledger.is_paused and not result.missed:
        upcoming = now + _WHILE_HELD
    others = [claim.until for claim in ledger.claims if claim not in result.claims]
    result.next_visit = min([*others, *filter(None, [upcoming, None if over else entry.not_after])], default=None)
    if upcoming and (ledger.sent or 0) > now:
        # The clock has gone back, and may soon be put right.
        result.visit_by(now + CLAIM_TIME)
    result.has_ended, result.has_open_claims = over and not others, bool(others)
    result.one_off_slot = ledger.sent if entry.one_off in ledger.spent else None
    if ledger.expires < max(upcoming or 0, now) + KEEP // 2:
        ledger.expires = max(upcoming or 0, now) + KEEP
    return result


def _create(ledger: Ledger, now: int, entry: Entry, result: Visit) -> None:
    ledger.cursor, ledger.fingerprint = now, entry.fingerprint
    if entry.begins_after:
        ledger.cursor = entry.begins_after
    elif entry.last_seen and not isinstance(entry.timetable, UserWritten):
        # The store has lost the record. Another replica may have sent any slot so far, so skip them all.
        slots, count = entry.timetable.due(entry.last_seen, now)
        ledger.cursor = slots[-1] if slots else entry.last_seen
        if ledger.cursor > now:
            ledger.sent = ledger.cursor
        if slots:
            result.missed.append(Missed(slots[-1], count, "forgotten"))
    elif entry.last_run_at and not isinstance(entry.timetable, UserWritten):
        ledger.cursor = entry.timetable.resume_after(entry.last_run_at, now)
    elif entry.loaded_at < entry.not_before <= now:
        ledger.cursor = entry.not_before - 1


def _note_edit(ledger: Ledger, now: int, entry: Entry) -> None:
    """Record when a changed schedule was first loaded, so that a replica that starts later counts from then too."""
    if ledger.fingerprint != entry.fingerprint:
        if not ledger.edit or ledger.edit[0] != entry.fingerprint:
            ledger.edit = [entry.fingerprint, entry.loaded_at]
        elif ledger.edit[1] > now + gaps.SMALL_STEP:
            ledger.edit = [entry.fingerprint, now]
    elif ledger.edit and ledger.edit[1] < entry.loaded_at:
        ledger.edit = None
    if entry.is_new and (point := _resume_point(ledger.cursor, ledger, entry)) <= now:
        ledger.cursor = max(ledger.cursor, point)


def _follow_clock_back(ledger: Ledger, now: int, entry: Entry) -> None:
    """If the store's clock has gone back, let those slots come again that were passed over and never claimed."""
    timetable = entry.timetable
    if ledger.skipped:
        ledger.skipped = gaps.review(
            ledger.skipped, now, lambda start: timetable.next_after(_resume_point(start, ledger, entry))
        )
    is_ahead = ledger.cursor > now + gaps.SMALL_STEP and (ledger.sent or 0) <= now
    if is_ahead and not (gaps.first_open(ledger.skipped) or entry.last_run_at or isinstance(timetable, UserWritten)):
        ledger.cursor = now - ((now - ledger.cursor) % timetable.period if isinstance(timetable, Interval) else 0)


def _take_over(ledger: Ledger, now: int, token: str) -> None:
    # A claim that ends too far ahead was made before the store's clock went back.
    abandoned = [claim for claim in ledger.claims if not now < claim.until <= now + 2 * CLAIM_TIME][:_BATCH]
    for number, claim in enumerate(abandoned):
        mine = Claim(claim.slot, f"{token}{number:02x}", now + CLAIM_TIME, claim.attempt + 1)
        ledger.claims = [mine if other is claim else other for other in ledger.claims]
        others = [takeover for takeover in ledger.contests if takeover.slot != claim.slot]
        ledger.contests = [*others, Takeover(claim.slot, None, now + DAY)][-_MOST_TAKEOVERS:]


def _claim_due(ledger: Ledger, now: int, entry: Entry, token: str, result: Visit) -> None:
    if has_ended(ledger, now, entry):
        return
    if first := _overdue_first_slot(ledger, now, entry):
        ledger.cursor, ledger.fingerprint, ledger.edit = first, entry.fingerprint, None
        add_claims(ledger, now, entry, token, [first], result)
        return
    gap = gaps.first_open(ledger.skipped)
    start = _starting_point(ledger, entry)
    wants_all = entry.catchup == "all" and not entry.one_off
    end = min(now, gap["end"] if gap else now, entry.read_at or now)
    slots, count = pauses.due(ledger, entry.timetable, start, end, wants_all)
    if not slots:
        return
    is_skipped = pauses.covers(ledger, slots[-1])
    wanted = [] if is_skipped else list(slots if wants_all else slots[-1:])
    timely = [slot for slot in wanted if entry.one_off or now - slot <= (entry.max_lateness or now)]
    claimed = timely[:_BATCH]
    if gap:
        rest = gaps.Gap(start=(claimed or slots)[-1], end=gap["end"], is_open=True)
        ledger.skipped = [rest if other is gap else other for other in ledger.skipped]
    else:
        ledger.cursor = max(ledger.cursor, (claimed or slots)[-1])
    ledger.fingerprint, ledger.edit = entry.fingerprint, None
    if is_skipped:
        result.missed.append(Missed(slots[-1], count, "paused"))
        if entry.one_off and isinstance(entry.timetable, Clocked):
            ledger.spent = [*ledger.spent, _as_skipped(entry.one_off)][-_MOST_SPENT:]
    elif skipped := count - len(timely):
        latest = slots[-len(timely) - 1] if len(timely) < len(slots) else slots[0]
        result.missed.append(Missed(latest, skipped, "late" if len(timely) < len(wanted) else "catchup"))
        if remembered := gaps.add(ledger.skipped, start, latest - (latest in claimed)):
            ledger.skipped = remembered
    if claimed:
        add_claims(ledger, now, entry, token, claimed, result)


def add_claims(ledger: Ledger, now: int, entry: Entry, token: str, slots: list[int], result: Visit) -> None:
    if ledger.queue not in ("", entry.queue):
        result.other_queue = ledger.queue
    ledger.sent, ledger.queue = max(slots[-1], ledger.sent or 0), entry.queue
    if entry.one_off:
        ledger.sent, ledger.spent = slots[-1], [*ledger.spent, entry.one_off][-_MOST_SPENT:]
    ledger.contests = [takeover for takeover in ledger.contests if takeover.slot not in slots]
    claims = [*ledger.claims, *(Claim(slot, f"{token}{n:02x}", now + CLAIM_TIME, 1) for n, slot in enumerate(slots))]
    ledger.claims = claims[-_MOST_CLAIMS:]
    result.missed += [Missed(claim.slot, 1, "unsendable") for claim in claims[:-_MOST_CLAIMS]]


def _overdue_first_slot(ledger: Ledger, now: int, entry: Entry) -> int | None:
    """Like django-celery-beat, run a row at once if it has never run and its start time had passed when it was read."""
    timetable = entry.timetable
    # The host that saved a row to start now may have a clock that is a little ahead.
    if ledger.is_paused or not entry.is_overdue(ledger.sent) or entry.not_before > min(entry.loaded_at + SECOND, now):
        return None
    if isinstance(timetable, Interval):
        return timetable.resume_after(entry.not_before - timetable.period, now) + timetable.period
    is_too_late = isinstance(timetable, Crontab) and entry.max_lateness
    return None if is_too_late or isinstance(timetable, Clocked | UserWritten) else now


def next_slot(ledger: Ledger, now: int, entry: Entry) -> int | None:
    start = _starting_point(ledger, entry)
    return _overdue_first_slot(ledger, max(now, entry.not_before), entry) or entry.timetable.next_after(start)


def _starting_point(ledger: Ledger, entry: Entry) -> int:
    """Return the time after which slots are still to be sent. Those of an open gap come first."""
    gap = gaps.first_open(ledger.skipped)
    return _resume_point(gap["start"] if gap else ledger.cursor, ledger, entry)


def _resume_point(cursor: int, ledger: Ledger, entry: Entry) -> int:
    """Move a cursor past the slots for which the entry was not in force."""
    timetable = entry.timetable
    if entry.one_off and isinstance(timetable, Clocked):
        # An enabled one-off fires even if its time was already past when the row was saved.
        return timetable.at - 1
    floor = entry.not_before - 1
    if isinstance(timetable, Interval) and cursor <= floor:
        return entry.not_before - timetable.period
    # A changed schedule must not fire for a time at which the old one was in force.
    if entry.is_new:
        floor = max(floor, entry.loaded_at)
    elif ledger.fingerprint != entry.fingerprint and ledger.edit:
        floor = max(floor, ledger.edit[1])
    if isinstance(timetable, Interval):
        return cursor + max(floor - cursor, 0) // timetable.period * timetable.period
    return cursor if isinstance(timetable, UserWritten) else max(cursor, floor)


def has_ended(ledger: Ledger, now: int, entry: Entry) -> bool:
    is_spent = entry.one_off is not None and not {entry.one_off, _as_skipped(entry.one_off)}.isdisjoint(ledger.spent)
    # A stored entry may have had this very slot under its earlier schedule.
    is_spent |= bool(entry.read_at) and isinstance(entry.timetable, Clocked) and entry.timetable.at == ledger.sent
    return is_spent or (entry.not_after is not None and now >= entry.not_after)


def _as_skipped(one_off: str) -> str:
    return f"{one_off} skipped"
