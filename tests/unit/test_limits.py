"""Concurrency, intervals and rates, under any order of events."""

import itertools
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_dblock.policy import concurrency, inspection
from celery_dblock.policy.model import Arrival, Drop, Limits, Run, Wait
from celery_dblock.util.units import HOUR, MILLISECOND, MINUTE, SECOND, Rate
from tests.support.one_key import Key

limits = st.builds(
    lambda **fields: Limits(**fields),
    concurrency=st.none() | st.integers(1, 4),
    interval=st.none() | st.integers(1, 3 * SECOND),
    rate=st.none() | st.builds(Rate, st.integers(1, 8), st.integers(SECOND, 5 * SECOND)),
    ttl=st.integers(SECOND, 4 * SECOND),
)
KINDS = ["drop", "defer", "coalesce", "retry", "release", "renew", "renew", "unlock"]
events = st.lists(
    st.tuples(
        st.sampled_from(list(itertools.product(KINDS, range(10)))),
        st.sampled_from([0, 0, 1, 10 * MILLISECOND, 300 * MILLISECOND, SECOND]) | st.integers(0, 5 * SECOND),
    ),
    min_size=20,
    max_size=80,
)


@settings(max_examples=300)
@given(limits, events)
def test_no_order_of_events_breaks_a_limit(limits, events):
    key = Key(limits)
    running, starts, first_starts = {}, [], []
    for (event, which), pause in events:
        key.now += pause
        run = list(running)[which % len(running)] if running else None
        if event == "release" and run:
            key.release(run)
            del running[run]
        elif event == "renew" and run and run.recorded:
            if key.apply(concurrency.renew, run.holder, limits.ttl):
                running[run] = key.now + limits.ttl
            else:
                del running[run]
        elif event == "unlock":
            key.apply(inspection.clear, False)
            assert not any(key.apply(concurrency.renew, g.holder, limits.ttl) for g in running if g.recorded)
            running.clear()
        elif event in ("drop", "defer", "coalesce", "retry"):
            call = key.call(retries=1, arrival=Arrival.RETRY) if event == "retry" else key.call(event)
            writes, decision = key.writes, key.admit(call)
            if isinstance(decision, Run):
                running[decision] = key.now + limits.ttl
                starts.append(decision.holder.token)
                first_starts += [] if event == "retry" else [key.now]
            elif event == "drop":
                assert (type(decision), key.writes) == (Drop, writes)
            elif event != "coalesce":
                assert isinstance(decision, Wait)
        assert sum(expires > key.now for expires in running.values()) <= (limits.concurrency or 1000)

    assert starts == sorted(set(starts))
    assert all(b - a >= (limits.interval or 0) for a, b in itertools.pairwise(first_starts))
    if rate := limits.rate:
        assert all(b - a > rate.period for a, b in zip(starts, starts[rate.starts :], strict=False))


@given(limits, st.integers(0, 10))
def test_an_idle_key_admits_and_a_lost_reply_changes_nothing(limits, earlier):
    key = Key(limits)
    for _ in range(earlier):
        key.admit(key.call("defer"))
    key.now += 6 * SECOND
    call = key.call()
    run, writes = key.admit(call, "owner"), key.writes
    assert isinstance(run, Run)
    # The start before its own is gone from the record, so a repeat that is undone errs on the strict side.
    again = replace(key.admit(call, "owner"), start_before=run.start_before, evicted=run.evicted)
    assert (again, key.writes) == (run, writes)


def test_a_call_that_one_limit_refuses_uses_up_nothing_of_another():
    key = Key(Limits(concurrency=1, rate=Rate(2, HOUR)))
    first = key.admit()
    assert {key.admit(key.call("defer")).reason for _ in range(10)} == {"held"}
    key.release(first)
    key.release(key.admit())
    assert key.admit().reason == "rate"


def test_the_record_does_not_grow_with_the_rate_or_the_backlog():
    key, largest = Key(Limits(concurrency=None, rate=Rate(3000, 10 * SECOND))), 0
    for _ in range(8000):
        key.now += 2 * MILLISECOND
        key.admit(key.call("defer"))
        largest = max(largest, len(key.body))
    assert largest < 3500


def test_parts_from_a_later_release_are_kept():
    key = Key(Limits())
    key.body, key.expires = '{"later": [1, {"a": 2}]}', key.now + HOUR
    key.release(key.admit())
    assert json.loads(key.body) == {"later": [1, {"a": 2}]}


def test_a_failed_run_counts_for_the_interval_and_its_own_retry_passes():
    key = Key(Limits(interval=MINUTE))
    key.release(key.admit(key.call(task_id="a")))
    assert key.admit().reason == "interval"
    key.now += 50 * SECOND
    key.release(key.admit(key.call(task_id="a", retries=1, arrival=Arrival.RETRY)))
    key.now += 10 * SECOND
    assert isinstance(key.admit(), Run)


def test_slots_one_interval_apart_all_run_however_unevenly_they_arrive():
    key = Key(Limits(interval=2 * SECOND))
    first = key.now
    for number, lateness in enumerate([1900, 5, 1500, 0, 700]):
        slot = first + number * 2 * SECOND
        key.now = slot + lateness * MILLISECOND
        key.release(key.admit(key.call(slot=slot)))
    assert key.admit(key.call(slot=slot + SECOND)).reason == "interval"


def test_a_rate_with_a_shorter_period_takes_over_and_the_old_one_lapses():
    key = Key(Limits(concurrency=None, rate=Rate(1000, HOUR)))
    key.admit()
    key.limits, admitted = Limits(concurrency=None, rate=Rate(10, SECOND)), 0
    for _ in range(1000):
        key.now += 10 * MILLISECOND
        admitted += isinstance(key.admit(), Run)
    assert 90 <= admitted <= 100
    key.now += 2 * HOUR
    key.admit()
    assert len(json.loads(key.body)["windows"]) == 1


def test_starts_of_a_task_with_other_limits_count_on_a_shared_lock():
    key = Key(hourly := Limits(rate=Rate(2, HOUR)))
    key.release(key.admit())
    key.limits = Limits(rate=Rate(5, SECOND))
    key.release(key.admit())
    key.limits, key.now = hourly, key.now + MINUTE
    assert key.admit().reason == "rate"


@pytest.mark.parametrize(("limit", "renewed"), [(1, False), (2, True)])
def test_a_lease_that_the_store_lost_comes_back_only_if_there_is_room(limit, renewed):
    key = Key(Limits(concurrency=limit, ttl=MINUTE))
    forgotten = key.admit()
    key.body = "{}"
    assert isinstance(key.admit(), Run)
    assert key.apply(concurrency.renew, forgotten.holder, MINUTE) is renewed
    assert not isinstance(key.admit(), Run)


def test_a_small_rate_counts_each_start_from_its_own_time():
    key = Key(Limits(concurrency=None, rate=Rate(30, SECOND)))
    first = key.now
    for _ in range(30):
        key.admit()
        key.now += MILLISECOND
    key.now = first + 1020 * MILLISECOND + 100
    assert [type(key.admit()) for _ in range(2)] == [Run, Drop]
