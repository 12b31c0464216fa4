"""How the lanes of one lock take turns."""

import pytest

from celery_dblock.policy import admit, lanes, marks, waiters
from celery_dblock.policy.model import Drop, Limits, Parking, Run, Wait
from celery_dblock.util.units import DAY, HOUR, MINUTE, SECOND, Rate
from tests.support.one_key import Key


def newcomer(key, lane, on_conflict="defer", **fields):
    return key.call(on_conflict, **fields)._replace(parking=Parking(lane, "route"), waits_in_broker=False)


def from_lane(key, lane, lateness=0):
    return newcomer(key, lane)._replace(parking=Parking(lane, "route", True, lateness))


def advice(key, lane, has_offers=False):
    def ask(record, now):
        attempt = from_lane(key, lane)
        advice = lanes.advise(record, now, attempt, admit.check_limits(record, now, attempt))
        lanes.enrol(record, now, attempt, advice.wait, has_offers, reserves=False)
        return advice

    return key.apply(ask)


def waiting_for_a_mutex(*names):
    """A mutex that has just been released, with some lanes that it refused."""
    key = Key(Limits(concurrency=1, ttl=HOUR))
    run = key.admit()
    for name in names:
        assert isinstance(key.admit(newcomer(key, name)), Wait)
    key.release(run)
    return key


def order_of(key):
    return key.apply(lambda record, now: [waiter.lane for waiter in record.lanes])


@pytest.mark.parametrize("lane", ["a", "b"])
def test_a_newcomer_does_not_pass_a_lane_although_the_lock_is_free(lane):
    key = waiting_for_a_mutex("a")
    assert key.admit(newcomer(key, lane)).reason == "held"
    assert isinstance(key.admit(from_lane(key, "a")), Run)


def test_a_newcomer_never_passes_its_own_lane_however_long_that_has_had_no_worker():
    key = waiting_for_a_mutex("a")
    key.now += 10 * HOUR
    assert isinstance(key.admit(newcomer(key, "a")), Wait)
    key.apply(waiters.leave, "a")
    assert isinstance(key.admit(newcomer(key, "a")), Run)


def test_further_newcomers_to_a_lane_cost_no_write():
    key = waiting_for_a_mutex("a")
    key.admit(from_lane(key, "a"))
    writes = key.writes
    assert all(isinstance(key.admit(newcomer(key, "a")), Wait) for _ in range(5))
    assert key.writes == writes


def test_lanes_start_one_call_each_in_turn_whichever_asks_first():
    key, starts = waiting_for_a_mutex("a", "b", "c"), []
    for _ in range(7):
        [(lane, run)] = [(lane, run) for lane in "cba" if isinstance(run := key.admit(from_lane(key, lane)), Run)]
        starts.append(lane)
        key.now += 10 * SECOND
        key.release(run)
    assert "".join(starts) == "abcabca"


def test_a_lane_that_misses_its_turn_holds_up_the_others_once_and_keeps_its_place():
    key = waiting_for_a_mutex("absent", "b")
    assert advice(key, "b").starts == 0
    key.now += lanes.TURN
    for _ in range(3):
        assert advice(key, "b")[:3] == (1, None, False)
        key.release(key.admit(from_lane(key, "b")))
    run = key.admit(from_lane(key, "b"))
    assert advice(key, "absent").wait.reason == "held"
    key.release(run)
    assert (advice(key, "b").starts, advice(key, "absent").starts) == (0, 1)


def test_a_lane_whose_worker_was_too_busy_for_its_turn_gets_a_longer_one():
    key = waiting_for_a_mutex("slow", "b")
    key.now += 5 * SECOND
    run = key.admit(from_lane(key, "b"))
    assert isinstance(key.admit(from_lane(key, "slow", lateness=5 * SECOND)), Wait)
    key.release(run)
    key.now += 5 * SECOND
    assert isinstance(key.admit(from_lane(key, "b")), Wait)
    assert isinstance(key.admit(from_lane(key, "slow", lateness=5 * SECOND)), Run)


def test_room_for_several_calls_is_shared_out():
    key = Key(Limits(concurrency=None, rate=Rate(7, SECOND)))
    for _ in range(7):
        key.admit()
    assert [advice(key, lane).wait.reason for lane in "abc"] == ["rate"] * 3
    key.now += 2 * SECOND
    assert [advice(key, lane).starts for lane in "abc"] == [3, 2, 2]
    assert isinstance(key.admit(from_lane(key, "c")), Run)


def test_a_call_that_would_be_dropped_is_judged_by_the_limits_alone():
    key = waiting_for_a_mutex("a")
    assert isinstance(key.admit(newcomer(key, "a", "drop")), Run)
    assert isinstance(key.admit(newcomer(key, "b", "drop")), Drop)
    assert order_of(key) == ["a"]


def test_a_retry_passes_calls_that_wait_for_an_interval():
    key = Key(Limits(interval=HOUR))
    key.release(key.admit())
    assert key.admit(newcomer(key, "a")).reason == "interval"
    assert isinstance(key.admit(newcomer(key, "a", retries=1)), Run)


@pytest.mark.parametrize("waits_in_broker", [False, True])
def test_a_call_that_cannot_be_parked_takes_one_turn_as_a_lane_of_its_own(waits_in_broker):
    key = waiting_for_a_mutex("a")
    own = key.call("defer")._replace(waits_in_broker=waits_in_broker)
    assert isinstance(key.admit(own), Wait)
    key.release(key.admit(from_lane(key, "a")))
    assert isinstance(key.admit(from_lane(key, "a")), Wait)
    assert isinstance(key.admit(own), Run)
    assert order_of(key) == ["a"]


def test_such_calls_leave_no_trace_without_a_backlog_and_a_bounded_one_with_it():
    key = Key(Limits())
    key.admit()
    key.admit(key.call("defer"))
    assert order_of(key) == []
    key.admit(newcomer(key, "a"))
    for _ in range(50):
        key.admit(key.call("defer"))
    assert len(order_of(key)) == 9
    key.now += 10 * MINUTE
    assert order_of(key) == ["a"]


def test_a_release_begins_the_turn_only_of_lanes_that_wait_for_it():
    key = Key(Limits(concurrency=2, rate=Rate(1, HOUR)))
    run = key.admit()
    assert key.admit(newcomer(key, "a")).reason == "rate"
    key.release(run)
    assert key.apply(lambda record, now: record.lanes[0].turn_ends) == 0


def test_a_pinned_mark_outlasts_any_wait_and_one_that_came_since_is_not_unpinned():
    key = Key(Limits(ttl=100 * DAY))
    key.admit()
    key.admit(newcomer(key, "a", "coalesce", task_id="parked"))
    key.apply(marks.pin, "parked")
    key.now += 90 * DAY
    assert key.admit(newcomer(key, "a", "coalesce")).reason == "coalesced"
    for length in (MINUTE, DAY):
        key.apply(marks.unpin, "parked", length)
    key.now += 2 * MINUTE
    assert key.apply(lambda record, now: record.pending) is None
