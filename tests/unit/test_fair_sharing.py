"""Who goes next when lanes share limits, and what waiting costs."""

import itertools
import random

import pytest

from celery_dblock import Limit, Locks, SingletonTask, lock
from celery_dblock.locks.acquisition import acquire
from celery_dblock.locks.records import change_lock, read_lock
from celery_dblock.policy import pauses, waiters
from celery_dblock.policy.model import Attempt, Limits
from celery_dblock.policy.standing import Standing
from celery_dblock.util.units import HOUR, SECOND, Rate
from tests.support.simulation import Simulation

PLAN = Limit("plan", key="key", concurrency=5)
BINDING = {
    "mutex": Limit("api", concurrency=1),
    "rate": Limit("api", rate="1/s"),
    "interval": Limit("api", interval=1),
}


def by_cost(cost, **_):
    return cost


@pytest.fixture
def workers(app, dblock):
    return Simulation(app)


def keys_in_order(workers):
    return [start.args[0] for start in workers.starts]


@pytest.mark.parametrize("limit", BINDING.values(), ids=BINDING)
@pytest.mark.parametrize("queue", ["a", "b"])
def test_a_small_tenant_takes_turns_with_a_large_one(workers, limit, queue):
    task = workers.task("job", limit, PLAN)
    workers.send(task, "big", seconds=1, count=50)
    workers.run(3.5)
    workers.send(task, "small", seconds=1, count=3, queue=queue)
    workers.run(8)
    assert keys_in_order(workers)[4:11] == ["big", "small"] * 3 + ["big"]
    assert workers.starts[10].at < 10.4


@pytest.mark.parametrize("limit", BINDING.values(), ids=BINDING)
def test_any_number_of_lanes_go_round_in_order_and_a_start_costs_only_a_few_reviews(workers, limit):
    task, tenants = workers.task("job", limit, PLAN), list(range(50))
    for tenant in tenants:
        workers.send(task, tenant, seconds=1, count=3 if tenant == 0 else 2)
    assert len(read_lock(workers.store, "api").record.lanes) == waiters.LISTED
    reviews = workers.reviews
    workers.run(110)
    assert keys_in_order(workers) == [0, *tenants, *tenants]
    assert workers.starts[-1].at < 103
    assert workers.reviews - reviews < 20 * len(workers.starts)
    record = read_lock(workers.store, "api").record
    assert not (record.lanes or record.overflows)
    assert not workers.store.collections.first(workers.store.collections.named("overflow").starting_with(""))


def test_lanes_keep_up_with_a_rate_when_each_start_also_fills_the_concurrency(workers):
    task = workers.task("job", Limit("api", concurrency=1, rate="1/0.2s"), PLAN)
    for tenant in range(3):
        workers.send(task, tenant, seconds=0.05, count=5)
    workers.run(3)
    assert len(workers.starts) == 15


def test_lanes_in_the_overflow_cost_nothing_while_they_wait(workers):
    task = workers.task("job", Limit("api", rate="1/h"), PLAN)
    for tenant in range(200):
        workers.send(task, tenant)
    reviews = workers.reviews
    workers.run(3000)
    assert workers.reviews == reviews


