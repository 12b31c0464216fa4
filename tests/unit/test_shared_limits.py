"""`Limit`, ``lock_limits``, costs and ``lease.settle``, as a task sees them."""

import contextlib
import dataclasses

import pytest

from celery_dblock import ConfigurationError, LeaseLost, Limit, LockBusy, Locks, SingletonTask, ThrottledTask, lock
from celery_dblock.locks import joint
from celery_dblock.locks.records import read_lock
from celery_dblock.stores.connect import store_for
from tests.support.commands import run, run_json
from tests.support.racing import as_task

API = Limit("api", rate="2/m")
DB = Limit("db", concurrency=1)
TOKENS = Limit("tokens", rate="100/m", cost=lambda size, **_: size)


@pytest.fixture
def define(app, dblock):
    def define(*limits, name="job", base=ThrottledTask, body=lambda task: None, **options):
        def function(self, tenant="acme", size=1):
            return body(self)

        return as_task(app, function, name=name, base=base, bind=True, lock_limits=list(limits), **options)

    return define


def keys(app):
    return sorted(each.key for each in Locks(app).list())


def refusal(app, limits, **arguments):
    with pytest.raises(LockBusy) as caught, lock(limits, app=app, arguments=arguments):
        pass
    return caught.value.key, caught.value.reason


def test_a_limit_is_a_frozen_value():
    assert {Limit("a", key=["x"], rate="1/s")} == {Limit("a", key=("x",), rate="1/s")}
    with pytest.raises(dataclasses.FrozenInstanceError):
        API.rate = "9/s"


def test_tasks_and_lock_share_a_limit_by_its_name(app, define, dblock):
    first, second = define(API), define(name="other", lock_name="api", lock_rate="2/m")
    assert not dblock.send(first).has_waited
    with lock("api", app=app, concurrency=None, rate="2/m"):
        pass
    assert [dblock.send(task).has_waited for task in (first, second)] == [True, True]


@pytest.mark.parametrize("key", ["tenant", ["tenant", "size"], "*", lambda tenant, **_: tenant.upper()])
def test_a_key_is_spelled_as_a_tasks_own_is(app, define, key):
    limit = Limit("plan", key=key, concurrency=1)
    own = define(name="plan", lock_key=key, lock_concurrency=1).lock_status("a b", 2).key
    assert define(limit, body=lambda task: keys(app))("a b", 2) == [own]
    with lock(limit, app=app, arguments={"tenant": "a b", "size": 2}):
        assert keys(app) == [own]


@pytest.mark.parametrize("looks_first", [True, False])
@pytest.mark.parametrize("busy", ["a", "z"])
def test_a_call_that_one_limit_refuses_uses_up_none_of_the_others(app, define, dblock, busy, looks_first, monkeypatch):
    monkeypatch.setattr(store_for(app).backend, "swaps_without_reading", not looks_first)
    monkeypatch.setattr(joint, "_refused_at", {})
    others = [Limit("m-rate", rate="1/h"), Limit("m-interval", interval="1h"), Limit("m-mutex", concurrency=1)]
    task = define(*others, Limit(busy, concurrency=1), lock_interval="1h")
    with lock(busy, app=app):
        call = dblock.send(task)
        assert call.has_waited
        assert [each.key for each in Locks(app).list() if each.holders or each.next_start] == [busy]
    dblock.advance(0)
    assert call.state == "SUCCESS"


def test_every_cap_of_one_key_applies_and_the_call_is_charged_once(define, dblock):
    task = define(Limit("api", rate="4/m"), Limit("api", rate="6/day", cost=2), Limit("api", concurrency=1))
    calls = [dblock.send(task) for _ in range(4)]
    assert [call.has_waited for call in calls] == [False, False, True, True]
    dblock.advance("23h")
    assert [call.state for call in calls[2:]] == ["SUCCESS", "PENDING"]


def test_a_transfer_to_the_same_account_takes_it_once(app):
    accounts = [Limit("account", key=name, concurrency=1) for name in ("source", "target")]
    with lock(accounts, app=app, arguments={"source": 1, "target": 1}):
        assert refusal(app, accounts, source=2, target=1) == ("account:1", "held")
        assert keys(app) == ["account:1"]


def test_the_policy_covers_only_the_tasks_own_limits(app, define, dblock, heard):
    task, deferrals = define(DB, base=SingletonTask), heard("task_deferred")
    with dblock.hold(DB):
        waiting = dblock.send(task, "acme")
    with dblock.hold(task, "other"):
        assert dblock.send(task, "other").state == "REVOKED"
    dblock.advance(0)
    assert (waiting.state, [(each["key"], each["reason"]) for each in deferrals]) == ("SUCCESS", [("db", "held")])


