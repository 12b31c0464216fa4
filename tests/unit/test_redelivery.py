"""A message that the broker hands back is dropped like a new one, but only if it is sure never to have started."""

import json

import pytest

from celery_dblock.policy import concurrency, inspection
from celery_dblock.policy.model import Arrival, Discard, Drop, Limits, Outcome, Run, Wait
from celery_dblock.util.units import DAY, HOUR, MINUTE
from tests.support.one_key import Key


def call(key, task_id, arrival=Arrival.FIRST, on_conflict="drop", leaves_trace=True):
    return key.admit(key.call(on_conflict, task_id, arrival=arrival, leaves_trace=leaves_trace))


@pytest.mark.parametrize("limits", [Limits(), Limits(interval=HOUR)], ids=["held", "interval"])
def test_a_message_that_was_only_prefetched_is_dropped(limits):
    key = Key(limits)
    run = call(key, "first")
    if limits.interval:
        key.release(run)
    assert isinstance(call(key, "prefetched", Arrival.REDELIVERED), Drop)


def test_a_message_that_was_only_prefetched_is_coalesced():
    key = Key(Limits())
    assert [type(call(key, name, on_conflict="coalesce")) for name in ("first", "second")] == [Run, Wait]
    assert call(key, "prefetched", Arrival.REDELIVERED, "coalesce").reason == "coalesced"


def pass_time(key, duration):
    key.now += duration


DEATHS = {
    "its child is killed": lambda key, run: key.apply(concurrency.release_dead_process, "cut short", "host", 1),
    "it puts its message back": lambda key, run: key.release(run, Outcome.UNFINISHED),
    "its worker is killed": lambda key, run: pass_time(key, 2 * MINUTE),
    "its worker is killed and it returns days later": lambda key, run: pass_time(key, 3 * DAY),
    "it is unlocked by hand": lambda key, run: (key.apply(inspection.clear, True), pass_time(key, DAY)),
    "its child is killed after the release": lambda key, run: (
        key.release(run),
        key.apply(concurrency.release_dead_process, "cut short", "host", 1, True),
    ),
}


@pytest.mark.parametrize("death", DEATHS)
@pytest.mark.parametrize("arrival", [Arrival.REDELIVERED, Arrival.FIRST], ids=["flagged", "not flagged, as on SQS"])
def test_a_run_that_was_cut_short_waits_and_then_leaves_nothing_behind(death, arrival):
    key = Key(Limits())
    DEATHS[death](key, call(key, "cut short"))
    other = call(key, "other")
    assert isinstance(call(key, "cut short", arrival), Wait)
    key.release(other)
    key.release(call(key, "cut short", arrival))
    assert "unfinished" not in key.body


@pytest.mark.parametrize("doubt", ["the holder left no trace", "a run without a trace was evicted"])
def test_beside_workers_of_an_earlier_release_it_waits(doubt):
    key = Key(Limits())
    call(key, "old", leaves_trace=False)
    if "evicted" in doubt:
        key.now += 2 * MINUTE
        call(key, "new")
    assert isinstance(call(key, "unknown", Arrival.REDELIVERED), Wait)


def test_when_there_are_too_many_deaths_to_name_every_message_waits():
    key = Key(Limits())
    for number in range(500):
        key.release(call(key, f"dead {number}"), Outcome.UNFINISHED)
    call(key, "running")
    assert isinstance(call(key, "dead 0", Arrival.REDELIVERED), Wait)
    assert len(json.loads(key.body)["unfinished"]) < 110


def test_if_a_run_may_go_without_its_lock_a_missing_trace_proves_nothing():
    key = Key(Limits())
    call(key, "running")
    handed_back = key.call("drop", arrival=Arrival.REDELIVERED, leaves_trace=True, may_run_unlocked=True)
    assert isinstance(key.admit(handed_back), Wait)


@pytest.mark.parametrize(("has_duplicate", "decision"), [(False, Discard), (True, Run)])
def test_after_a_kill_that_no_broker_hands_back_only_a_waiting_copy_passes_the_interval(has_duplicate, decision):
    key = Key(Limits(interval=HOUR))
    call(key, "fixed", leaves_trace=False)
    if has_duplicate:
        call(key, "fixed", leaves_trace=False)
    key.apply(concurrency.release_dead_process, "fixed", "host", 1, False, False)
    assert isinstance(call(key, "fixed", leaves_trace=False), decision)