def test_a_wide_limit_is_filled_from_many_lanes(workers):
    task = workers.task("job", Limit("api", concurrency=30), PLAN)
    for tenant in range(120):
        workers.send(task, tenant, seconds=10)
    workers.run(45)
    assert [workers.times_of(tenant)[0] // 10 for tenant in range(120)] == [tenant // 30 for tenant in range(120)]


@pytest.mark.parametrize("limit", BINDING.values(), ids=BINDING)
def test_the_lanes_of_a_queue_without_workers_hold_up_the_others_only_once(workers, limit):
    task = workers.task("job", limit, PLAN)
    workers.send(task, "first", seconds=1)
    for tenant in range(40):
        workers.send(task, tenant, queue="nobody")
    workers.send(task, "served", seconds=1, count=5)
    workers.run(10)
    assert len(workers.times_of("served")) == 5
    assert workers.times_of("served")[-1] < 7.2


@pytest.mark.parametrize(
    "limit",
    [Limit("api", rate="10/s", cost=by_cost), Limit("api", concurrency=10, cost=by_cost)],
    ids=["rate", "weight"],
)
def test_a_costly_call_is_not_starved_by_a_stream_of_cheap_ones(workers, limit):
    task = workers.task("job", limit, PLAN)
    for step in range(100):
        if step == 20:
            workers.send(task, "costly", 10)
        workers.send(task, step % 7, seconds=0.9)
        workers.run(0.1)
    assert 2 < workers.times_of("costly")[0] < 3.5
    workers.run(10)
    assert len(workers.starts) == 101


def test_a_costly_call_keeps_its_room_for_longer_than_a_turn(workers):
    task = workers.task("job", Limit("db", concurrency=3, cost=by_cost), PLAN)
    workers.send(task, "reader", seconds=60)
    workers.send(task, "writer", 3, seconds=1)
    workers.send(task, "later", count=2)
    workers.run(70)
    assert (workers.times_of("writer"), workers.times_of("later")) == ([60], [61, 61])


def test_calls_of_different_costs_keep_the_order_of_their_lane(workers):
    task, costs = workers.task("job", Limit("api", rate="10/s", cost=by_cost)), [10, 1, 1, 9, 1, 5, 6, 1, 0, 1]
    for cost in costs:
        workers.send(task, None, cost)
    workers.run(10)
    assert [start.args[1] for start in workers.starts] == costs


def test_a_waiter_holds_back_only_the_limit_that_refuses_it(workers):
    api, mutex = Limit("api", concurrency=1), Limit("plan", key="key", concurrency=1)
    both, only_plan = workers.task("both", api, mutex), workers.task("plan", mutex)
    workers.send(only_plan, "acme", seconds=100)
    workers.send(both, "acme", count=3)
    workers.send(both, "other", seconds=1, count=3)
    workers.run(101)
    assert (workers.times_of("other"), workers.times_of("acme")) == ([0, 1, 2], [0, 100, 100, 100])


def test_a_call_that_needs_two_busy_locks_gets_both_although_they_are_never_free_together(workers):
    left, right = Limit("left", concurrency=1), Limit("right", concurrency=1)
    workers.send(workers.task("left", left), "left", seconds=2, count=50)
    workers.run(1)
    workers.send(workers.task("right", right), "right", seconds=2, count=50)
    workers.send(workers.task("both", right, left), "both")
    workers.run(110)
    assert workers.times_of("both")[0] < 8
    assert workers.starts[-1].at < 103


def test_a_call_that_waits_a_day_for_one_limit_keeps_no_other_idle(workers):
    daily, mutex = Limit("daily", interval="1 day"), Limit("mutex", concurrency=1)
    workers.send(workers.task("daily", daily), "daily")
    workers.send(workers.task("both", daily, mutex), "both")
    workers.send(workers.task("mutex", mutex), "mutex", seconds=1, count=20)
    workers.run(30)
    assert workers.times_of("mutex") == list(range(20))


@pytest.mark.parametrize("seed", range(2))
def test_transfers_never_overlap_and_all_end(workers, seed):
    task = workers.task("transfer", *(Limit("account", key=name, concurrency=1) for name in ("key", "cost")))
    generator = random.Random(seed)
    for _ in range(100):
        workers.send(task, *generator.sample(range(20), 2), seconds=1, queue=generator.choice("ab"))
    workers.run(100)
    assert len(workers.starts) == 100
    times = [[start.at for start in workers.starts if account in start.args] for account in range(20)]
    assert all(later - earlier >= 1 for each in times for earlier, later in itertools.pairwise(each))
    assert workers.starts[-1].at < 1.6 * max(map(len, times))


def test_each_lane_is_judged_by_its_own_cap(workers):
    task = workers.task("job", Limit("db", concurrency=lambda key, **_: 1 if key == "bulk" else 3), PLAN)
    workers.send(task, "urgent", seconds=100)
    workers.send(task, "urgent", seconds=1, count=2)
    workers.send(task, "bulk")
    workers.send(task, "urgent", seconds=5)
    workers.run(101)
    assert (workers.times_of("urgent"), workers.times_of("bulk")) == ([0, 0, 0, 1], [100])


def test_a_function_is_asked_again_less_and_less_often(workers):
    caps = {"acme": 0}
    task = workers.task(
        "job", Limit("api", concurrency=1), Limit("plan", key="key", concurrency=lambda key, **_: caps.get(key))
    )
    workers.send(task, "acme", count=3)
    workers.send(task, "other")
    workers.run(600)
    assert keys_in_order(workers) == ["other"]
    assert workers.attempts < 70
    caps["acme"] = 1
    workers.run(61)
    assert keys_in_order(workers) == ["other", "acme", "acme", "acme"]


STOPS = {
    "pause": (lambda locks, key: locks.pause(key), Locks.resume),
    "override": (lambda locks, key: locks.override(key, concurrency=0), Locks.clear_override),
    "low override": (lambda locks, key: locks.override(key, rate="1/s"), Locks.clear_override),
}


@pytest.mark.parametrize("key", ["api", "plan:*"])
@pytest.mark.parametrize(("stop", "go"), STOPS.values(), ids=STOPS)
def test_all_lanes_go_on_at_once_when_an_operator_lets_them(workers, key, stop, go):
    task = workers.task("job", Limit("api", rate="1000/s", cost=2), Limit("plan", key="key", rate="1000/s", cost=2))
    stop(Locks(workers.app), key)
    for tenant in range(40):
        workers.send(task, tenant, count=2)
    workers.run(30)
    assert workers.starts == []
    go(Locks(workers.app), key)
    workers.run(1)
    assert len(workers.starts) == 80


def test_a_paused_tenant_holds_up_no_other(workers):
    task = workers.task("job", BINDING["mutex"], PLAN)
    for tenant in ("acme", "other"):
        workers.send(task, tenant, seconds=1, count=5)
    Locks(workers.app).pause("plan:acme", 20)
    workers.run(30)
    assert (workers.times_of("other"), workers.times_of("acme")) == ([1, 2, 3, 4, 5], [0, 20, 21, 22, 23])


def test_lanes_keep_their_order_through_a_back_off(workers):
    task = workers.task("job", Limit("api", concurrency=3), PLAN)
    change_lock(workers.store, "api", pauses.back_off, 3 * SECOND)
    for tenant in range(30):
        workers.send(task, tenant, seconds=1)
    workers.run(20)
    assert [workers.times_of(tenant)[0] for tenant in range(30)] == [3 + tenant // 3 for tenant in range(30)]


def test_calls_that_waited_for_a_pause_are_then_dropped_by_their_own_interval(workers):
    task = workers.task("job", base=SingletonTask, lock_interval="1h")
    Locks(workers.app).pause("job:*", 5)
    workers.send(task, "same", count=4)
    assert Locks(workers.app).waiting("job:*")[3:]
    workers.run(6)
    assert (workers.times_of("same"), Locks(workers.app).waiting("job:*")) == ([5], [])


def test_a_refund_wakes_a_lane_although_the_concurrency_is_full(workers):
    limit = Limit("api", rate="1000/h", concurrency=1, cost=800)
    with lock(limit, app=workers.app) as lease:
        workers.send(workers.task("job", limit), "next")
        workers.run(2)
        lease.settle(limit, 10)
        workers.run(1)
    workers.run(1)
    assert workers.times_of("next") == [3]


@pytest.mark.parametrize("slow", [Limit("api", concurrency=1, interval="1h"), Limit("api", concurrency=1, rate="1/h")])
def test_a_lane_that_waits_for_a_time_keeps_none_of_the_same_keys_concurrency(workers, slow):
    workers.send(workers.task("slow", slow), "slow", count=2)
    workers.send(workers.task("other", BINDING["mutex"]), "other", seconds=1, count=3, queue="b")
    workers.run(5)
    assert workers.times_of("other") == [0, 1, 2]


def test_few_lanes_keep_looking_while_they_wait_behind_a_costly_one(workers):
    task = workers.task("job", Limit("api", rate="100/day", cost=by_cost), PLAN)
    workers.send(task, "first", 50)
    workers.send(task, "costly", 90)
    for tenant in range(11):
        workers.send(task, tenant)
    reviews = workers.reviews
    workers.run(100)
    assert (len(workers.starts), workers.reviews - reviews < 250) == (1, True)


def test_a_caller_that_is_killed_while_it_waits_in_place_soon_holds_up_nobody(workers):
    task = workers.task("job", Limit("api", rate="1000/h", cost=by_cost))
    workers.send(task, "first", 500)
    costly = Attempt(Limits(concurrency=None, rate=Rate(1000, HOUR), cost=900), "defer", "killed")
    assert acquire(workers.store, "api", costly, None).reason == "rate"
    workers.send(task, "cheap")
    workers.run(10)
    assert 0 < workers.times_of("cheap")[0] < 5


@pytest.mark.parametrize("limit", [{"interval": 10}, {"rate": "1/10s"}], ids=str)
def test_two_backlogs_do_not_starve_a_caller_that_waits_in_place_for_both(workers, monkeypatch, limit):
    limits = [Limit(name, **limit) for name in ("left", "right")]
    for each in limits:
        workers.send(workers.task(each.name, each), each.name, count=30)
        workers.run(5)
    monkeypatch.setattr(workers.backend, "sleep", workers.run)
    with lock(limits, app=workers.app, wait=250):
        assert workers.now < 60


def test_an_override_that_comes_while_a_lane_is_being_listed_is_not_missed(workers, monkeypatch):
    task, after = workers.task("job", Limit("api", rate="1/day"), PLAN), Standing.after

    def override_meanwhile(*arguments):
        monkeypatch.setattr(Standing, "after", after)
        Locks(workers.app).override("api", rate="9/day")
        return after(*arguments)

    monkeypatch.setattr(Standing, "after", override_meanwhile)
    workers.send(task, "acme", count=2)
    workers.run(1)
    assert len(workers.starts) == 2


@pytest.mark.parametrize("obstacle", ["holder", "pause"])
def test_a_lane_that_must_wait_is_looked_at_no_more_often_for_having_many_calls(workers, app, obstacle):
    task = workers.task("job", BINDING["mutex"])
    workers.send(task, seconds=86_000) if obstacle == "holder" else Locks(app).pause("api")
    for _ in range(50):
        workers.send(task)
        workers.run(0.1)
    before = workers.reviews
    workers.run(3600)
    assert workers.reviews - before <= (12 if obstacle == "holder" else 1) + 1
