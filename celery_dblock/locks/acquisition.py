"""Asks the store for a lock: once, or for as long as the caller will wait."""

import os
import socket
import time
from collections.abc import Generator
from contextlib import closing
from typing import cast

from celery_dblock.errors import DblockError, LockBusy, StoreUnavailable
from celery_dblock.locks.records import change_later, change_lock, update_lock
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.policy import admit, concurrency, marks
from celery_dblock.policy.model import WAKES_LANES, Attempt, Decision, Owner, Refusal, Run, Wait
from celery_dblock.policy.record import LockRecord
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.telemetry.logs import explain
from celery_dblock.util import jitter
from celery_dblock.util.units import SECOND

HOST = socket.gethostname()

Answer = LeaseKeeper | Refusal | StoreUnavailable
"""The lock, or why it was refused, or the error of a store that did not answer. That is returned, and not raised."""


def random_id() -> str:
    return os.urandom(8).hex()


def acquire(store: Store, key: str, attempt: Attempt, sender: object) -> Answer:
    """Have `policy.admit` decide, and store the decision atomically. `sender` is for the lock's signals.

    The lease is not renewed until `LeaseKeeper.keep_alive` is called, so it expires if the caller is interrupted.
    """
    may_be_written = False

    def decide(record: LockRecord, now: int) -> Decision:
        nonlocal may_be_written
        may_be_written = True
        return admit.decide(record, now, attempt, owner)

    while True:
        owner = Owner(os.urandom(6).hex() + WAKES_LANES, HOST, os.getpid())
        asked, may_be_written = time.monotonic(), False
        try:
            decision, stored = update_lock(store, key, as_rule(LockRecord, decide))
        except BaseException as error:
            # Once `decide` has run, its write may have gone through, with only the reply lost.
            if may_be_written:
                change_later(store, key, concurrency.abandon, owner.id)
            if isinstance(error, StoreUnavailable):
                return error
            raise
        if not isinstance(decision, Run):
            return decision
        keeper = LeaseKeeper(store, key, decision, stored, asked, attempt.limits.ttl, sender)
        # If this process was paused for longer than the lease, the lock may already be someone else's.
        if keeper.is_held():
            return keeper
        keeper.abandon()


def acquire_in_place(
    store: Store, key: str, attempt: Attempt, sender: object, timeout: int, through_outages: bool
) -> Answer:
    """Acquire for `lock()`, an eager call or a direct one. After `timeout` microseconds, return the last answer."""
    return sleep_through(store, pauses_to_acquire(store, key, attempt, sender, timeout, through_outages))


def sleep_through(store: Store, pauses: Generator[float, None, Answer]) -> Answer:
    with closing(pauses):
        try:
            while True:
                store.backend.sleep(next(pauses))
        except StopIteration as end:
            return cast(Answer, end.value)


def pauses_to_acquire(
    store: Store, key: str, attempt: Attempt, sender: object, timeout: int, through_outages: bool
) -> Generator[float, None, Answer]:
    """Do as `acquire_in_place` does, but yield each pause, in seconds, for the caller to sleep in its own way."""
    left, tries = timeout / SECOND, 0
    try:
        while True:
            began, pause = time.monotonic(), 0.01 + jitter.backoff(tries, 0.01, 0.5)
            answer = acquire(store, key, attempt, sender)
            if isinstance(answer, StoreUnavailable):
                if not through_outages or left <= time.monotonic() - began:
                    raise answer
            elif not isinstance(answer, Wait):
                return answer
            elif left <= 0:
                change_lock(store, key, marks.remove, attempt.call_id)
                return answer
            else:
                attempt = attempt.after(answer)
                if answer.reason in ("interval", "rate", "debounce"):
                    pause = min(answer.delay / SECOND, 5)
            left -= time.monotonic() - began
            pause = max(min(pause, left), 0)
            yield pause
            left, tries = left - pause, tries + 1
    except BaseException as error:
        change_later(store, key, marks.remove, attempt.call_id)
        if isinstance(error, StoreUnavailable):
            return error
        raise


def as_error(key: str, answer: Refusal | StoreUnavailable) -> DblockError:
    """Return the error for a caller that did not get the lock."""
    if isinstance(answer, StoreUnavailable):
        return answer
    message = f"{key} is busy: {explain(answer.reason, answer.holder)}"
    return LockBusy(message, key, answer.reason, answer.holder, answer.retry_after / SECOND)
