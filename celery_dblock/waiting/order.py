"""``lock_ordered``: the sender takes a call's place in its lane, before any worker has the message."""

import contextlib
from collections.abc import Iterator

from celery_dblock.history import recorder
from celery_dblock.locks import alarms
from celery_dblock.locks.records import change_lock
from celery_dblock.policy import inspection
from celery_dblock.stores.items import CollectionsDenied
from celery_dblock.stores.rules import Data
from celery_dblock.util.units import HOUR, SECOND
from celery_dblock.waiting.calls import Calls, name_of
from celery_dblock.waiting.model import Call, Lane, State, new_place

_KEEP_COUNTER = HOUR


def next_place(calls: Calls, lane: Lane) -> str:
    """Return a place behind all that have been given out. A record's version never goes back, but clocks may."""

    def count(data: Data, now: int) -> tuple[None, Data, int]:
        return None, {"taken": now}, now + _KEEP_COUNTER

    return new_place(calls.store.update(f"order:{lane.keys[0]}", count)[1].version)


def expect(calls: Calls, lane: Lane, place: str, task_id: str, task: str, patience: int) -> Call:
    """Hold a place for a message, which has `patience` microseconds to arrive."""
    now = calls.now()
    call = Call(
        State.EXPECTED, lane, place, task_id, task, expires=now + max(patience, SECOND), names=(name_of(task_id),)
    )
    calls.expect(call)
    return call


def expected_at(calls: Calls, lane: Lane, place: str) -> Call | None:
    return calls.find(lane, place, [State.EXPECTED])


def give_up(calls: Calls, lane: Lane, place: str) -> None:
    """Free a place whose message will not be parked, and let the calls behind it go on."""
    if call := expected_at(calls, lane, place):
        calls.finish([call])
        alarms.wake(calls.store, alarms.ANY_WORKER, lane.name)


def awaited(calls: Calls, key: str) -> Iterator[Call]:
    """Yield the places on a key whose messages have not been parked."""
    # Nobody can have taken a place without the rights.
    with contextlib.suppress(CollectionsDenied):
        yield from calls.each(calls.in_lane(State.EXPECTED, Lane((key,), None)))


def release(calls: Calls, key: str, reset: bool) -> bool:
    """Free a key's holders, marks and awaited places, and with `reset` its interval and rate. Says if it had any."""
    had_any = change_lock(calls.store, key, inspection.clear, reset)
    for call in awaited(calls, key):
        give_up(calls, call.lane, call.place)
        had_any = True
    if had_any:
        recorder.note_action(calls.store, "reset" if reset else "released", key=key)
    return had_any


def next_call(expected: list[Call], waiting: list[Call], taken: list[Call], concurrency: int | None) -> Call | None:
    """Return the call that is to start next, whose message may not have arrived, or None if one must end first.

    A call that has been taken counts until it has ended or been handed back, even if its lock is free before. At a
    concurrency of 0 it is for the lock to refuse the call, since it can tell when that changes.
    """
    has_room = concurrency is None or len(taken) < max(concurrency, 1)
    return min([*waiting[:1], *expected[:1]], key=lambda call: call.place, default=None) if has_room else None


def is_next(calls: Calls, lane: Lane, place: str, concurrency: int | None) -> bool:
    ranges = [calls.in_lane(state, lane, 1) for state in (State.EXPECTED, State.WAITING)]
    (expected, waiting, taken), _ = calls.read(*ranges, calls.in_lane(State.TAKEN, lane, concurrency or 1))
    first = next_call(expected, waiting, taken, concurrency)
    return first is not None and first.place == place
