"""Pure rules for an entry whose schedule is user-written: which replica asks it, and what that replica tells it.

Such a class may read its host's clock, keep state, or say yes whenever it is asked. It only fires as often as under one
stock beat if one replica does all the asking. So the ledger names that replica, and another takes its place only when
it stops visiting. A yes becomes a claim like any other.
"""

from typing import NamedTuple

from celery_dblock.beat import visits
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.ledger import CLAIM_TIME, Asker, LastYes, Ledger
from celery_dblock.beat.visits import Visit
from celery_dblock.util.units import SECOND

_LONGEST_ABSENCE = 30 * SECOND
"""However long the class says to wait, the replica that asks it visits this often, to show that it is alive."""


class Yes(NamedTuple):
    """The class has said that it is due."""

    after: int | None
    """The entry's latest slot when it was asked. If there has been another since, this yes is for the same run."""
    clock: int
    """The time by the class's own clock, read after it had answered."""
    wait: int


class Replica(NamedTuple):
    """What a replica brings to a visit."""

    name: str
    asks_in: int
    yes: Yes | None


class Question(NamedTuple):
    """What the replica that is to ask must know of the last run."""

    slot: int | None
    """It is None if there has been no run, and the rest then counts from when the store first saw the entry."""
    age: int
    """How long ago it was, by the store's clock."""
    clock: int | None
    """When it was, by the clock of the class that said yes."""
    longest_gap: int
    wait: int
    """What is left of the wait that came with the yes."""
    is_own: bool
    """This replica got the yes."""

    def last_run_at(self, clock: int) -> int:
        """Return the time of the last run for a class whose clock now reads `clock`."""
        by_age = clock - self.age
        if self.clock is None:
            return by_age
        if self.is_own:
            return self.clock
        # The two hosts' clocks differ. An earlier time than the other host's would repeat its run, and an earlier one
        # than `by_age` would shorten an interval. But a host that was far ahead must not silence the entry for as long.
        return max(by_age, min(self.clock, by_age + self.longest_gap))


def visit(
    ledger: Ledger, now: int, entry: Entry, token: str, can_send: bool, replica: Replica
) -> tuple[Visit, Question | None]:
    """Visit as for any entry, and claim a slot for the replica's yes. There is a question if the replica is to ask."""
    is_active = can_send and not (entry.is_removed or ledger.is_paused) and now >= entry.not_before
    claimed = Visit(now)
    if is_active and not visits.has_ended(ledger, now, entry) and replica.yes and replica.yes.after == ledger.sent:
        _accept(ledger, now, entry, token, replica.name, replica.yes, claimed)
    result = visits.visit(ledger, now, entry, token, can_send)
    result.missed += claimed.missed
    result.other_queue = claimed.other_queue
    if entry.is_removed or visits.has_ended(ledger, now, entry):
        return result, None
    if not is_active:
        result.visit_by(max(entry.not_before, now + SECOND))
        return result, None
    asker = _choose_asker(ledger, now, replica)
    if asker["replica"] != replica.name:
        result.visit_by(asker["until"])
        return result, None
    result.visit_by(asker["until"] - CLAIM_TIME + SECOND)
    return result, _question(ledger, now, entry, replica.name)


def _accept(ledger: Ledger, now: int, entry: Entry, token: str, replica: str, yes: Yes, result: Visit) -> None:
    before = ledger.last_yes["longest_gap"] if ledger.last_yes else CLAIM_TIME
    longest_gap = max(before, yes.wait, now - (ledger.sent or ledger.cursor or now))
    # The class's own time is the more exact, unless its host's clock is wrong.
    is_plausible = max(now - CLAIM_TIME, ledger.sent or 0) < yes.clock <= now + SECOND
    slot = yes.clock if is_plausible else now + (now == ledger.sent)
    visits.add_claims(ledger, now, entry, token, [slot], result)
    # Beats that know nothing of `last_yes` give the class the cursor as its last run.
    ledger.sent, ledger.cursor, ledger.fingerprint, ledger.edit = slot, max(slot, yes.clock), entry.fingerprint, None
    ledger.last_yes = LastYes(
        slot=slot, clock=yes.clock, wait=yes.wait, longest_gap=longest_gap, replica=replica, settings=entry.settings
    )
    ledger.asker = None


def _choose_asker(ledger: Ledger, now: int, replica: Replica) -> Asker:
    """Keep the replica that asks, unless it is overdue. Its own visits extend its time."""
    asker, until = ledger.asker, now + min(replica.asks_in, _LONGEST_ABSENCE) + CLAIM_TIME
    # A time that is too far ahead was written before the store's clock went back.
    if asker and now < asker["until"] <= now + _LONGEST_ABSENCE + 2 * CLAIM_TIME:
        is_long_enough = asker["until"] >= until - SECOND // 2
        if asker["replica"] != replica.name or is_long_enough:
            return asker
    ledger.asker = Asker(replica=replica.name, until=until)
    return ledger.asker


def _question(ledger: Ledger, now: int, entry: Entry, replica: str) -> Question:
    age, yes = max(now - (ledger.sent or ledger.cursor), 0), ledger.last_yes
    if not yes or yes["slot"] != ledger.sent:
        return Question(ledger.sent, age, ledger.sent, CLAIM_TIME, 0, False)
    # A wait that the class gave with other settings, such as a longer period, no longer holds.
    wait = max(yes["wait"] - age, 0) if yes["settings"] == entry.settings else 0
    return Question(ledger.sent, age, yes["clock"], yes["longest_gap"], wait, yes["replica"] == replica)
