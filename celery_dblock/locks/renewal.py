"""The holder's side of a lock: it renews the lease, notices when that is lost, and releases it."""

import os
import time
from collections.abc import Sequence
from functools import cached_property, partial

from celery.utils.dispatch import Signal

from celery_dblock import signals
from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks import shortcuts
from celery_dblock.locks.records import adjusting, change_later, change_soon, read_lock, update_lock
from celery_dblock.policy import charges, concurrency
from celery_dblock.policy.charges import Charge
from celery_dblock.policy.model import MOST_HOLDERS, Attempt, Outcome, Run
from celery_dblock.policy.record import KEEP_EXPIRED_LEASE, LockRecord
from celery_dblock.stores.base import Record
from celery_dblock.stores.edits import Edit, Shortcut
from celery_dblock.stores.rules import Data, as_rule
from celery_dblock.stores.store import CLOCK_ERROR, Store
from celery_dblock.util import jitter
from celery_dblock.util.threads import heartbeat
from celery_dblock.util.units import SECOND


class LeaseKeeper:
    """Looks after one lease from its admission to its release, and renews it at a third of its length.

    It counts the lease from `asked`, the monotonic time before the store was asked. The store may have read its own
    clock and then waited a long time to write.

    The keeper of a call's main key has those of its `others`, and does with them whatever it is asked to do.

    A process that the task forks inherits this object. It may ask about the lease, but never renews or releases it.
    """

    _kept_alive = is_released = _lost = _is_reweighed = False
    others: Sequence["LeaseKeeper"] = ()

    def __init__(
        self, store: Store, key: str, attempt: Attempt, run: Run, stored: Record, asked: float, sender: object
    ):
        self.key, self.holder, self._recorded, self._run = key, run.holder, run.recorded, run
        self.store, self._stored, self._ttl, self._sender = store, stored, attempt.limits.ttl, sender
        self.attempt = attempt
        """It has the limits that were in force."""
        self._on_record = run.holder
        """The holder with the expiry of its latest renewal."""
        self._began = self._renewed_at = asked
        self._renew_every = self._ttl / SECOND / 3

    @cached_property
    def charges(self) -> list[Charge]:
        """What the run has been charged against the key's rates."""
        return [Charge(self.holder.token, self.attempt.limits.cost if self.attempt.counts_as_start else 0)]

    def at(self, key: str) -> "LeaseKeeper":
        return next(keeper for keeper in (self, *self.others) if keeper.key == key)

    def note_weight(self, weight: int) -> None:
        """Remember a new weight, for putting the lease back if the store loses it."""
        self._is_reweighed = True
        self.attempt = self.attempt._replace(limits=self.attempt.limits._replace(weight=min(weight or 1, MOST_HOLDERS)))

    def keep_alive(self) -> None:
        """Start renewing in the background. Calling this again does nothing."""
        if self._kept_alive:
            return
        self._kept_alive = True
        if self._recorded:
            heartbeat.schedule(self._on_heartbeat, self._renewed_at + self._renew_every)
        for other in self.others:
            other.keep_alive()
        self._send(signals.lock_acquired)

    def is_held(self) -> bool:
        """Whether the lock is certainly still ours. If the lease has expired, this first tries to renew it."""
        return self._is_own_held() and (not self.others or all(other.is_held() for other in self.others))

    def _is_own_held(self) -> bool:
        if self._lost or self.is_released or not self._has_expired():
            return not self._lost
        if self._is_inherited():
            return self._is_on_record()
        self.renew()
        return not (self._lost or self._has_expired())

    def renew(self) -> bool:
        """Try once to extend the lease, and return whether that worked."""
        asked = time.monotonic()
        if (asked - self._renewed_at) * SECOND > self._ttl + KEEP_EXPIRED_LEASE:
            # By now the store has forgotten whether anybody took over.
            self._mark_lost()
            return False
        try:
            rule, timeout = as_rule(LockRecord, self._extend), max(self._renew_every, 0.5)
            shortcut = Shortcut(self._renewal_edit, lambda edited: edited.now)
            renewed_at, self._stored = update_lock(self.store, self.key, rule, timeout=timeout, shortcut=shortcut)
        except StoreUnavailable:
            return False
        if renewed_at:
            self._on_record = self.holder._replace(expires=renewed_at + self._ttl)
            self._renewed_at = max(self._renewed_at, asked)
        elif not self.is_released:
            self._mark_lost()
        return bool(renewed_at)

    def release(self, outcome: Outcome) -> None:
        """Give the lock back, once. If the store does not answer, go on trying in the background."""
        try:
            self._release_own(outcome)
        finally:
            for other in self.others:
                # Only the main key remembers how a call has ended.
                other.release(Outcome.UNFINISHED)

    def abandon(self, at_once: bool = False) -> None:
        """Undo the admission of a call that will not run after all. By default that is done in the background."""
        for keeper in (self, *self.others):
            if not keeper.is_released:
                keeper.is_released = True
                heartbeat.cancel(keeper._on_heartbeat)
                give_back = adjusting(charges.give_back, keeper.attempt, keeper._run)
                (change_soon if at_once else change_later)(keeper.store, keeper.key, give_back)

    def _release_own(self, outcome: Outcome) -> None:
        if self.is_released or self._is_inherited():
            return
        self.is_released = True
        heartbeat.cancel(self._on_heartbeat)
        try:
            rule, shortcut = partial(self._give_back, outcome), Shortcut(self._release_edit, lambda _: True)
            if self._recorded and not update_lock(self.store, self.key, rule, self._stored, shortcut=shortcut)[0]:
                self._mark_lost()
        except BaseException as error:
            change_later(
                self.store, self.key, concurrency.release_if_held, self.holder, outcome, self.attempt.limits.done_for
            )
            if not isinstance(error, StoreUnavailable):
                raise
        self._send(signals.lock_released, held=time.monotonic() - self._began)

    def _is_inherited(self) -> bool:
        return os.getpid() != self.holder.pid

    def _is_on_record(self) -> bool:
        try:
            record, now = read_lock(self.store, self.key)
        except StoreUnavailable:
            return False
        return any(holder.owner == self.holder.owner for holder in record.live_holders(now))

    def _has_expired(self) -> bool:
        return self._recorded and (time.monotonic() - self._renewed_at) * SECOND > self._ttl - CLOCK_ERROR

    def _on_heartbeat(self) -> None:
        renewed = False
        try:
            renewed = self.renew()
        finally:
            if not (self.is_released or self._lost):
                soon = time.monotonic() + jitter.around(min(self._renew_every / 4, 1))
                heartbeat.schedule(self._on_heartbeat, self._renewed_at + self._renew_every if renewed else soon)

    def _extend(self, record: LockRecord, now: int) -> int:
        """Return the time of the renewal, or zero if the lease is lost."""
        entries = concurrency.entries_for(self.attempt.limits)
        # Checked on every try, or a renewal that loses a race with the release would put the lease back.
        is_renewed = not self.is_released and concurrency.renew(record, now, self._on_record, self._ttl, entries)
        return now if is_renewed else 0

    def _give_back(self, outcome: Outcome, data: Data, now: int) -> tuple[bool, Data | None, int]:
        done_for = self.attempt.limits.done_for
        # Most records have this one holder and nothing else, and so need not be decoded.
        if data == {"holders": [[*self._on_record]]} and not done_for:
            return True, {}, 0
        return as_rule(LockRecord, concurrency.release_if_held, self.holder, outcome, done_for)(data, now)

    def _renewal_edit(self) -> Edit | None:
        return None if self._is_reweighed or self.is_released else shortcuts.renewal(self.attempt, self._on_record)

    def _release_edit(self) -> Edit | None:
        return None if self._is_reweighed else shortcuts.release(self.attempt, self._on_record)

    def _mark_lost(self) -> None:
        if not self._lost:
            self._lost = True
            signals.lease_ended.send(self.store, action="lost", key=self.key, task_id=self.holder.task_id)
            self._send(signals.lock_lost)

    def _send(self, signal: Signal, **more: float) -> None:
        if signal.receivers and (self.attempt.is_main or signal is signals.lock_lost):
            signal.send(self._sender, key=self.key, task_id=self.holder.task_id, token=self.holder.token, **more)
