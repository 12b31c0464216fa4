"""Messages that carry the id of another."""

from celery_dblock.locks import holders
from celery_dblock.locks.calls import Grant, Limits
from celery_dblock.util.units import HOUR, MILLISECOND, SECOND
from tests.support.one_key import Key


def test_slots_that_share_a_task_id_are_no_copies():
    key = Key(Limits(interval=2 * SECOND))
    first = key.now
    for number, lateness in enumerate([900, 5, 500, 0]):
        slot = first + number * 2 * SECOND
        key.now = slot + lateness * MILLISECOND
        assert key.release(key.admit(key.call(task_id="fixed", slot=slot, attempt=f"0.0.{slot}")))


def test_a_copy_waits_and_is_discarded_once_its_original_has_finished():
    key = Key(Limits(concurrency=5))
    original = key.admit(key.call(task_id="a"))
    assert key.admit(key.call(task_id="a"))[:2] == ("defer", "copy")
    key.release(original)
    assert key.admit(key.call(task_id="a", resumed=True)).action == "discard"


def test_a_copy_runs_if_its_original_died_even_within_the_interval():
    key = Key(Limits(interval=HOUR))
    key.admit(key.call(task_id="a"))
    key.admit(key.call(task_id="a"))
    key.apply(holders.bury, "a", "host", 1)
    assert isinstance(key.admit(key.call(task_id="a", resumed=True)), Grant)


def test_a_late_copy_does_not_slip_through_its_own_interval():
    key = Key(Limits(interval=HOUR))
    key.release(key.admit(key.call(task_id="a")))
    assert key.admit(key.call(task_id="a")).action == "discard"


def test_the_retry_of_an_attempt_that_ran_again_is_no_copy():
    key = Key(Limits())
    retry = {"task_id": "a", "attempt": "1.0", "is_retry": True, "resumed": True}
    first_retry = key.admit(key.call(**retry))
    key.admit(key.call(**retry))
    key.release(first_retry, "handed on")
    assert key.admit(key.call(**retry)).action == "discard"
    key.release(key.admit(key.call(task_id="a", resumed=True)), "handed on")
    assert isinstance(key.admit(key.call(**retry)), Grant)


def test_a_copy_that_keeps_coming_back_does_not_outwait_its_ending():
    key = Key(Limits(interval=10 * SECOND))
    key.release(key.admit(key.call(task_id="a")))
    for _ in range(200):
        key.now += 8 * SECOND
        assert key.admit(key.call(task_id="a", resumed=True)).action == "discard"


def test_an_earlier_slot_with_the_same_id_lets_no_copy_of_a_later_one_run():
    key = Key(Limits())
    later = key.admit(key.call(task_id="a", attempt="0.0.2"))
    key.admit(key.call(task_id="a", attempt="0.0.2"))
    key.release(later)
    key.release(key.admit(key.call(task_id="a", attempt="0.0.1")))
    assert key.admit(key.call(task_id="a", attempt="0.0.2", resumed=True)).action == "discard"


def test_an_id_that_is_used_again_runs_again():
    key = Key(Limits())
    key.release(key.admit(key.call(task_id="a")))
    assert isinstance(key.admit(key.call(task_id="a")), Grant)
