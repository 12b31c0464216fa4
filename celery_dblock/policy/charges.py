"""Corrects what a call was charged: when it settles its true cost, and when it does not run after all."""

from collections.abc import Sequence
from typing import NamedTuple

from celery_dblock.policy import concurrency, lanes, rate, waiters
from celery_dblock.policy.model import MOST_HOLDERS, Attempt, Outcome, Run
from celery_dblock.policy.record import LockRecord, Mark
from celery_dblock.util.units import MINUTE, Rate

_KEEP_ADJUSTMENT = 10 * MINUTE
_MOST_ADJUSTMENTS = 12


class Adjustment(NamedTuple):
    """One correction of a rate. If the reply to its write is lost it is tried again, and must not count twice."""

    id: str
    first_tried: int


class Charge(NamedTuple):
    at: int
    cost: int


def charge_more(record: LockRecord, now: int, adjustment: Adjustment, rates: Sequence[Rate], cost: int) -> int:
    """Return the time at which the cost was counted, or one shortly before that."""
    if not _is_new(record, now, adjustment, in_doubt=True):
        return adjustment.first_tried
    rate.count_start(record, now, rates, cost)
    return now


def refund(record: LockRecord, now: int, adjustment: Adjustment, charges: Sequence[Charge]) -> None:
    if record.windows and _is_new(record, now, adjustment, in_doubt=False):
        for charge in charges:
            rate.refund(record, now, *charge)
        waiters.call_next(record, now, reason="rate")


def reweigh(record: LockRecord, now: int, owner_id: str, weight: int) -> None:
    """Change what a holder counts as. It stays on record, or it could not tell whether it has lost its lease."""
    if (holder := record.holder(owner_id)) and holder.limit:
        others = [other for other in record.holders if other.owner != owner_id]
        record.holders = [*others, *[holder] * min(max(weight, 1), MOST_HOLDERS)]
        waiters.call_next(record, now, reason="held")


def give_back(record: LockRecord, now: int, adjustment: Adjustment, attempt: Attempt, run: Run) -> None:
    """Undo an admission: its holder, its cost, its start, and the turn that its lane has used."""
    token = run.holder.token
    concurrency.release(record, now, run.holder.owner, Outcome.UNFINISHED)
    if attempt.counts_as_start and attempt.limits.cost:
        refund(record, now, adjustment, [Charge(token, attempt.limits.cost)])
    if record.start and record.start.at == token:
        record.start = run.start_before
        waiters.call_next(record, now, reason="interval")
    lanes.undo_start(record, attempt)


def _is_new(record: LockRecord, now: int, adjustment: Adjustment, in_doubt: bool) -> bool:
    """Note an adjustment, and say if it has yet to be made. `in_doubt` is the answer if the record cannot tell."""
    known = record.adjustments
    if any(mark.task_id == adjustment.id for mark in known):
        return False
    remembers_since = (known[0].expires if len(known) >= _MOST_ADJUSTMENTS else now) - _KEEP_ADJUSTMENT
    record.adjustments = [*known, Mark(now + _KEEP_ADJUSTMENT, adjustment.id)][-_MOST_ADJUSTMENTS:]
    return in_doubt or remembers_since < adjustment.first_tried
