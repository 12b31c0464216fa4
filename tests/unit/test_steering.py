"""Pauses and overrides, through `Locks` and the command line."""

import contextlib

import pytest

from celery_dblock import ConfigurationError, Limit, LockBusy, Locks, SingletonTask, ThrottledTask, lock
from celery_dblock.locks import steering
from tests.support.commands import failure, run, run_json
from tests.support.racing import as_task

PLAN = Limit("plan", key="tenant", concurrency=3)


@pytest.fixture
def locks(app, dblock):
    return Locks(app)


def room(app, key):
    """How many can hold a lock whose concurrency in the code is 3."""
    with contextlib.ExitStack() as stack:
        for count in range(20):
            try:
                stack.enter_context(lock(key, app=app, concurrency=3))
            except LockBusy:
                return count
    return None


@pytest.mark.parametrize("policy", ["drop", "return_none", "defer", "coalesce"])
def test_a_pause_makes_a_call_wait_whatever_its_policy(app, dblock, locks, heard, policy):
    task = as_task(app, lambda: "ran", name="job", base=SingletonTask, lock_on_conflict=policy)
    deferrals = heard("task_deferred")
    locks.pause("job")
    call = dblock.send(task)
    dblock.advance("30 days")
    assert (call.state, [each["reason"] for each in deferrals]) == ("PENDING", ["paused"])
    assert (locks.resume("job"), locks.resume("job")) == (True, False)
    dblock.advance(0)
    assert call.get() == "ran"


def test_a_pause_with_a_duration_ends_by_itself(app, dblock, locks):
    locks.pause("key", "10 Minutes")
    dblock.advance("9m")
    with pytest.raises(LockBusy) as caught, lock("key", app=app):
        pass
    assert (caught.value.reason, round(caught.value.retry_after)) == ("paused", 60)
    dblock.advance("1m")
    assert (room(app, "key"), list(locks.list())) == (3, [])


def test_one_without_has_no_time_to_try_again(app, locks):
    locks.pause("key")
    with pytest.raises(LockBusy, match="until it is resumed") as caught, lock("key", app=app):
        pass
    assert (caught.value.retry_after, locks.status("key").next_start) == (None, None)


KEYS = ["plan", "plan:acme", "plan:acme:1", "planet", "plan%", "x:plan"]


@pytest.mark.parametrize(
    ("pattern", "covered"),
    [("plan", KEYS[:1]), ("plan:acme", KEYS[1:2]), ("plan:*", KEYS[:3]), ("plan:acme:*", KEYS[1:3]), ("plan*", [])],
)
def test_a_key_is_exact_and_a_star_covers_a_name_and_its_keys(app, locks, pattern, covered):
    locks.pause(pattern)
    assert [key for key in KEYS if not room(app, key)] == covered


def test_a_long_key_is_shortened_as_a_calls_is(app, locks):
    locks.pause(key := "é" * 300)
    assert room(app, key) == 0


def test_resuming_a_key_does_not_end_the_pause_of_its_name(app, locks):
    for key in ("plan:*", "plan:acme", "plan:other"):
        locks.pause(key)
    locks.resume("plan:acme")
    assert room(app, "plan:acme") == 0
    locks.resume("plan:*")
    assert room(app, "plan:acme") == room(app, "plan:other") == 3


def test_a_keys_own_override_beats_that_of_its_name_and_replaces_the_last(app, locks):
    locks.override("plan:acme", concurrency=5)
    locks.override("plan:*", concurrency=1)
    assert (room(app, "plan:acme"), room(app, "plan:other")) == (5, 1)
    locks.override("plan:acme", rate="1000/s")
    assert room(app, "plan:acme") == 3
    assert (locks.clear_override("plan:acme"), locks.clear_override("plan:acme")) == (True, False)
    assert room(app, "plan:acme") == 1


def test_an_override_and_a_pause_leave_each_other_alone(app, locks):
    locks.pause("key")
    locks.override("key", concurrency=5)
    locks.clear_override("key")
    locks.override("key", concurrency=4)
    assert room(app, "key") == 0
    locks.resume("key")
    assert room(app, "key") == 4


@pytest.mark.parametrize(("override", "starts"), [({"rate": "5/m"}, 5), ({"rate": "1/h"}, 1), ({"interval": 20}, 2)])
def test_an_override_replaces_a_rate_or_adds_an_interval(app, dblock, locks, override, starts):
    task = as_task(app, lambda: None, name="job", base=ThrottledTask, lock_rate="3/m")
    locks.override("job", **override)
    calls = [dblock.send(task) for _ in range(9)]
    dblock.advance(30)
    assert sum(call.state == "SUCCESS" for call in calls) == starts