def test_that_holds_where_a_shared_limit_has_the_tasks_own_key(define, dblock):
    task = define(API, base=SingletonTask, lock_name="api", lock_key=[], lock_on_conflict="drop")
    assert [dblock.send(task).state for _ in range(3)] == ["SUCCESS", "SUCCESS", "PENDING"]
    with dblock.hold(task):
        assert dblock.send(task).state == "REVOKED"


def test_a_retry_does_not_pass_a_shared_interval(define, dblock):
    def body(task):
        if not task.request.retries:
            raise task.retry(countdown=0)
        return task.lease.token

    began = dblock._backend.time
    assert define(Limit("api", interval=10), body=body).apply().get() - began >= 10_000_000


def test_a_writer_whose_cost_is_the_concurrency_excludes_all_readers(app):
    reader, writer = Limit("db", concurrency=3), Limit("db", concurrency=3, cost=3)
    with lock(reader, app=app), lock(reader, app=app):
        assert refusal(app, writer) == ("db", "held")
    with lock(writer, app=app):
        assert refusal(app, reader) == ("db", "held")
        assert len(Locks(app).status("db").holders) == 1
    with lock(writer, app=app), lock(Limit("db", concurrency=3, cost=0), app=app):
        pass


def test_a_cost_counts_against_the_rate_of_a_limit_that_has_both(app):
    limit = Limit("api", rate="100/m", concurrency=2, cost=40)
    with lock(limit, app=app), lock(limit, app=app):
        assert refusal(app, Limit("api", concurrency=2)) == ("api", "held")
    assert refusal(app, limit) == ("api", "rate")


def test_it_does_so_even_for_a_call_whose_rate_is_none(define):
    assert define(Limit("api", rate=lambda **_: None, concurrency=2, cost=40), body=lambda task: "ran")() == "ran"


@pytest.mark.parametrize(("true_cost", "left"), [([10], 90), ([0], 100), ([95], 5), ([95, 20], 80), ([20, 95], 5)])
def test_settling_refunds_or_charges_the_difference(app, define, true_cost, left):
    define(DB, TOKENS, body=lambda task: [task.lease.settle(TOKENS, cost) for cost in true_cost])(size=60)
    with lock(TOKENS, app=app, arguments={"size": left}):
        assert refusal(app, TOKENS, size=1) == ("tokens", "rate")


def test_a_refund_lets_a_parked_call_start(app, define, dblock):
    with lock(TOKENS, app=app, arguments={"size": 100}) as lease:
        call = dblock.send(define(TOKENS), size=50)
        lease.settle(TOKENS, 50)
        assert read_lock(store_for(app), "tokens").record.lanes[0].turn_ends
    dblock.advance(0)
    assert (call.has_waited, call.state) == (True, "SUCCESS")


def test_a_refund_for_a_start_that_has_left_the_window_frees_nothing(app, dblock):
    with lock(TOKENS, app=app, arguments={"size": 100}) as lease:
        dblock.advance(61)
        with lock(TOKENS, app=app, arguments={"size": 100}):
            lease.settle(TOKENS, 0)
    assert refusal(app, TOKENS, size=1) == ("tokens", "rate")


def test_a_refund_after_a_reset_comes_off_no_other_calls_cost(app, dblock):
    with lock(TOKENS, app=app, arguments={"size": 100}) as lease:
        run(app, "release", "tokens", "--reset", "--yes")
        dblock.advance(4)
        with lock(TOKENS, app=app, arguments={"size": 100}):
            lease.settle(TOKENS, 0)
    assert refusal(app, TOKENS, size=1) == ("tokens", "rate")


def test_settling_a_weight_frees_some_of_the_concurrency(app):
    memory = Limit("memory", concurrency=8, cost=lambda size: size)
    with lock(memory, app=app, arguments={"size": 8}) as lease:
        lease.settle(memory, 3)
        with lock(memory, app=app, arguments={"size": 5}):
            assert refusal(app, memory, size=1) == ("memory", "held")
    assert keys(app) == []


@pytest.mark.parametrize(
    ("limit", "cost", "problem"), [(API, 1, "api is none"), (TOKENS, -1, "from 0"), (TOKENS, 1.5, "whole")]
)
def test_settling_wrongly_is_an_error(define, limit, cost, problem):
    with pytest.raises(ConfigurationError, match=problem):
        define(TOKENS, body=lambda task: task.lease.settle(limit, cost))()


