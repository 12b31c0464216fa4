"""Messages that carry the id of another."""

from types import NoneType

import pytest

from celery_dblock.policy import concurrency, duplicates
from celery_dblock.policy.model import Arrival, Discard, Drop, Limits, Outcome, Run, Wait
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
    ("is_result_missing", "age", "for_a_copy", "for_a_new_call"),
    [
        (False, SECOND, Discard, Discard),
        (True, SECOND, Wait, Wait),
        (True, 6 * SECOND, NoneType, Drop),
        (None, 6 * SECOND, Wait, Wait),
        (None, 2 * HOUR, Discard, Discard),
    ],
)
def test_only_a_copy_makes_up_for_a_result_that_stays_missing(is_result_missing, age, for_a_copy, for_a_new_call):
    key = Key(Limits(interval=3 * HOUR))
    key.release(key.admit(key.call(task_id="a")))
    key.now += age
    for arrival, wanted in [(Arrival.REDELIVERED, for_a_copy), (Arrival.FIRST, for_a_new_call)]:
        discard = key.admit(key.call(task_id="a", arrival=arrival))
        assert type(duplicates.reconsider(discard, is_result_missing)) is wanted


def test_of_two_messages_for_a_call_that_was_sent_again_only_one_runs():
    key = Key(Limits())
    key.apply(duplicates.note_resend, "a")
    key.release(key.admit(key.call(task_id="a")))
    key.now += 2 * HOUR
    assert isinstance(key.admit(key.call(task_id="a")), Discard)


def test_a_copy_whose_original_stored_no_result_runs():
    key = Key(Limits(interval=HOUR))
    key.release(key.admit(key.call(task_id="a")))
    assert isinstance(key.admit(key.call(task_id="a", arrival=Arrival.RESULT_LOST)), Run)
