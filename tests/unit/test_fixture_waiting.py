"""The ``dblock`` fixture shows that a call has waited, and runs it when the clock advances."""

import pytest

from celery_dblock import LockBusy, Locks, SingletonTask, TaskDropped, ThrottledTask
from tests.support.racing import as_task


@pytest.fixture
def define(app, dblock):
    def define(base=ThrottledTask, **options):
        runs = []
        task = as_task(app, lambda value: runs.append(value) or value, name="job", base=base, **options)
        return task, runs

    return define


def test_a_call_over_the_rate_waits_until_the_clock_has_moved_far_enough(define, dblock, heard):
    (task, runs), deferrals = define(lock_rate="2/m"), heard("task_deferred")
    calls = [dblock.send(task, number) for number in range(5)]
    assert [(call.has_waited, call.state) for call in calls] == [(False, "SUCCESS")] * 2 + [(True, "PENDING")] * 3
    assert [each["task_id"] for each in deferrals] == [call.id for call in calls[2:]]
    assert [each.task_id for each in Locks(task.app).waiting("job")] == [call.id for call in calls[2:]]
    with pytest.raises(LockBusy, match="still parked"):
        calls[2].get()
    dblock.advance("59s")
    assert (runs, task.lock_status(0).waiting) == ([0, 1], 3)
    dblock.advance("2s")
    assert (runs, task.lock_status(0).waiting) == ([0, 1, 2, 3], 1)
    dblock.advance("1h")
    assert [call.get() for call in calls] == list(range(5))
    assert not dblock.send(task, 5).has_waited


def test_one_advance_runs_each_call_at_its_own_time(define, dblock):
    task, runs = define(lock_interval="1 day")
    for number in range(4):
        dblock.send(task, number)
    dblock.advance("50h")
    assert runs == [0, 1, 2]


@pytest.mark.parametrize("options", [{"lock_on_conflict": "defer"}, {"lock_ordered": True}], ids=str)
def test_calls_behind_a_holder_run_in_order_once_it_has_gone(define, dblock, options):
    task, runs = define(SingletonTask, lock_key=[], **options)
    with dblock.hold(task, 0):
        for number in range(3):
            dblock.send(task, number)
        dblock.advance("1h")
        assert runs == []
    dblock.advance(0)
    assert runs == [0, 1, 2]


def test_a_coalesced_call_keeps_its_mark_for_as_long_as_it_is_parked(define, dblock):
    task, runs = define(SingletonTask, lock_key=[], lock_on_conflict="coalesce")
    with dblock.hold(task, 0):
        dblock.send(task, "first")
        dblock.advance("3 days")
        with pytest.raises(TaskDropped, match="another call is waiting"):
            dblock.send(task, "second").get()
    dblock.advance(0)
    assert runs == ["first"]


def test_of_a_debounced_burst_the_last_call_runs_after_the_pause(define, dblock):
    task, runs = define(lock_key=[], lock_debounce="1m")
    calls = [dblock.send(task, number) for number in range(3)]
    dblock.advance("59s")
    assert runs == []
    dblock.advance("2s")
    assert (runs, [call.state for call in calls]) == ([2], ["REVOKED", "REVOKED", "SUCCESS"])


def test_a_purged_call_is_revoked(define, dblock):
    task, runs = define(lock_rate="1/m")
    last = [dblock.send(task, number) for number in range(2)][-1]
    assert Locks(task.app).purge("job") == 1
    dblock.advance("1h")
    assert (runs, last.state) == ([0], "REVOKED")
