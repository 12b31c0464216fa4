"""Messages that carry the id of another."""

import pytest

from celery_dblock.policy import concurrency, duplicates
from celery_dblock.policy.model import Arrival, Discard, Limits, Outcome, Run, Wait
from celery_dblock.util.units import HOUR, MILLISECOND, SECOND
from tests.support.one_key import Key


def test_slots_that_share_a_task_id_are_no_copies():
    key = Key(Limits(interval=2 * SECOND))
    first = key.now
    for number, lateness in enumerate([900, 5, 500, 0]):
        slot = first + number * 2 * SECOND
        key.now = slot + lateness * MILLISECOND
        assert key.release(key.admit(key.call(task_id="fixed", slot=slot)))


def test_a_copy_waits_and_is_discarded_once_its_original_has_finished():
    key = Key(Limits(concurrency=5))
    original = key.admit(key.call(task_id="a"))
    duplicate = key.admit(key.call(task_id="a"))
    assert (type(duplicate), duplicate.reason) == (Wait, "copy")
    key.release(original)
    assert isinstance(key.admit(key.call(task_id="a", arrival=Arrival.DUPLICATE)), Discard)


def test_a_copy_runs_if_its_original_died_even_within_the_interval():
    key = Key(Limits(interval=HOUR))
    key.admit(key.call(task_id="a"))
    key.admit(key.call(task_id="a"))
    key.apply(concurrency.release_dead_process, "a", "host", 1)
    assert isinstance(key.admit(key.call(task_id="a", arrival=Arrival.DUPLICATE)), Run)


def test_a_late_copy_does_not_slip_through_its_own_interval():
    key = Key(Limits(interval=HOUR))
    key.release(key.admit(key.call(task_id="a")))
    assert isinstance(key.admit(key.call(task_id="a")), Discard)


def test_the_retry_of_an_attempt_that_ran_again_is_no_copy():
    key = Key(Limits())
    retry = {"task_id": "a", "retries": 1, "arrival": Arrival.RETRY}
    first_retry = key.admit(key.call(**retry))
    key.admit(key.call(**retry))
    key.release(first_retry, Outcome.RETRY)
    assert isinstance(key.admit(key.call(**retry)), Discard)
    key.release(key.admit(key.call(task_id="a", arrival=Arrival.DUPLICATE)), Outcome.RETRY)
    assert isinstance(key.admit(key.call(**retry)), Run)


def test_a_copy_that_keeps_coming_back_is_still_recognised():
    key = Key(Limits(interval=10 * SECOND))
    key.release(key.admit(key.call(task_id="a")))
    for _ in range(200):
        key.now += 8 * SECOND
        assert isinstance(key.admit(key.call(task_id="a", arrival=Arrival.DUPLICATE)), Discard)


def test_an_earlier_slot_with_the_same_id_lets_no_copy_of_a_later_one_run():
    key = Key(Limits())
    later = key.admit(key.call(task_id="a", slot=2))
    key.admit(key.call(task_id="a", slot=2))
    key.release(later)
    key.release(key.admit(key.call(task_id="a", slot=1)))
    assert isinstance(key.admit(key.call(task_id="a", slot=2, arrival=Arrival.DUPLICATE)), Discard)


def test_an_id_that_is_used_again_runs_again():
    key = Key(Limits())
    key.release(key.admit(key.call(task_id="a")))
    assert isinstance(key.admit(key.call(task_id="a")), Run)


@pytest.mark.parametrize(
    ("is_result_missing", "age", "arrival"),
    [
        (False, SECOND, None),
        (True, SECOND, Arrival.DUPLICATE),
        (True, 6 * SECOND, Arrival.RESULT_LOST),
        (None, 6 * SECOND, Arrival.DUPLICATE),
        (None, 2 * HOUR, None),
    ],
)
def test_a_copy_is_kept_until_its_originals_result_is_known_to_be_stored(is_result_missing, age, arrival):
    assert duplicates.reconsider(Discard("finished", result_age=age), is_result_missing) is arrival


def test_a_copy_whose_original_stored_no_result_runs():
    key = Key(Limits(interval=HOUR))
    key.release(key.admit(key.call(task_id="a")))
    assert isinstance(key.admit(key.call(task_id="a", arrival=Arrival.RESULT_LOST)), Run)
