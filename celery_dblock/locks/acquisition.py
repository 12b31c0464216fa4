"""Asks the store for all that a call needs: once, or for as long as the caller will wait."""

import os
import time
from collections.abc import Generator
from contextlib import closing
from typing import cast

from celery_dblock.errors import DblockError, LockBusy, StoreUnavailable
from celery_dblock.locks import steering
from celery_dblock.locks.joint import keep_room, reserve_all
from celery_dblock.locks.records import change_later, change_lock
from celery_dblock.locks.reservation import Answer, reserve
from celery_dblock.policy import marks
from celery_dblock.policy.model import Attempt, Refusal, Wait
from celery_dblock.policy.pauses import UNTIL_RESUMED
from celery_dblock.policy.waiters import LONGEST_IN_PLACE
from celery_dblock.stores.store import Store
from celery_dblock.telemetry.logs import explain
from celery_dblock.util import jitter
from celery_dblock.util.units import SECOND


def random_id() -> str:
    return os.urandom(8).hex()


def acquire(store: Store, key: str, attempt: Attempt, sender: object) -> Answer:
    """Ask once for a call's main key and its others. `sender` is for the lock's signals.

    The lease is not renewed until `LeaseKeeper.keep_alive` is called, so it expires if the caller is interrupted.
    """
    return (reserve_all if attempt.others else reserve)(store, key, attempt, sender, steering.watch_for(store, attempt))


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
    """Acquire for `lock()`, an eager call or a direct one. After `timeout` microseconds, return the last answer.

    This yields each pause, in seconds, for the caller to sleep in its own way.
    """
    left, tries = timeout / SECOND, 0
    refused_by: list[str] = []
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
                for each in {key, *refused_by, answer.key or key}:
                    change_lock(store, each, marks.remove, attempt.call_id)
                return answer
            else:
                refused_by += [] if refused_by[-1:] == [answer.key or key] else [answer.key or key]
                # With one ticket at all its keys, two such callers never each stand ahead of the other.
                attempt = attempt.after(answer)._replace(
                    ticket=attempt.ticket or (store.clock() if attempt.others else 0)
                )
                keep_room(store, key, attempt, refused_by, answer)
                if answer.reason != "held":
                    pause = min(answer.delay, LONGEST_IN_PLACE) / SECOND or pause
            left -= time.monotonic() - began
            pause = max(min(pause, left), 0)
            yield pause
            left, tries = left - pause, tries + 1
    except BaseException as error:
        for each in {key, *refused_by}:
            change_later(store, each, marks.remove, attempt.call_id)
        if isinstance(error, StoreUnavailable):
            return error
        raise


def as_error(key: str, answer: Refusal | StoreUnavailable) -> DblockError:
    """Return the error for a caller that did not get the lock."""
    if isinstance(answer, StoreUnavailable):
        return answer
    key, retry_after = answer.key or key, answer.retry_after / SECOND
    if answer.reason == "paused" and answer.retry_after > UNTIL_RESUMED:
        return LockBusy(f"{key} is busy: it is paused until it is resumed", key, answer.reason)
    return LockBusy(
        f"{key} is busy: {explain(answer.reason, answer.holder)}", key, answer.reason, answer.holder, retry_after
    )
