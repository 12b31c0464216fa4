"""The marks of unique, coalesced and debounced calls."""

from celery_dblock.policy import debounce, marks, unique
from celery_dblock.policy.model import Arrival, Drop, Limits, Run, Wait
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
        key.now += 400 * MILLISECOND
    decisions = [key.admit(key.call(task_id=str(number), joined_burst=True)) for number in range(12)]
    assert [n for n, decision in enumerate(decisions) if isinstance(decision, Run)] == [7]
    assert isinstance(decisions[11], Wait)


def test_a_superseded_call_that_the_broker_hands_back_stays_superseded():
    key = Key(Limits(debounce=SECOND))
    key.send(debounce.join_burst, "earlier")
    key.send(debounce.join_burst, "later")
    assert key.admit(key.call(task_id="earlier", joined_burst=True, arrival=Arrival.REDELIVERED)).reason == "superseded"


def test_a_failed_publish_gives_the_burst_back_to_the_call_before():
    key = Key(Limits(debounce=SECOND))
    key.send(debounce.join_burst, "sent")
    _, before = key.send(debounce.join_burst, "unsent")
    key.apply(marks.remove, "unsent", before)
    key.now += SECOND
    assert isinstance(key.admit(key.call(task_id="sent", joined_burst=True)), Run)
