"""The pure rules, under any order of events."""

import heapq
import itertools
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_dblock.locks import holders, marks, rules, turns
from celery_dblock.locks.calls import Call, Grant, Limits
from celery_dblock.locks.state import LockState
from celery_dblock.units import HOUR, MILLISECOND, MINUTE, SECOND, Rate


class Key:
    """One record and a clock. Each rule's data goes through JSON, as in a store."""

    def __init__(self, limits):
        self.limits, self.now = limits, 10**15
        self.body, self.expires, self.writes, self.calls = "{}", 0, 0, 0

    def apply(self, change, *arguments):
        self.now += 1
        data = json.loads(self.body) if self.expires > self.now else {}
        verdict, data, expires = LockState.rule(change, *arguments)(data, self.now)
        if data is not None:
            self.body, self.expires, self.writes = json.dumps(data), expires, self.writes + 1
        return verdict

    def call(self, policy="drop", **fields):
        self.calls += 1
        return Call(
            self.limits, policy, f"owner{self.calls}", **{"task_id": f"id{self.calls}", "queues": True, **fields}
        )

    def admit(self, call=None):
        return self.apply(rules.admit, call or self.call(), "host", 1)

    def release(self, grant, outcome="result"):
        return self.apply(holders.hand_back, grant.holder, outcome)

    def send(self, rule, task_id, **fields):
        return self.apply(rule, marks.Sending(self.limits, task_id, 0, **fields))


