"""Takes a call to the store: once, for a quarter of a second, or for as long as its caller will wait."""

import os
import socket
import time

from celery_dblock.errors import LockBusy, StoreUnavailable
from celery_dblock.locks import holders, marks, rules, turns
from celery_dblock.locks.calls import Call, Grant, Refusal
from celery_dblock.locks.lease import Holding, change_later
from celery_dblock.locks.state import PREFIX, LockState, change_lock
from celery_dblock.stores.store import Store
from celery_dblock.telemetry.logs import explain
from celery_dblock.util import jitter
from celery_dblock.util.units import MILLISECOND, SECOND

HOST = socket.gethostname()

_POLL = 25 * MILLISECOND


def new_owner() -> str:
    return os.urandom(8).hex()


def try_once(store: Store, key: str, call: Call, sender: object) -> Holding | Refusal:
    """The holding is not renewed until it is told to `keep_alive`, so one that is mislaid lapses."""
    while True:
        asked = time.monotonic()
        try:
            verdict, record = store.update(PREFIX + key, LockState.rule(_judge, call))
        except BaseException:
            # The write may have gone through, with only its reply lost.
            _disown(store, key, call)
            raise
        if isinstance(verdict, Refusal):
            call.noted = True
            call.turn = verdict.turn
            call.resumed = call.resumed or verdict.reason == "copy"
            return verdict
        holding = Holding(store, key, verdict, record, asked, call.limits.ttl, sender)
        # After a long pause in this process, the lock may be someone else's before the body has even begun.
        if holding.stands():
            return holding
        _disown(store, key, call)


def _judge(state: LockState, now: int, call: Call) -> Grant | Refusal:
    call.reached_store = True
    return rules.admit(state, now, call, HOST, os.getpid())


def _disown(store: Store, key: str, call: Call) -> None:
    # In a lasting outage most calls never get a connection, and so leave nothing to tidy.
    if call.reached_store:
        change_later(store, key, holders.release, call.owner, "unfinished")
        call.owner, call.reached_store = new_owner(), False


def try_briefly(store: Store, key: str, call: Call, sender: object) -> Holding | Refusal:
    """A call that is about to get its turn waits for it here, which is cheaper than a trip through the broker."""
    call.patience = turns.NEARLY
    outcome = try_once(store, key, call, sender)
    give_up = time.monotonic_ns() // 1000 + turns.NEARLY
    while isinstance(outcome, Refusal) and outcome.action == "defer" and 0 < call.patience >= outcome.delay:
        early = outcome.reason == "held" and outcome.delay > _POLL
        store.backend.sleep((outcome.delay // 2 if early else outcome.delay) / SECOND)
        call.patience = max(give_up - time.monotonic_ns() // 1000, 0)
        outcome = try_once(store, key, call, sender)
    return outcome


def wait_for(store: Store, key: str, call: Call, sender: object, wait: int, outlast_outage: bool) -> Holding | Refusal:
    """Keep trying for up to `wait` microseconds. The last refusal is returned, and the last outage raised."""
    left, tries = wait / SECOND, 0
    try:
        while True:
            began = time.monotonic()
            pause = 0.01 + jitter.backoff(tries, 0.01, 0.5)
            try:
                outcome = try_once(store, key, call, sender)
            except StoreUnavailable:
                if not outlast_outage or left <= time.monotonic() - began:
                    raise
            else:
                if isinstance(outcome, Holding) or outcome.action != "defer":
                    return outcome
                if left <= 0:
                    change_lock(store, key, marks.withdraw, call.name)
                    return outcome
                if outcome.reason in ("interval", "rate", "debounce"):
                    pause = min(outcome.delay / SECOND, 5)
            left -= time.monotonic() - began
            pause = max(min(pause, left), 0)
            store.backend.sleep(pause)
            left, tries = left - pause, tries + 1
    except BaseException:
        change_later(store, key, marks.withdraw, call.name)
        raise


def busy(key: str, refusal: Refusal) -> LockBusy:
    message = f"{key} is busy: {explain(refusal.reason, refusal.holder)}"
    return LockBusy(message, key, refusal.reason, refusal.holder, refusal.retry_after / SECOND)
