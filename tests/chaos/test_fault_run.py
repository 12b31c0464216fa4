"""A short fault run, and proof that its checker can fail."""

import pytest

from tests.chaos.checker import History, broken_promises
from tests.chaos.run import run


@pytest.mark.timeout(420)
@pytest.mark.parametrize("kind", ["redis", "postgresql"])
def test_a_short_fault_run_breaks_no_promise(kind, servers):
    history = run(servers, kind, seconds=30, seed=1)
    assert history.faults
    assert broken_promises(history) == {}


def test_the_checker_catches_broken_locks(servers):
    history = run(servers, "sqlite", seconds=12, seed=1, broken=True)
    assert set(broken_promises(history)) >= {"concurrency", "tokens", "interval", "rate", "slot doubled"}


def test_the_checker_catches_what_went_missing():
    slots = [{"event": "slot", "slot": f"2030-01-01T00:00:0{second}+00:00", "id": second} for second in (1, 3)]
    found = broken_promises(History(slots, unfinished=["call"], failed=["error"], exited=["log"]))
    assert set(found) == {"slot lost", "call never ended", "call failed", "process exited", "too little evidence"}


def test_the_checker_catches_unlocked_runs_dropped_work_and_frozen_rates():
    start = {"event": "start", "id": "call", "run": "run", "token": None}
    found = broken_promises(History([start], dropped=["call"], frozen=[1]))
    assert set(found) == {"ran without its lock", "started work dropped", "rate frozen", "too little evidence"}
