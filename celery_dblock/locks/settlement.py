"""Replaces the cost that a run was admitted with by its true cost."""

from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks.records import adjusting, change_later, change_lock, change_soon
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.policy import charges
from celery_dblock.policy.charges import Charge


def settle_rate(keeper: LeaseKeeper, cost: int) -> None:
    """An extra charge counts from now. A refund comes off the latest charges first."""
    difference = cost - sum(charge.cost for charge in keeper.charges)
    if difference > 0:
        keeper.charges = [*keeper.charges, Charge(_charge(keeper, difference), difference)]
    elif difference < 0:
        kept, refunds = [], []
        for at, amount in keeper.charges:
            kept.append(Charge(at, part := min(amount, cost)))
            refunds.append(Charge(at, amount - part))
            cost -= part
        keeper.charges = kept
        change_soon(keeper.store, keeper.key, adjusting(charges.refund, refunds))


def settle_weight(keeper: LeaseKeeper, weight: int) -> None:
    keeper.note_weight(weight)
    change_soon(keeper.store, keeper.key, charges.reweigh, keeper.holder.owner, weight)


def _charge(keeper: LeaseKeeper, cost: int) -> int:
    """Return the time of the charge. One that is left to the background has none, and so is never refunded."""
    charge = adjusting(charges.charge_more, keeper.attempt.limits.rates, cost)
    try:
        return change_lock(keeper.store, keeper.key, charge)
    except StoreUnavailable:
        change_later(keeper.store, keeper.key, charge)
        return 0