def test_the_token_is_that_of_the_own_key_or_else_of_the_first_limit(make_app):
    app = make_app()

    def body(self):
        holders = {key: read_lock(store_for(app), key).record.holders for key in keys(app)}
        return [key for key, found in holders.items() if found and found[0].token == self.lease.token]

    options = {"base": ThrottledTask, "bind": True, "lock_limits": [DB, API]}
    assert as_task(app, body, name="shared", **options)() == ["db"]
    assert as_task(app, body, name="own", lock_concurrency=1, **options)() == ["own"]


def test_a_lease_is_lost_with_any_of_its_limits(app, dblock):
    with lock([API, DB], app=app) as lease:
        run(app, "release", "db", "--yes")
        dblock.advance(30)
        assert lease.lost
        with pytest.raises(LeaseLost, match="on db"):
            lease.check()


def test_the_tasks_own_limits_may_be_functions(define, dblock):
    rates = {"free": "1/m", "paid": "3/m"}
    task = define(lock_key="tenant", lock_rate=lambda tenant, **_: rates.get(tenant), lock_concurrency=lambda: 2)
    started = {tenant: sum(not dblock.send(task, tenant).has_waited for _ in range(5)) for tenant in (*rates, "other")}
    assert started == {"free": 1, "paid": 3, "other": 5}


def test_a_function_may_be_a_method(app, dblock):
    class Planned(ThrottledTask):
        cap = 0

        def lock_concurrency(self, tenant):
            return self.cap

    task = as_task(app, lambda tenant: tenant, name="job", base=Planned, lock_on_conflict="drop")
    call = dblock.send(task, "acme")
    dblock.advance(5)
    assert call.state == "PENDING"
    Planned.cap = 1
    dblock.advance(1)
    assert call.get() == "acme"


def test_a_function_is_called_once_for_an_attempt(define):
    asked = []
    define(Limit("api", rate=lambda tenant, **_: asked.append(tenant) or "1/s"), DB).apply(["acme"]).get()
    assert asked == ["acme"]


JUNK = [("concurrency", value) for value in (-1, 1001, 1.5, "3", True)]
JUNK += [("rate", value) for value in ("fast", 0, [])] + [
    ("cost", value) for value in (None, -1, 2.0, "1", True, 10**30)
]


@pytest.mark.parametrize(("name", "value"), JUNK, ids=repr)
def test_a_function_that_returns_junk_fails_that_call_and_holds_nothing(app, define, dblock, name, value):
    limit = Limit("bad", **{"interval": 0.001, name: lambda tenant, **_: value if tenant == "bad" else 1})
    task = define(API, limit, DB)
    with pytest.raises(
        ConfigurationError, match=rf"Task job: Limit\('bad'\) {name} returned .*, which is not valid: give"
    ):
        dblock.send(task, "bad").get()
    assert keys(app) == []
    assert dblock.send(task, "good").state == "SUCCESS"


def test_a_parked_call_whose_function_begins_to_raise_fails_alone(define, dblock):
    caps = {"acme": 1, "other": 1}
    task = define(Limit("db", concurrency=lambda tenant, **_: caps[tenant]))
    with dblock.hold("db"):
        calls = [dblock.send(task, tenant) for tenant in caps]
    del caps["acme"]
    dblock.advance(0)
    assert [call.state for call in calls] == ["FAILURE", "SUCCESS"]


