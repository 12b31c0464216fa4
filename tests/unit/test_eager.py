"""Eager mode, direct calls, `lock()` and the pytest fixture."""

import time
import uuid

import pytest
from celery import Task, chain
from celery.exceptions import Ignore, Reject

from celery_dblock import LockBusy, SingletonTask, TaskDropped, ThrottledTask, lock
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest

WAYS = {
    "delay": lambda task, *args: task.delay(*args).get(),
    "apply": lambda task, *args: task.apply(args).get(),
    "direct": lambda task, *args: task(*args),
}
every_way = pytest.mark.parametrize("call", WAYS.values(), ids=WAYS)


@pytest.fixture
def define(make_app, dblock):
    app = make_app(task_always_eager=True)

    def make(function=lambda *args: "ran", name="task", base=SingletonTask, **options):
        return as_task(app, function, name=name, base=base, **options)

    make.app = app
    return make


@every_way
def test_a_call_that_raises_leaves_no_lock(define, call):
    task = define(lambda divisor: 1 / divisor, lock_key=[], lock_on_conflict="drop")
    with pytest.raises(ZeroDivisionError):
        call(task, 0)
    assert call(task, 1) == 1
    assert task.lock_status(1).holders == []


@pytest.mark.parametrize("way_out", [Ignore, Reject, SystemExit, KeyboardInterrupt])
def test_every_way_out_releases(define, way_out):
    def leave():
        raise way_out

    task = define(leave)
    with pytest.raises(way_out):
        task()
    assert task.lock_status().holders == []


def test_a_call_is_dropped_while_another_runs(define, dblock, heard):
    task, drops = define(), heard("task_dropped")
    with dblock.hold(task, 1):
        result = task.delay(1)
        assert result.state == "REVOKED"
        with pytest.raises(TaskDropped):
            result.get()
        with pytest.raises(LockBusy) as caught:
            task(1)
        assert task(2) == task.run(1) == "ran"
    assert (caught.value.reason, caught.value.key) == ("held", task.lock_status(1).key)
    assert [(drop["sender"].name, drop["task_id"]) for drop in drops] == [("task", result.id), ("task", None)]
    assert task(1) == "ran"


def test_a_task_runs_again_after_ten_minutes(define, dblock):
    # Real time that passes in the body must not move the clock.
    task = define(lambda: time.sleep(0.02) or "ran", lock_interval="10m")
    task()
    dblock.advance("9m59s")
    with pytest.raises(LockBusy) as caught:
        task()
    assert caught.value.retry_after == pytest.approx(1, abs=0.001)
    dblock.advance(1)
    assert task() == "ran"


@every_way
def test_deferring_waits_in_place_and_then_gives_up(define, dblock, call):
    task = define(lambda self: self.lease.token, base=ThrottledTask, bind=True, lock_rate="1/m", lock_concurrency=1)
    first, second = call(task), call(task)
    assert 60 < (second - first) / 1e6 < 61
    dblock.advance("2m")
    with dblock.hold(task), pytest.raises(LockBusy):
        call(task)


def test_a_dropped_head_ends_an_eager_chain_and_return_none_does_not(define, dblock):
    seen = []
    tail = define(lambda value: seen.append(value), "tail", base=Task)
    dropping, quiet = define(), define(name="quiet", lock_on_conflict="return_none")
    with dblock.hold(dropping), dblock.hold(quiet):
        with pytest.raises(TaskDropped):
            chain(dropping.s(), tail.s()).delay().get()
        assert seen == []
        chain(quiet.s(), tail.s()).delay().get()
    assert seen == [None]


def test_an_eager_retry_passes_its_own_interval(define):
    def flaky(self):
        return self.request.retries if self.request.retries == 2 else self.retry(countdown=0)

    assert define(flaky, bind=True, lock_interval=600).apply().get() == 2


def test_an_eager_task_can_replace_itself(define):
    def count_down(self, number):
        return self.replace(self.s(number - 1)) if number else "done"

    assert define(count_down, bind=True, lock_key=[], lock_on_conflict="defer").apply([2]).get() == "done"


@every_way
def test_a_task_that_calls_itself_is_judged_again(define, call):
    def recurse(self, depth):
        mine = self.lease.token
        inner = self(depth - 1) if depth else 0
        assert self.lease.token == mine
        return inner + 1

    assert call(define(recurse, bind=True), 2) == 3
    with pytest.raises(LockBusy):
        call(define(recurse, "alone", bind=True, lock_key=[], lock_on_conflict="drop"), 2)


def test_the_bare_function_has_a_lease_without_a_token(define):
    assert define(lambda self: (self.lease.token, self.lease.check()), bind=True).run() == (None, None)


def test_tasks_with_one_name_share_a_lock_and_keep_their_own_limits(define, dblock):
    shared = {"lock_name": "account", "lock_on_conflict": "drop"}
    alone = define(lambda a: "ran", "alone", lock_key="a", **shared)
    pair = define(lambda b: "ran", "pair", lock_key="b", lock_concurrency=2, **shared)
    with dblock.hold(pair, 7):
        assert pair(7) == alone(8) == "ran"
        with pytest.raises(LockBusy):
            alone(7)


def test_only_a_reset_forgets_the_interval_and_tokens_grow_through_it(define):
    task = define(lambda self: self.lease.token, bind=True, lock_interval=600)
    first = task()
    assert not task.unlock()
    assert task.lock_status().next_start is not None
    assert task.reset_lock()
    assert task() > first


def test_a_named_lock_limits_waits_and_signals(define, heard):
    acquired, released = heard("lock_acquired"), heard("lock_released")
    options = {"app": define.app, "concurrency": 2, "rate": "3/m"}
    with lock("name", **options), lock("name", **options), pytest.raises(LockBusy, match="held"):  # noqa: SIM117
        with lock("name", wait=1, **options):
            pass
    with lock("name", **options), pytest.raises(LockBusy, match="rate"), lock("name", **options):
        pass
    with lock("name", wait="2m", **options) as lease:
        assert (acquired[-1]["key"], acquired[-1]["token"]) == ("name", lease.token)
    assert len(acquired) == len(released) == 4


@pytest.mark.parametrize("unique", [False, True])
def test_holding_and_merging_leave_the_interval_exact(define, dblock, unique):
    task = define(lock_interval="10m", lock_unique=unique)
    task.delay()
    dblock.advance("5m")
    assert task.delay().state == "REVOKED"
    task.reset_lock()
    with dblock.hold(task):
        pass
    assert task.apply(task_id=uuid.uuid4()).get() == "ran"
    dblock.advance("10m")
    assert task.delay().get() == "ran"


def test_holding_uses_up_no_rate(define, dblock):
    task = define(lock_rate="2/m")
    task.delay()
    with dblock.hold(task):
        pass
    assert [task.delay().state, task.delay().state] == ["SUCCESS", "REVOKED"]


def test_a_running_holder_outlasts_the_moved_clock(define, dblock):
    with lock("name", app=define.app):
        dblock.advance("1d")
        with pytest.raises(LockBusy), lock("name", app=define.app, wait="5m"):
            pass


def test_a_task_that_is_not_registered_can_be_held(app, dblock):
    kind = type("Unregistered", (SingletonTask,), {"name": "unregistered", "run": lambda self: None})
    kind.bind(app)
    with dblock.hold(task := kind()), pytest.raises(LockBusy):
        task()
