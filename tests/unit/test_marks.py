"""The marks of unique, coalesced and debounced calls."""

import json

import pytest

from celery_dblock.policy import debounce, marks, unique
from celery_dblock.policy.model import Arrival, Drop, Limits, Outcome, Run, Wait
from celery_dblock.policy.record import Origin
from celery_dblock.util.units import HOUR, MILLISECOND, MINUTE, SECOND
from tests.support.one_key import Key


def test_a_lost_unique_call_blocks_only_until_its_mark_expires():
    key = Key(Limits(unique_ttl=MINUTE))
    assert key.send(unique.enqueue, "a", may_merge=True) is None
    assert key.send(unique.enqueue, "b", may_merge=True).holder == "a"
    key.now += MINUTE
    assert key.send(unique.enqueue, "c", may_merge=True) is None


def test_a_lost_coalesced_call_blocks_only_until_its_mark_expires():
    key = Key(Limits(ttl=HOUR))
    key.admit()
    assert [type(key.admit(key.call("coalesce"))) for _ in range(2)] == [Wait, Drop]
    key.now += 2 * MINUTE
    assert isinstance(key.admit(key.call("coalesce")), Wait)


def test_a_stream_cannot_supersede_the_call_that_reached_the_maximum():
    key = Key(Limits(debounce=SECOND, debounce_max=3 * SECOND))
    for number in range(12):
        key.send(debounce.join_burst, str(number))
        key.apply(debounce.note_sent, str(number))
        key.now += 400 * MILLISECOND
    decisions = [key.admit(key.call(task_id=str(number), joined_burst=True)) for number in range(12)]
    assert [n for n, decision in enumerate(decisions) if isinstance(decision, Run)] == [7]
    assert isinstance(decisions[11], Wait)


def test_a_superseded_call_that_the_broker_hands_back_stays_superseded():
    key = Key(Limits(debounce=SECOND))
    key.send(debounce.join_burst, "earlier")
    key.send(debounce.join_burst, "later")
    key.apply(debounce.note_sent, "later")
    assert key.admit(key.call(task_id="earlier", joined_burst=True, arrival=Arrival.REDELIVERED)).reason == "superseded"


def burst_of(*calls):
    """The first call has been sent, and the others have only joined the burst."""
    key = Key(Limits(debounce=SECOND))
    for call in calls:
        key.send(debounce.join_burst, call)
    key.now += 2 * SECOND
    return key


def arrive(key, call):
    return key.admit(key.call(task_id=call, joined_burst=True))


@pytest.mark.parametrize("failures", ["B", "BC", "CB", "BCD", "CBD", "DBC"])
def test_failed_publishes_give_the_burst_back_to_the_last_call_that_was_sent(failures):
    key = burst_of("A", *sorted(failures))
    for call in failures:
        key.apply(debounce.withdraw, call)
        key.apply(marks.remove, call)
    assert isinstance(arrive(key, "A"), Run)


@pytest.mark.parametrize("run_time", [0, 2 * HOUR])
def test_a_killed_run_is_not_superseded_by_a_call_that_was_never_sent(run_time):
    key = burst_of("A")
    key.release(arrive(key, "A"), Outcome.UNFINISHED)
    key.now += run_time
    key.send(debounce.join_burst, "B")
    key.apply(debounce.withdraw, "B")
    key.apply(marks.remove, "B")
    assert isinstance(arrive(key, "A"), Run)


def test_a_call_is_superseded_only_once_a_later_one_is_known_to_be_sent():
    key = burst_of("A", "B", "C")
    assert isinstance(arrive(key, "A"), Wait)
    key.apply(debounce.note_sent, "B")
    assert arrive(key, "A").reason == "superseded"
    assert isinstance(arrive(key, "B"), Wait)
    key.apply(debounce.withdraw, "C")
    assert isinstance(arrive(key, "B"), Run)


def test_a_message_that_arrives_supersedes_although_its_sender_never_said_that_it_was_sent():
    key = burst_of("A", "B")
    assert isinstance(arrive(key, "B"), Run)
    assert arrive(key, "A").reason == "superseded"


def test_a_sender_that_dies_before_it_publishes_does_not_cancel_the_burst():
    key = burst_of("A", "B")
    for _ in range(10):
        if not isinstance(decision := arrive(key, "A"), Wait):
            break
        key.now += decision.delay
    assert isinstance(decision, Run)


def test_calls_of_tasks_that_share_a_lock_merge_only_with_their_own():
    key, debit, credit = Key(Limits(interval=HOUR)), Origin("debit"), Origin("credit")

    def send(task_id, origin):
        earlier = key.send(unique.enqueue, task_id, may_merge=True, on_conflict="drop", origin=origin)
        return earlier and (earlier.reason, earlier.holder)

    assert [send("c1", credit), send("d1", debit), send("own", Origin())] == [None] * 3
    assert [send("c2", credit), send("d2", debit)] == [("queued", "c1"), ("queued", "d1")]
    run = key.admit(key.call(task_id="c1", origin=credit))
    assert key.admit(key.call(task_id="d1", origin=debit)).reason == "interval"
    assert [send("c3", credit), send("d3", debit)] == [("held", "c1"), None]
    key.release(run)
    key.apply(marks.remove, "d3")
    assert [send("c4", credit), send("d4", debit)] == [("interval", "c1"), None]
    assert set(json.loads(key.body)["origins"]) == {"c1", "d4"}
