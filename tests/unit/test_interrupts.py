"""A soft time limit raises its exception wherever the task happens to be, which may be in our code."""

import contextlib
import itertools
import sys
from functools import partial

import pytest
from celery.exceptions import SoftTimeLimitExceeded

import celery_dblock
from celery_dblock import SingletonTask
from celery_dblock.util.threads import NativeEvent, Timer, heartbeat
from tests.support.racing import as_task, race


class WithBeforeStart(SingletonTask):
    def before_start(self, task_id, args, kwargs):
        """Having this hook makes the task take its lock earlier."""


def interrupted(call, number):
    """Make the call, and raise as it enters the function of ours with this number. Returns that function's name."""
    entered = []

    def trace(frame, *_):
        if frame.f_code.co_filename.startswith(celery_dblock.__path__[0]):
            entered.append(frame.f_code.co_name)
            if len(entered) == number:
                raise SoftTimeLimitExceeded

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        with contextlib.suppress(SoftTimeLimitExceeded):
            call()
    finally:
        sys.settrace(before)
    return entered[-1] if len(entered) == number else None


@pytest.mark.parametrize("base", [SingletonTask, WithBeforeStart])
def test_no_interrupt_leaves_a_lease_being_renewed_for_ever(base, app, dblock):
    task = as_task(app, lambda key: None, base=base, lock_ttl=60)
    task.apply([0])
    places = list(itertools.takewhile(bool, (interrupted(partial(task.apply, [n]), n) for n in range(1, 1000))))
    dblock.advance(50)
    dblock.advance(50)
    still_held = [place for number, place in enumerate(places, 1) if task.lock_status(number).holders]
    for job in heartbeat.jobs():
        heartbeat.cancel(job)
    assert still_held == []
    assert {"admit", "keep_alive", "release"} <= set(places)


@pytest.mark.parametrize("number", [2, 3])
def test_a_timer_that_is_interrupted_as_it_starts_still_runs_later_jobs(number):
    def in_a_process_that_ends_its_threads(*_):
        timer, ran = Timer(most_runners=1), NativeEvent()
        assert interrupted(lambda: timer.schedule(list, 0), number)
        timer.schedule(ran.set, 1)
        return ran.wait(30)

    assert race(1, in_a_process_that_ends_its_threads) == [True]
