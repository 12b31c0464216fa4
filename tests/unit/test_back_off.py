"""``self.back_off()``, and the values of ``Retry-After`` that it reads."""

from datetime import datetime, timedelta, timezone
from email.utils import format_datetime

import pytest

from celery_dblock import ConfigurationError, Limit, LockBusy, Locks, SingletonTask, ThrottledTask, lock
from celery_dblock.tasks.back_off import length_of
from celery_dblock.util.units import DAY, SECOND
from tests.support.racing import as_task

API, DB = Limit("api", rate="100/s"), Limit("db", concurrency=5)


@pytest.fixture
def define(app, dblock):
    """The task backs off once for each of its `delays`. `runs` has the second, name and retries of each run."""

    def define(base=ThrottledTask, given=None, **options):
        runs, began = [], dblock._backend.time

        def function(self, name, delays=()):
            runs.append((round((dblock._backend.time - began) / SECOND), name, self.request.retries))
            if (earlier := sum(run[1] == name for run in runs) - 1) < len(delays):
                raise self.back_off(delays[earlier], **(given or {}))
            return name

        return as_task(app, function, name="job", base=base, bind=True, **options), runs

    return define


@pytest.mark.parametrize(
    ("delay", "seconds"),
    [(3, 3), ("3", 3), (b" 120 ", 120), (0.5, 0.5), ("1M", 60), (timedelta(minutes=2), 120), ("0", 0)]
    + [(huge, DAY / SECOND) for huge in ("999999999999", 10**400, float("inf"), "Fri, 31 Dec 9999 23:59:59 GMT")]
    + [("Sun, 06 Nov 1994 08:49:37 GMT", 0), ("Sunday, 06-Nov-94 08:49:37 GMT", 0), ("Sun Nov  6 08:49:37 1994", 0)],
    ids=lambda value: repr(value)[:30],
)
def test_a_delay_is_a_duration_or_a_date(delay, seconds):
    assert length_of(delay, 0) == seconds * SECOND


def test_a_time_that_is_past_is_only_believed_once():
    assert [length_of("0", count) / SECOND for count in range(3)] == [0, 2, 4]


def test_a_date_is_counted_from_now():
    moment = datetime.now(timezone.utc) + timedelta(hours=1)
    for spelled in (format_datetime(moment, usegmt=True), format_datetime(moment).lower(), moment):
        assert 3500 < length_of(spelled, 0) / SECOND <= 3600


@pytest.mark.parametrize(
    "junk", [None, "", "soon", -1, "-1", float("nan"), True, [], "Sun, 99 Nov 1994 08:49:37 GMT"], ids=repr
)
def test_anything_else_grows_from_a_second_to_a_minute(junk):
    assert [length_of(junk, count) / SECOND for count in (0, 1, 5, 6, 1000)] == [1, 2, 32, 60, 60]


@pytest.mark.parametrize(
    "options", [{}, {"autoretry_for": (Exception,)}, {"lock_ordered": True, "lock_key": []}], ids=str
)
def test_all_calls_wait_and_this_one_goes_first_without_a_retry(define, dblock, options):
    task, runs = define(lock_limits=[API, DB], **options)
    calls = [dblock.send(task, "first", [3, None]), dblock.send(task, "second")]
    assert [call.has_waited for call in calls] == [True, True]
    dblock.advance(10)
    assert runs == [(0, "first", 0), (3, "first", 0), (5, "first", 0), (5, "second", 0)]
    assert [call.get() for call in calls] == ["first", "second"]


@pytest.mark.parametrize(
    ("options", "limit", "paused"), [({}, None, "api"), ({}, DB, "db"), ({"lock_concurrency": 9}, None, "job")]
)
def test_it_pauses_one_key(app, define, dblock, heard, options, limit, paused):
    (task, _), deferrals = define(given={"limit": limit}, lock_limits=[API, DB], **options), heard("task_deferred")
    dblock.send(task, "first", [30])
    assert [each.key for each in Locks(app).list() if each.next_start] == [paused]
    assert [(each["key"], each["reason"], each["delay"]) for each in deferrals] == [(paused, "paused", 30)]
    with pytest.raises(LockBusy) as caught, lock(paused, app=app):
        pass
    assert (caught.value.reason, round(caught.value.retry_after)) == ("paused", 30)


