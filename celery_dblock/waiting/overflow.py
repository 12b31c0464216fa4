"""The lanes that wait for a lock behind those that its record lists, in the order of their tickets.

They cost nothing while they are here. Whichever review finds the list short moves the first of them up.
"""

import json
from collections.abc import Sequence

from celery_dblock.locks import alarms
from celery_dblock.locks.records import change_lock
from celery_dblock.policy import waiters
from celery_dblock.policy.record import LockRecord, Overflow, Waiter
from celery_dblock.stores.items import Range
from celery_dblock.stores.store import Store
from celery_dblock.util.text import digest


def join(store: Store, key: str, waiter: Waiter) -> None:
    """The lane is stored before the record says so. So a review that has missed it cannot clear the record's note."""

    def note(record: LockRecord, now: int) -> list[Overflow]:
        waiters.note_overflow(record, now, str(waiter.route))
        return waiters.overflows_to_draw_on(record)

    within = _range_of(store, key, str(waiter.route))
    position = f"{within.first}{waiter.ticket:016x} {digest(waiter.lane)}"
    store.collections.add(within.collection.item(position, json.dumps(waiter)))
    draw_on(store, key, change_lock(store, key, note))


def draw_on(store: Store, key: str, overflows: Sequence[Overflow]) -> None:
    """Move lanes up. They are listed before they are removed here, so a crash can only make one be called twice."""
    for overflow in overflows:
        [items], _ = store.collections.read(within := _range_of(store, key, overflow.route))
        lanes = [Waiter(*json.loads(item.body)[: len(Waiter._fields)]) for item in items]
        # Their own alarms are far off, and the word that they have moved up is lost if this worker dies.
        alarms.ring_all(store, lanes, delay=2 * waiters.TURN)
        change_lock(store, key, waiters.move_up, lanes, overflow if len(items) < within.limit else None)
        store.collections.remove(items)


def _range_of(store: Store, key: str, route: str) -> Range:
    return store.collections.named("overflow").starting_with(f"{digest(key)} {route} ", waiters.LISTED // 2)