limits = st.builds(
    Limits,
    concurrency=st.none() | st.integers(1, 4),
    interval=st.none() | st.integers(1, 3 * SECOND),
    rate=st.none() | st.builds(Rate, st.integers(1, 8), st.integers(SECOND, 5 * SECOND)),
    ttl=st.integers(SECOND, 4 * SECOND),
)
events = st.lists(
    st.tuples(
        st.sampled_from(["drop", "defer", "coalesce", "retry", "release", "renew", "renew", "unlock"]),
        st.integers(0, 9),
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
    for event, which, pause in events:
        key.now += pause
        grant = list(running)[which % len(running)] if running else None
        if event == "release" and grant:
            key.release(grant)
            del running[grant]
        elif event == "renew" and grant and grant.recorded:
            if key.apply(holders.renew, grant.holder, limits.ttl):
                running[grant] = key.now + limits.ttl
            else:
                del running[grant]
        elif event == "unlock":
            key.apply(holders.clear, False)
            assert not any(key.apply(holders.renew, g.holder, limits.ttl) for g in running if g.recorded)
            running.clear()
        elif event in ("drop", "defer", "coalesce", "retry"):
            call = key.call(is_retry=True, resumed=True) if event == "retry" else key.call(event)
            writes, verdict = key.writes, key.admit(call)
            if isinstance(verdict, Grant):
                running[verdict] = key.now + limits.ttl
                starts.append(verdict.holder.token)
                first_starts += [] if event == "retry" else [key.now]
            elif event == "drop":
                assert (verdict.action, key.writes) == ("drop", writes)
            elif event != "coalesce":
                assert verdict.action == "defer"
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
    grant, writes = key.admit(call), key.writes
    assert isinstance(grant, Grant)
    assert (key.admit(call), key.writes) == (grant, writes)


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
    key.release(key.admit(key.call(task_id="a", attempt="1.0", is_retry=True, resumed=True)))
    key.now += 10 * SECOND
    assert isinstance(key.admit(), Grant)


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
        admitted += isinstance(key.admit(), Grant)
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


def test_slots_that_share_a_task_id_are_no_copies():
    key = Key(Limits(interval=2 * SECOND))
    first = key.now
    for number, lateness in enumerate([900, 5, 500, 0]):
        slot = first + number * 2 * SECOND
        key.now = slot + lateness * MILLISECOND
        assert key.release(key.admit(key.call(task_id="fixed", slot=slot, attempt=f"0.0.{slot}")))


class TestCopies:
    def test_a_copy_waits_and_is_discarded_once_its_original_has_finished(self):
        key = Key(Limits(concurrency=5))
        original = key.admit(key.call(task_id="a"))
        assert key.admit(key.call(task_id="a"))[:2] == ("defer", "copy")
        key.release(original)
        assert key.admit(key.call(task_id="a", resumed=True)).action == "discard"

    def test_a_copy_runs_if_its_original_died_even_within_the_interval(self):
        key = Key(Limits(interval=HOUR))
        key.admit(key.call(task_id="a"))
        key.admit(key.call(task_id="a"))
        key.apply(holders.bury, "a", "host", 1)
        assert isinstance(key.admit(key.call(task_id="a", resumed=True)), Grant)

    def test_a_late_copy_does_not_slip_through_its_own_interval(self):
        key = Key(Limits(interval=HOUR))
        key.release(key.admit(key.call(task_id="a")))
        assert key.admit(key.call(task_id="a")).action == "discard"

    def test_the_retry_of_an_attempt_that_ran_again_is_no_copy(self):
        key = Key(Limits())
        retry = {"task_id": "a", "attempt": "1.0", "is_retry": True, "resumed": True}
        first_retry = key.admit(key.call(**retry))
        key.admit(key.call(**retry))
        key.release(first_retry, "handed on")
        assert key.admit(key.call(**retry)).action == "discard"
        key.release(key.admit(key.call(task_id="a", resumed=True)), "handed on")
        assert isinstance(key.admit(key.call(**retry)), Grant)

    def test_a_copy_that_keeps_coming_back_does_not_outwait_its_ending(self):
        key = Key(Limits(interval=10 * SECOND))
        key.release(key.admit(key.call(task_id="a")))
        for _ in range(200):
            key.now += 8 * SECOND
            assert key.admit(key.call(task_id="a", resumed=True)).action == "discard"

    def test_an_earlier_slot_with_the_same_id_lets_no_copy_of_a_later_one_run(self):
        key = Key(Limits())
        later = key.admit(key.call(task_id="a", attempt="0.0.2"))
        key.admit(key.call(task_id="a", attempt="0.0.2"))
        key.release(later)
        key.release(key.admit(key.call(task_id="a", attempt="0.0.1")))
        assert key.admit(key.call(task_id="a", attempt="0.0.2", resumed=True)).action == "discard"

    def test_an_id_that_is_used_again_runs_again(self):
        key = Key(Limits())
        key.release(key.admit(key.call(task_id="a")))
        assert isinstance(key.admit(key.call(task_id="a")), Grant)


class TestMarks:
    def test_a_lost_unique_call_blocks_only_until_its_mark_expires(self):
        key = Key(Limits(unique_ttl=MINUTE))
        assert key.send(marks.enqueue, "a", may_merge=True) is None
        assert key.send(marks.enqueue, "b", may_merge=True).holder == "a"
        key.now += MINUTE
        assert key.send(marks.enqueue, "c", may_merge=True) is None

    def test_a_lost_coalesced_call_blocks_only_until_its_mark_expires(self):
        key = Key(Limits(ttl=HOUR))
        key.admit()
        assert [key.admit(key.call("coalesce")).action for _ in range(2)] == ["defer", "drop"]
        key.now += 2 * MINUTE
        assert key.admit(key.call("coalesce")).action == "defer"

    def test_a_stream_cannot_supersede_the_call_that_reached_the_maximum(self):
        key = Key(Limits(debounce=SECOND, debounce_max=3 * SECOND))
        for number in range(12):
            key.send(marks.join_burst, str(number))
            key.now += 400 * MILLISECOND
        verdicts = [key.admit(key.call(task_id=str(number), noted=True)) for number in range(12)]
        assert [n for n, verdict in enumerate(verdicts) if isinstance(verdict, Grant)] == [7]
        assert verdicts[11].action == "defer"

    def test_a_superseded_call_that_the_broker_hands_back_stays_superseded(self):
        key = Key(Limits(debounce=SECOND))
        key.send(marks.join_burst, "earlier")
        key.send(marks.join_burst, "later")
        assert key.admit(key.call(task_id="earlier", noted=True, resumed=True)).reason == "superseded"

    def test_a_failed_publish_gives_the_burst_back_to_the_call_before(self):
        key = Key(Limits(debounce=SECOND))
        key.send(marks.join_burst, "sent")
        _, before = key.send(marks.join_burst, "unsent")
        key.apply(marks.withdraw, "unsent", before)
        key.now += SECOND
        assert isinstance(key.admit(key.call(task_id="sent", noted=True)), Grant)


def drain(key, calls, run_time):
    """Play a backlog out on workers that never lack room. Returns its length in time, and the deliveries a call."""
    began, deliveries = key.now, 0
    agenda = [(began + number * 2 * MILLISECOND, number, key.call("defer"), None) for number in range(calls)]
    while agenda:
        at, number, item, give_up = heapq.heappop(agenda)
        key.now = max(key.now, at)
        if isinstance(item, Grant):
            key.release(item)
            continue
        if give_up is None:
            deliveries, give_up = deliveries + 1, key.now + turns.NEARLY
        item.patience = max(give_up - key.now, 0)
        if isinstance(verdict := key.admit(item), Grant):
            heapq.heappush(agenda, (key.now + run_time(), number, verdict, None))
        else:
            item.turn = verdict.turn
            heapq.heappush(
                agenda, (key.now + verdict.delay, number, item, give_up if verdict.delay <= item.patience else None)
            )
    return key.now - began, deliveries / calls


@pytest.mark.parametrize("calls", [200, 2000])
@pytest.mark.parametrize(
    ("limits", "each", "spread"),
    [
        (Limits(concurrency=None, rate=Rate(30, SECOND)), SECOND // 30, 0),
        (Limits(interval=SECOND), SECOND, 0),
        (Limits(concurrency=1), 100 * MILLISECOND, 0),
        (Limits(concurrency=1), 2 * SECOND, 0),
        (Limits(concurrency=4), 100 * MILLISECOND, 0.9),
    ],
)
def test_turns_drain_a_backlog_in_few_deliveries(limits, each, spread, calls):
    generator = random.Random(1)
    run = MILLISECOND if limits.rate or limits.interval else each * limits.concurrency
    took, deliveries = drain(Key(limits), calls, lambda: round(run * generator.uniform(1 - spread, 1 + spread)))
    assert took <= 1.35 * calls * each
    assert deliveries <= 4


@pytest.mark.parametrize("pause", [300 * MILLISECOND, 10 * SECOND])
def test_a_line_of_calls_that_never_come_back_does_not_keep_later_ones_waiting(pause):
    key = Key(Limits(concurrency=None, rate=Rate(2, SECOND)))
    for _ in range(1000):
        key.admit(key.call("defer"))
    key.now += pause
    assert drain(key, 6, lambda: 1)[0] < 8 * SECOND


@pytest.mark.parametrize(("concurrency", "renewed"), [(1, False), (2, True)])
def test_a_lease_that_the_store_lost_comes_back_only_if_there_is_room(concurrency, renewed):
    key = Key(Limits(concurrency=concurrency, ttl=MINUTE))
    forgotten = key.admit()
    key.body = "{}"
    assert isinstance(key.admit(), Grant)
    assert key.apply(holders.renew, forgotten.holder, MINUTE) is renewed
    assert not isinstance(key.admit(), Grant)