def test_the_repeat_passes_the_interval_and_is_not_dropped(define, dblock):
    task, runs = define(SingletonTask, lock_interval="1h")
    call = dblock.send(task, "first", [3])
    dblock.advance(4)
    assert (call.state, len(runs)) == ("SUCCESS", 2)
    assert dblock.send(task, "first", [3]).state == "REVOKED"


@pytest.mark.parametrize("autoretry_for", [(), (Exception,)])
def test_after_too_many_it_pauses_and_fails(define, dblock, autoretry_for):
    task, runs = define(given={"max_back_offs": 2}, lock_limits=[API], autoretry_for=autoretry_for)
    calls = [dblock.send(task, "first", [10] * 5), dblock.send(task, "second")]
    dblock.advance(60)
    assert [run[:2] for run in runs] == [(0, "first"), (10, "first"), (20, "first"), (30, "second")]
    with pytest.raises(LockBusy, match="api is busy: it is paused"):
        calls[0].get()


@pytest.mark.parametrize("call", [lambda task: task("a", [7]), lambda task: task.apply(["a", [7]]).get()])
def test_a_direct_or_eager_call_pauses_and_raises(define, call):
    task, runs = define(lock_limits=[API])
    with pytest.raises(LockBusy) as caught:
        call(task)
    assert type(caught.value) is LockBusy
    assert (caught.value.key, caught.value.reason, caught.value.retry_after) == ("api", "paused", 7)
    task("b")
    assert runs[-1][:2] == (7, "b")


def test_it_never_shortens_a_pause(app, dblock):
    def function(self, delays):
        for delay in delays:
            with pytest.raises(LockBusy):
                self.back_off(delay)

    task = as_task(app, function, name="job", base=ThrottledTask, bind=True, lock_limits=[API])
    task([60, 1, 0])
    call = dblock.send(task, [])
    dblock.advance(59)
    assert call.state == "PENDING"


def test_the_fixture_can_hold_a_lock_that_is_paused(app, define, dblock):
    task, _ = define(lock_limits=[DB])
    dblock.send(task, "a", [60])
    Locks(app).pause("db")
    with dblock.hold(task, "a"):
        assert len(Locks(app).status("db").holders) == 1


def test_resuming_ends_it(app, define, dblock):
    task, _ = define(lock_limits=[Limit("plan", key="name", concurrency=1)])
    calls = [dblock.send(task, name, ["1h"]) for name in "abc"]
    assert Locks(app).resume("plan:a")
    dblock.advance(0)
    assert [call.state for call in calls] == ["SUCCESS", "PENDING", "PENDING"]
    assert Locks(app).resume("plan:*")
    dblock.advance(0)
    assert [call.state for call in calls] == ["SUCCESS"] * 3


@pytest.mark.parametrize(("given", "problem"), [({"limit": DB}, "db is none"), ({"max_back_offs": -1}, "from 0")])
def test_a_wrong_argument_fails_the_call_and_pauses_nothing(app, define, dblock, given, problem):
    task, _ = define(given=given, lock_limits=[API])
    with pytest.raises(ConfigurationError, match=problem):
        dblock.send(task, "a", [5]).get()
    assert list(Locks(app).list()) == []


def test_a_retry_can_back_off(app, dblock):
    seen = []

    def function(self):
        seen.append(self.request.retries)
        if len(seen) < 3:
            raise self.retry(countdown=0) if len(seen) == 1 else self.back_off(5)

    call = dblock.send(as_task(app, function, name="job", base=ThrottledTask, bind=True, lock_limits=[API]))
    dblock.advance(6)
    assert (call.state, seen) == ("SUCCESS", [0, 1, 1])
