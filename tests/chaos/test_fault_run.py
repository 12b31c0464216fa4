"""A short fault run, and proof that its checker can fail."""

import pytest

from tests.chaos import app
from tests.chaos.checker import History, Relay, broken_promises
from tests.chaos.run import run


@pytest.mark.timeout(420)
@pytest.mark.parametrize("kind", ["redis", "postgresql"])
def test_a_short_fault_run_breaks_no_promise(kind, servers):
    history = run(servers, kind, seconds=30, seed=1)
    assert history.faults
    assert broken_promises(history) == {}


def test_the_checker_catches_broken_locks(servers):
    history = run(servers, "sqlite", seconds=12, seed=1, broken=app.BROKEN)
    assert set(broken_promises(history)) >= {"concurrency", "tokens", "interval", "rate", "slot doubled"}
    assert set(broken_promises(history)) >= {"shared concurrency", "shared rate", "pause ignored", "charged twice"}
    assert "paused entry ran" in broken_promises(history)


def test_the_checker_catches_a_lost_wake_up(servers):
    history = run(servers, "sqlite", seconds=5, seed=1, broken=app.LOST_WAKE_UP + app.SLEEPING_WAITERS)
    assert set(broken_promises(history)) >= {"a lock stood idle", "a parked call held up another"}


def test_the_checker_catches_calls_that_start_out_of_their_order():
    start = {"event": "start", "task": "ordered", "key": 0, "retries": 0, "wall": 100}
    starts = [start | {"id": call, "run": call, "token": 10**8 + at, "at": at} for at, call in enumerate("ba")]
    waiting = {"ordered": ["a", "b"], "relays": [Relay(["a", "b"], 0, 0)], "left_behind": ["key"]}
    found = broken_promises(History(starts, sent={"a": 100, "b": 100}, **waiting))
    assert set(found) == {"order", "a parked call was passed", "calls left in the store", "too little evidence"}


def test_the_checker_catches_what_went_missing():
    slots = [{"event": "slot", "slot": f"2030-01-01T00:00:0{second}+00:00", "id": second} for second in (1, 3)]
    slots = [slot | {"entry": entry} for slot in slots for entry in ("tick", "switched", "rested")]
    entries = {"edits": 1, "one_offs": ["once"], "entries_left": ["once"]}
    found = broken_promises(History(slots, unfinished=["call"], failed=["error"], exited=["log"], **entries))
    assert [each if isinstance(each, str) else each[0] for each in found["slot lost"]] == [
        "once",
        "tick",
        "rested",
        "edited",
    ]
    assert found.pop("entry left in the store") == ["once"]
    assert set(found) == {"slot lost", "call never ended", "call failed", "process exited", "too little evidence"}


def test_the_checker_catches_unlocked_runs_dropped_work_and_frozen_rates():
    start = {"event": "start", "id": "call", "run": "run", "task": "mutex", "token": None}
    found = broken_promises(History([start], dropped=["call"], frozen=[1]))
    assert set(found) == {"ran without its lock", "started work dropped", "rate frozen", "too little evidence"}


@pytest.mark.parametrize(("seconds_apart", "is_broken"), [(0.9, True), (1.1, False)])
def test_after_a_step_of_the_clock_the_checker_judges_an_interval_by_the_time_that_passed(seconds_apart, is_broken):
    start = {"event": "start", "task": "spaced", "key": 0, "retries": 0, "wall": 100}
    times = enumerate([100, 100 + seconds_apart])
    starts = [start | {"id": n, "run": n, "token": 10**8 + n, "asked": at, "at": at} for n, at in times]
    found = broken_promises(History(starts, sent={0: 100, 1: 100}, steps=[(50, -30)]))
    assert ("interval" in found) is is_broken
