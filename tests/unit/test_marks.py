"""The marks of unique, coalesced and debounced calls."""

from celery_dblock.locks import marks
from celery_dblock.locks.calls import Grant, Limits
from celery_dblock.util.units import HOUR, MILLISECOND, MINUTE, SECOND
from tests.support.one_key import Key


def test_a_lost_unique_call_blocks_only_until_its_mark_expires():
    key = Key(Limits(unique_ttl=MINUTE))
    assert key.send(marks.enqueue, "a", may_merge=True) is None
    assert key.send(marks.enqueue, "b", may_merge=True).holder == "a"
    key.now += MINUTE
    assert key.send(marks.enqueue, "c", may_merge=True) is None


def test_a_lost_coalesced_call_blocks_only_until_its_mark_expires():
    key = Key(Limits(ttl=HOUR))
    key.admit()
    assert [key.admit(key.call("coalesce")).action for _ in range(2)] == ["defer", "drop"]
    key.now += 2 * MINUTE
    assert key.admit(key.call("coalesce")).action == "defer"


def test_a_stream_cannot_supersede_the_call_that_reached_the_maximum():
    key = Key(Limits(debounce=SECOND, debounce_max=3 * SECOND))
    for number in range(12):
        key.send(marks.join_burst, str(number))
        key.now += 400 * MILLISECOND
    verdicts = [key.admit(key.call(task_id=str(number), noted=True)) for number in range(12)]
    assert [n for n, verdict in enumerate(verdicts) if isinstance(verdict, Grant)] == [7]
    assert verdicts[11].action == "defer"


def test_a_superseded_call_that_the_broker_hands_back_stays_superseded():
    key = Key(Limits(debounce=SECOND))
    key.send(marks.join_burst, "earlier")
    key.send(marks.join_burst, "later")
    assert key.admit(key.call(task_id="earlier", noted=True, resumed=True)).reason == "superseded"


def test_a_failed_publish_gives_the_burst_back_to_the_call_before():
    key = Key(Limits(debounce=SECOND))
    key.send(marks.join_burst, "sent")
    _, before = key.send(marks.join_burst, "unsent")
    key.apply(marks.withdraw, "unsent", before)
    key.now += SECOND
    assert isinstance(key.admit(key.call(task_id="sent", noted=True)), Grant)