@pytest.mark.parametrize(
    ("limit", "override"),
    [(Limit("api", rate="9/m", cost=5), {"rate": "4/m"}), (Limit("api", concurrency=9, cost=5), {"concurrency": 4})],
)
def test_a_call_that_costs_more_than_an_override_allows_waits_and_holds_up_no_other_lane(
    app, dblock, locks, limit, override
):
    costly = as_task(app, lambda tenant: None, name="costly", base=ThrottledTask, lock_limits=[limit, PLAN])
    cheap = as_task(app, lambda: None, name="cheap", base=ThrottledTask, lock_limits=[Limit("api", concurrency=9)])
    locks.override("api", **override)
    call = dblock.send(costly, "acme")
    dblock.advance("1h")
    assert (call.state, dblock.send(cheap).state) == ("PENDING", "SUCCESS")
    locks.clear_override("api")
    dblock.advance(0)
    assert call.state == "SUCCESS"


def test_the_limit_in_the_code_decides_what_a_cost_counts_against(app, locks):
    locks.override("db", rate="2/h")
    for _ in range(2):
        with lock(Limit("db", concurrency=5, cost=5), app=app):
            assert len(locks.status("db").holders) == 1
    assert room(app, "db") == 0


def test_the_commands_steer_and_say_what_is_in_force(app, locks):
    assert "plan:* is paused from" in run(app, "pause", "plan:*", "--for", "10m").stdout
    assert (
        "has an override: concurrency 0, rate 10/60s"
        in run(app, "override", "plan:a", "--concurrency", "0", "--rate", "10/M").stdout
    )
    shown = run_json(app, "show", "plan:a")
    assert [each["reason"] for each in shown["refusals"]] == ["held", "paused"]
    assert shown["pause"]["until"] == shown["next_start"]
    assert shown["override"] == {"key": "plan:a", "concurrency": 0, "rate": "10/60s", "interval": None}
    for command in (["show", "plan:a"], ["list"]):
        assert {"plan:* is paused", "plan:a has an override"} <= {
            line.strip()[:22].removesuffix(" from ") for line in run(app, *command).stdout.splitlines()
        }
    assert [each["key"] for each in run_json(app, "list")] == ["plan:a"]
    assert "had no pause of its own.\nplan:* is paused" in run(app, "resume", "plan:a").stdout
    assert run_json(app, "resume", "plan:*") == {"key": "plan:*", "pause": None, "override": None}
    assert run(app, "override", "plan:a", "--clear").stdout == "Cleared the override of plan:a.\n"
    assert room(app, "plan:a") == 3


def test_pausing_a_name_alone_warns_that_it_has_keys(app, locks):
    with lock("plan:acme", app=app):
        assert "plan:* covers them" in run(app, "pause", "plan").stderr


def test_show_says_which_limit_refuses_the_parked_calls(app, dblock):
    task = as_task(
        app, lambda tenant: None, name="job", base=ThrottledTask, lock_limits=[PLAN, Limit("api", rate="1/m")]
    )
    for _ in range(3):
        dblock.send(task, "acme")
    assert "2 of them wait for api: the rate is used up" in run(app, "show", "plan:acme").stdout
    assert run_json(app, "show", "plan:acme")["waiting_for"] == [{"key": "api", "reason": "rate", "calls": 2}]


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        (["pause", ""], "key '' is not valid"),
        (["pause", ":*"], "is not valid"),
        (["pause", "key", "--for", "soon"], "'soon' is not valid: give"),
        (["pause", "key", "--for", "0"], "above zero"),
        (["override", "key"], "changes nothing"),
        (["override", "key", "--concurrency", "-1"], "from 0 to 1000"),
        (["override", "key", "--rate", "fast"], "rate='fast' is not valid"),
        (["override", "key", "--clear", "--interval", "5"], "leave out either"),
    ],
)
def test_a_wrong_command_changes_nothing(app, locks, command, problem):
    assert problem in failure(app, *command)
    assert room(app, "key") == 3


def test_there_is_a_most_to_what_can_be_steered(app, locks, monkeypatch):
    monkeypatch.setattr(steering, "MOST_PATTERNS", 2)
    locks.pause("a")
    locks.override("b", concurrency=1)
    with pytest.raises(ConfigurationError, match="at most 2 pauses and overrides"):
        locks.pause("c")
    assert [room(app, key) for key in "abc"] == [0, 1, 3]


def test_an_override_of_one_rate_leaves_the_keys_others_in_force(app, dblock, locks):
    limits = [Limit("api", rate="6/m"), Limit("api", rate="7/day")]
    task = as_task(app, lambda: None, name="job", base=ThrottledTask, lock_limits=limits)
    locks.override("api", rate="3/2m")
    calls = [dblock.send(task) for _ in range(9)]
    assert sum(call.state == "SUCCESS" for call in calls) == 3
    dblock.advance("1h")
    assert sum(call.state == "SUCCESS" for call in calls) == 7


@pytest.mark.parametrize(
    ("key", "is_known"), [('plan:"42"', True), ("plan:*", True), ("plan:42", False), ("plan*", False)]
)
def test_pausing_a_key_that_nothing_uses_warns_of_its_spelling(app, locks, key, is_known):
    with lock(PLAN, app=app, arguments={"tenant": "42"}):
        assert ("check it against `dblock list`" in run(app, "pause", key).stderr) is not is_known
