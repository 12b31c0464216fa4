"""The holder's side of a lock: it renews the lease, notices when that is lost, and releases it."""

import os
import time

from celery.utils.dispatch import Signal

from celery_dblock import signals
from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks.records import change_later, read_lock, update_lock
from celery_dblock.policy import concurrency
from celery_dblock.policy.model import Outcome, Run
from celery_dblock.policy.record import KEEP_EXPIRED_LEASE, LockRecord
from celery_dblock.stores.base import Record
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import CLOCK_ERROR, Store
from celery_dblock.util import jitter
from celery_dblock.util.threads import heartbeat
from celery_dblock.util.units import SECOND


class LeaseKeeper:
    """Looks after one lease from its admission to its release, and renews it at a third of its length.

    It counts the lease from `asked`, the monotonic time before the store was asked. The store may have read its own
    clock and then waited a long time to write.

    A process that the task forks inherits this object. It may ask about the lease, but never renews or releases it.
    """

    _kept_alive = is_released = _lost = False

    def __init__(self, store: Store, key: str, run: Run, stored: Record, asked: float, ttl: int, sender: object):
        self.key, self.holder, self._recorded = key, run.holder, run.recorded
        self._store, self._stored, self._ttl, self._sender = store, stored, ttl, sender
        self._began = self._renewed_at = asked
        self._renew_every = ttl / SECOND / 3

    def keep_alive(self) -> None:
        """Start renewing in the background. Calling this again does nothing."""
        if self._kept_alive:
            return
        self._kept_alive = True
        if self._recorded:
            heartbeat.schedule(self._on_heartbeat, self._renewed_at + self._renew_every)
        self._send(signals.lock_acquired)

    def is_held(self) -> bool:
        """Whether the lock is certainly still ours. If the lease has expired, this first tries to renew it."""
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
            renewed, self._stored = update_lock(self._store, self.key, rule, timeout=timeout)
        except StoreUnavailable:
            return False
        if renewed:
            self._renewed_at = max(self._renewed_at, asked)
        elif not self.is_released:
            self._mark_lost()
        return renewed

    def release(self, outcome: Outcome) -> None:
        """Give the lock back, once. If the store does not answer, go on trying in the background."""
        if self.is_released or self._is_inherited():
            return
        self.is_released = True
        heartbeat.cancel(self._on_heartbeat)
        try:
            rule = as_rule(LockRecord, concurrency.release_if_held, self.holder, outcome)
            if self._recorded and not update_lock(self._store, self.key, rule, self._stored)[0]:
                self._mark_lost()
        except BaseException as error:
            change_later(self._store, self.key, concurrency.release, self.holder.owner, outcome)
            if not isinstance(error, StoreUnavailable):
                raise
        self._send(signals.lock_released, held=time.monotonic() - self._began)

    def abandon(self) -> None:
        """Give the lock back, in the background, for a call that will not run after all."""
        self.is_released = True
        change_later(self._store, self.key, concurrency.release, self.holder.owner, Outcome.UNFINISHED)

    def _is_inherited(self) -> bool:
        return os.getpid() != self.holder.pid

    def _is_on_record(self) -> bool:
        try:
            record, now = read_lock(self._store, self.key)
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

    def _extend(self, record: LockRecord, now: int) -> bool:
        mine = self.holder._replace(expires=self._stored.version + self._ttl)
        # Checked on every try, or a renewal that loses a race with the release would put the lease back.
        return not self.is_released and concurrency.renew(record, now, mine, self._ttl)

    def _mark_lost(self) -> None:
        if not self._lost:
            self._lost = True
            self._send(signals.lock_lost)

    def _send(self, signal: Signal, **more: float) -> None:
        if signal.receivers:
            signal.send(self._sender, key=self.key, task_id=self.holder.task_id, token=self.holder.token, **more)
