"""Asks the store once for one key. `locks.acquisition` builds on this for several keys, and for waiting."""

import os
import socket
import time

from celery_dblock import signals
from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks import shortcuts
from celery_dblock.locks.records import change_later, update_lock
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.locks.steering import steered
from celery_dblock.policy import admit, concurrency
from celery_dblock.policy.model import WAKES_LANES, Attempt, Decision, Owner, Refusal, Run
from celery_dblock.policy.record import LockRecord
from celery_dblock.stores.base import Record
from celery_dblock.stores.edits import Edit, Edited, Shortcut
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.stores.watch import Watch

HOST = socket.gethostname()

Answer = LeaseKeeper | Refusal | StoreUnavailable
"""The lock, or why it was refused, or the error of a store that did not answer. That is returned, and not raised."""


def reserve(
    store: Store, key: str, attempt: Attempt, sender: object, watch: Watch | None, known: Record | None = None
) -> Answer:
    """Have `policy.admit` decide, and store the decision atomically. `watch` and `known` are for `update_lock`."""
    judged: Attempt | None = None

    def decide(record: LockRecord, now: int) -> Decision:
        nonlocal judged
        judged = steered(store, key, attempt)
        return admit.decide(record, now, judged, owner)

    def edit() -> Edit | None:
        nonlocal judged
        return shortcuts.start(judged := steered(store, key, attempt), owner)

    def admitted(edited: Edited) -> Decision:
        return Run(concurrency.new_holder(edited.now, judged or attempt, owner), edited.is_listed)

    rule, shortcut = as_rule(LockRecord, decide), Shortcut(edit, admitted)
    while True:
        owner = Owner(os.urandom(6).hex() + WAKES_LANES, HOST, os.getpid())
        asked, judged = time.monotonic(), None
        try:
            decision, stored = update_lock(store, key, rule, known, watch=watch, shortcut=shortcut)
        except BaseException as error:
            # Once the call has been judged, its write may have gone through, with only the reply lost.
            if judged:
                change_later(store, key, concurrency.abandon, owner.id)
            if isinstance(error, StoreUnavailable):
                return error
            raise
        if not isinstance(decision, Run):
            return decision
        for each in decision.evicted:
            about = {"key": key, "task_id": each.task_id, "holder": attempt.task_id}
            signals.lease_ended.send(store, action="killed", reason="lapsed", **about)
        keeper = LeaseKeeper(store, key, judged or attempt, decision, stored, asked, sender)
        # If this process was paused for longer than the lease, the lock may already be someone else's.
        if keeper.is_held():
            return keeper
        keeper.abandon()


def foresee(store: Store, key: str, attempt: Attempt, watch: Watch | None) -> tuple[Decision, Record]:
    """Return what `reserve` would decide now, and the record. Nothing is changed."""

    def rule(data: dict[str, object], now: int) -> tuple[Decision, None, int]:
        return admit.decide(LockRecord(data, now), now, steered(store, key, attempt), Owner("", HOST, 0)), None, 0

    return update_lock(store, key, rule, watch=watch)