def test_a_cost_that_can_never_fit_fails_at_once_even_behind_a_backlog(define, dblock):
    task = define(TOKENS)
    assert [dblock.send(task, size=size).state for size in (100, 1)] == ["SUCCESS", "PENDING"]
    with pytest.raises(ConfigurationError, match="Task job: a cost of 101 can never fit tokens, whose rate allows 100"):
        dblock.send(task, size=101).get()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"lock_limit": [API]}, "did you mean lock_limits"),
        ({"lock_done": "1h"}, "did you mean lock_done_for"),
        ({"lock_limits": ["api"]}, "give a list of Limits"),
        ({"lock_limits": lambda: [API]}, "give a list of Limits"),
        ({"lock_limits": []}, "limits nothing"),
        ({"lock_limits": [Limit(f"l{n}", rate=1) for n in range(9)]}, "at most eight limits, not 9"),
        ({"lock_limits": [Limit("a", rate=1, cost=-1)]}, r"Limit\('a'\) cost=-1 is not valid: give a whole number"),
        ({"lock_limits": [Limit("a", interval="soon")]}, "interval='soon' is not valid: give"),
        ({"lock_limits": [Limit("a", interval=lambda: 1)]}, "interval=.* is not valid: give"),
        ({"lock_limits": [Limit("a", rate="fast")]}, "rate='fast' is not valid: give"),
        ({"lock_limits": [Limit("a", concurrency=2, cost=3)]}, "can never fit"),
        ({"lock_limits": [Limit("a", rate=1, key="tennant")]}, "'tennant' is no parameter"),
        (
            {"lock_limits": [Limit("a", rate=1, cost=lambda text, size: 1)]},
            r"cost takes \(text, size\), which does not fit",
        ),
        ({"lock_limits": [Limit("a")]}, "limits nothing: give it"),
        ({"lock_limits": [Limit("", rate=1)]}, "give the limit a name"),
        ({"lock_concurrency": 1, "lock_key": "tenant", "lock_done_for": "ever"}, "lock_done_for='ever' is not valid"),
        ({"lock_concurrency": 2, "lock_key": "tenant", "lock_done_for": 5}, "set lock_concurrency=1"),
        ({"lock_concurrency": 1, "lock_done_for": 5}, "must be told which calls are the same"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_option_is_an_error_that_names_the_task_and_the_remedy(app, options, problem):
    task = as_task(app, lambda tenant: None, name="job", base=ThrottledTask, **options)
    with pytest.raises(ConfigurationError, match=f"^Task job: .*{problem}"):
        task("acme")


@pytest.mark.parametrize("name", ["lock_limits", "lock_limit", "lock_done", "lock_done_for", "back_off"])
@pytest.mark.parametrize("mixin_is_first", [True, False])
def test_a_tasks_own_method_keeps_its_name(app, name, mixin_is_first):
    mixin = type("Mixin", (), {name: lambda self: "mine"})
    vars(mixin)[name].__name__ = name
    base = type("Base", (mixin, SingletonTask)[:: 1 if mixin_is_first else -1], {})
    assert as_task(app, lambda self: getattr(self, name)(), name="job", base=base, bind=True)() == "mine"


@pytest.mark.parametrize(
    ("other", "agrees"),
    [
        ({"lock_limits": [Limit("api", rate="120 per 1 minute", cost=2)]}, True),
        ({"lock_limits": [Limit("api", key="tenant", rate="1/m")]}, False),
        ({"lock_name": "api", "lock_rate": "120/m"}, True),
        ({"lock_limits": [Limit("api", rate="60/m")]}, False),
        ({"lock_limits": [Limit("api", rate=lambda: "120/m")]}, False),
        ({"lock_name": "api", "lock_concurrency": 1}, False),
    ],
)
def test_check_warns_where_two_definitions_of_a_name_disagree(app, define, other, agrees):
    define(Limit("api", rate="120/m"), DB)
    as_task(app, lambda tenant: None, name="other", base=ThrottledTask, **other)
    problems = run_json(app, "check")["problems"]
    assert ["job, other share the lock api with conflicting" in each for each in problems] == ([] if agrees else [True])


@pytest.mark.parametrize("held", ["db", DB, [TOKENS, DB], Limit("plan", key="tenant", concurrency=1)])
def test_the_fixture_holds_a_name_or_a_limit(define, dblock, held):
    task = define(DB, Limit("plan", key="tenant", concurrency=1))
    with contextlib.ExitStack() as stack:
        stack.enter_context(dblock.hold(held, **({"tenant": "acme"} if getattr(held, "key", None) else {})))
        call = dblock.send(task, "acme")
        dblock.advance("1h")
        assert call.state == "PENDING"
    dblock.advance(0)
    assert call.state == "SUCCESS"


def test_a_parked_call_is_found_under_each_of_its_keys(app, define, dblock):
    task, locks = define(DB, Limit("plan", key="tenant", concurrency=1)), Locks(app)
    with dblock.hold(DB):
        calls = [dblock.send(task, tenant) for tenant in ("acme", "acme", "é " * 200)]
        assert sorted(each.waiting for each in locks.list()) == [1, 2, 3]
        assert [(each.key, each.waiting) for each in locks.list("plan:a")] == [("plan:acme", 2)]
        assert [each.task_id for each in locks.waiting("plan:*")] == [call.id for call in calls]
        assert (locks.purge("plan:acme"), locks.status("db").waiting) == (2, 1)
    dblock.advance(0)
    assert [call.state for call in calls] == ["REVOKED", "REVOKED", "SUCCESS"]
