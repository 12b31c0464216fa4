"""``lock_done_for``."""

import pytest

from celery_dblock import Limit, LockBusy, SingletonTask, TaskDropped
from celery_dblock.policy import concurrency, duplicates
from celery_dblock.policy.model import Arrival, Discard, Drop, Limits, Outcome, Run
from celery_dblock.util.units import DAY, HOUR
from tests.support.commands import run
from tests.support.one_key import Key
from tests.support.racing import as_task


@pytest.fixture
def define(app, dblock):
    def define(name="charge", **options):
        options = {"lock_key": "invoice", "lock_done_for": "62 days", **options}
        return as_task(app, lambda invoice, amount=1: 1 / amount, name=name, base=SingletonTask, **options)

    return define


def test_only_a_success_counts_and_only_for_so_long(app, define, dblock):
    charge = define()
    assert [charge.apply([7, amount]).state for amount in (0, 1, 1)] == ["FAILURE", "SUCCESS", "REVOKED"]
    assert charge.apply([8]).successful()
    dblock.advance("61 days")
    with pytest.raises(TaskDropped) as caught:
        charge.apply([7]).get()
    assert (caught.value.reason, round(caught.value.retry_after)) == ("done", 86400)
    assert "a run has already succeeded" in run(app, "show", "charge:7").stdout
    with pytest.raises(LockBusy, match="already succeeded"):
        charge(7)
    dblock.advance("1 day")
    assert charge.apply([7]).successful()


@pytest.mark.parametrize(
    "options", [{}, {"lock_limits": [Limit("bank", rate="2/day")]}, {"lock_ordered": True}], ids=str
)
def test_calls_that_were_waiting_are_dropped_at_once(define, dblock, options):
    charge = define(lock_on_conflict="defer", **options)
    with dblock.hold(charge, 7):
        calls = [dblock.send(charge, 7, amount) for amount in (0, 1, 1, 1)]
    dblock.advance(0)
    assert [call.state for call in calls] == ["FAILURE", "SUCCESS", "REVOKED", "REVOKED"]


def test_reset_lock_forgets_it_and_unlock_does_not(define):
    (charge := define())(7)
    assert (charge.unlock(7), charge.apply([7]).state) == (False, "REVOKED")
    assert (charge.reset_lock(7), charge.apply([7]).state) == (True, "SUCCESS")


def test_a_task_that_shares_the_lock_without_the_option_is_not_stopped(define):
    define()(7)
    assert define("refund", lock_name="charge", lock_done_for=None, lock_on_conflict="defer")(7) == 1


def done_key():
    key = Key(Limits(done_for=DAY))
    key.apply(concurrency.release_if_held, key.admit(key.call(task_id="first")).holder, Outcome.SUCCESS, DAY)
    return key


@pytest.mark.parametrize("arrival", Arrival)
def test_nothing_else_runs_however_it_has_come(arrival):
    key = done_key()
    decision = key.admit(key.call("defer", arrival=arrival))
    assert (type(decision), decision.reason, decision.holder) == (Drop, "done", "first")


@pytest.mark.parametrize("arrival", Arrival)
def test_a_copy_leaves_the_result_alone_and_does_not_run_even_if_that_is_missing(arrival):
    key = done_key()
    key.now += HOUR
    decision = key.admit(key.call(task_id="first", arrival=arrival))
    assert isinstance(duplicates.reconsider(decision, is_result_missing=False), Discard)
    assert duplicates.reconsider(decision, is_result_missing=True).reason == "done"


def test_a_run_that_succeeds_after_losing_its_lease_counts():
    key = Key(Limits(done_for=DAY))
    late = key.admit()
    key.now += HOUR // 2
    other = key.admit()
    assert isinstance(other, Run)
    assert not key.apply(concurrency.release_if_held, late.holder, Outcome.SUCCESS, DAY)
    key.release(other)
    assert key.admit().reason == "done"
