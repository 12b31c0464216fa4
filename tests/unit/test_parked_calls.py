"""Where calls wait, and what `Locks` and the commands show of parked calls and do with them."""

from unittest import mock

import pytest
from celery import Celery

from celery_dblock import ConfigurationError, Locks, SingletonTask, StoreUnavailable, ThrottledTask
from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.settings import longest_countdown
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import canvas
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import MINUTE, SECOND
from celery_dblock.waiting import census, order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.choice import broker_name, choose
from celery_dblock.waiting.model import State, route_of
from celery_dblock.waiting.review import review
from tests.support.commands import failure, run, run_json
from tests.support.processes import free_port
from tests.support.racing import as_task
from tests.support.waiting import NOW, SECRET, park


def app_with(**settings):
    app = Celery(set_as_current=False)
    app.conf.update(settings)
    return app


@pytest.mark.parametrize(
    ("broker", "store", "wait_in", "is_store"),
    [
        ("redis://host/0", None, "auto", True),
        ("redis://:secret@localhost/0", "redis://other:login@127.0.0.1:6379/5", "auto", True),
        ("redis://host/0", "redis://host:6380/0", "auto", False),
        ("amqp://host", "redis://host", "auto", False),
        ("amqp://host", "redis://host", " Store ", True),
        ("amqp://host", "postgresql://host/db", "auto", True),
        ("amqp://host", "postgresql://host/db", "broker", False),
        ("memory://", None, "auto", True),
    ],
)
def test_where_calls_wait(broker, store, wait_in, is_store):
    choice = choose(app_with(broker_url=broker, dblock_backend=store, dblock_wait_in=wait_in))
    assert (choice.is_store, "dblock_wait_in" in choice.why) == (is_store, True)


def test_a_redis_that_is_only_the_result_backend_gets_no_calls():
    assert not choose(app_with(broker_url="amqp://host", result_backend="redis://host")).is_store


@pytest.mark.parametrize(
    ("name", "urls"),
    [
        ("redis://localhost:6379/0", ["redis://", "redis://:secret@127.0.0.1:6379/0", "rediss://LocalHost/"]),
        ("redis://host:6380/2", ["redis://host:6380/2"]),
        ("amqp://host:5672/", ["amqp://host", "pyamqp://user:secret@host:5672//"]),
        ("amqp://host:5672/prod", ["amqp://host/prod"]),
        ("amqp://a:5672/;amqp://b:5672/", ["amqp://a;amqp://b", "amqp://b;amqp://a"]),
        ("sql://host/db", ["sqla+postgresql://user:secret@host/db?password=secret"]),
    ],
)
def test_a_brokers_name_does_not_depend_on_its_login_or_spelling(name, urls):
    assert {broker_name(app_with(broker_url=url, dblock_backend="memory://")) for url in urls} == {name}


@pytest.mark.parametrize(
    ("broker", "options", "seconds"),
    [
        ("sqs://", {"visibility_timeout": 3600}, 15),
        ("azureservicebus://", {}, 30),
        ("azureservicebus://", {"peek_lock_seconds": 200}, 100),
        ("redis://", {}, 300),
    ],
)
def test_a_countdown_ends_well_before_the_broker_would_deliver_the_message_again(broker, options, seconds):
    app = app_with(broker_url=broker, broker_transport_options=options)
    assert longest_countdown(app, 5 * MINUTE) == seconds * SECOND


@pytest.mark.parametrize(
    ("options", "settings", "remedy"),
    [
        ({}, {}, "set lock_key"),
        ({"lock_key": [], "lock_on_conflict": "drop"}, {}, "remove lock_on_conflict"),
        ({"lock_key": [], "lock_debounce": 1}, {}, "remove one of them"),
        ({"lock_key": [], "lock_ordered": "yes"}, {}, "give one of False, True"),
        ({"lock_key": []}, {"dblock_wait_in": "broker"}, "needs calls to wait in the store"),
    ],
)
def test_lock_ordered_refuses_what_it_cannot_keep_in_order(make_app, options, settings, remedy):
    task = as_task(
        make_app(**settings), lambda: None, name="job", base=SingletonTask, **{"lock_ordered": True} | options
    )
    with pytest.raises(ConfigurationError, match=f"Task job: .*{remedy}"):
        task.delay()


@pytest.mark.parametrize("name", ["lock_order", "lock_orders", "lock_ordered"])
def test_a_method_whose_name_is_like_lock_ordered_stays_the_tasks_own(app, name):
    def method(self):
        return "mine"

    task = app.tasks[as_task(app, lambda: None, base=type("Base", (SingletonTask,), {name: method})).name]
    assert (getattr(task, name)(), options_of(task).is_ordered) == ("mine", False)


def ordered_task(app):
    return as_task(
        app, lambda: None, name="job", base=ThrottledTask, lock_concurrency=1, lock_key=[], lock_ordered=True
    )


def test_an_ordered_call_is_not_sent_without_a_place(make_app, monkeypatch):
    app = make_app(f"redis://127.0.0.1:{free_port()}", dblock_wait_in="store", dblock_timeout=0.05)
    monkeypatch.setattr(app, "send_task", lambda *_, **__: pytest.fail("it was sent"))
    with pytest.raises(StoreUnavailable):
        ordered_task(app).delay()


def test_only_a_call_that_is_sent_and_due_now_keeps_a_place(app, monkeypatch):
    task = ordered_task(app)
    sent = task.delay()
    task.apply_async(countdown=5), (task.si() | task.si()).delay(), task.apply(), task()
    monkeypatch.setattr(app, "send_task", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        task.delay()
    assert [call.task_id for call in order.awaited(Calls(store_for(app)), "job")] == [sent.id]


KEYS = ["a", "a b", "a,b", "a%20b", "a:1", "a:2", "a:*", "ab", "é\0\ud800", "x" * 200]


def test_keys_of_any_spelling_are_counted_apart(app):
    for number, key in enumerate(KEYS, 1):
        park(app, key, number)
    counts = {key: number for number, key in enumerate(KEYS, 1)}
    assert {key: Locks(app).status(key).waiting for key in KEYS} == counts
    assert {lock.key: lock.waiting for lock in Locks(app).list()} == counts
    assert {lock.key for lock in Locks(app).list("a:")} == {"a:1", "a:2", "a:*"}
    assert {call.task_id.split("/")[0] for call in Locks(app).waiting("a:*")} == {"a", "a:1", "a:2", "a:*"}


def test_long_lanes_are_counted_without_being_read(app, monkeypatch):
    for queue, count in {"a": 450, "b": 3, "c": 200}.items():
        park(app, "key", count, queue, since=NOW - count)
    reads, read = [], store_for(app).collections.read
    monkeypatch.setattr(store_for(app).collections, "read", lambda *ranges: reads.append(ranges) or read(*ranges))
    assert sorted(each.waiting for each in census.of_key(Calls(store_for(app)), "key")) == [3, 200, 450]
    assert len(reads) <= 4
    assert Locks(app).status("key").oldest_waiting.timestamp() == pytest.approx((NOW - 450) / SECOND, abs=1e-5)


def test_waiting_lists_the_oldest_calls_of_all_lanes(app):
    park(app, "key", 300, "a")
    park(app, "key", 2, "b", since=NOW + SECOND // 2)
    ids = [call.task_id for call in Locks(app).waiting("key", limit=5)]
    assert ids == ["key/a/0", "key/b/0", "key/a/1", "key/b/1", "key/a/2"]
    assert (len(Locks(app).waiting("key")), len(Locks(app).waiting("key", 1000))) == (100, 302)


@pytest.mark.parametrize("arguments", [("",), (None,), ("key", 0), ("key", "5")])
def test_a_bad_key_or_limit_is_refused(app, arguments):
    with pytest.raises(ConfigurationError, match="is not valid"):
        Locks(app).waiting(*arguments)


def test_the_commands_show_parked_calls_and_never_their_arguments(app):
    park(app, "job:acme", 3)
    shown = run_json(app, "show", "job:acme")
    assert (shown["waiting"], shown["oldest_waiting"]) == (3, "2030-03-17T17:46:40+00:00")
    assert run_json(app, "list") == [{name: shown[name] for name in shown if name != "refusals"}]
    [first] = run_json(app, "waiting", "job:*", "--limit", "1")
    assert first == {"task_id": "job:acme/q/0", "task": "job", "queue": "q", "since": shown["oldest_waiting"]}
    texts = [run(app, *words).stdout for words in (["show", "job:acme"], ["show", "job"], ["waiting", "job:acme"])]
    assert "3 call(s) are parked" in texts[0]
    assert "this name has keys in force, such as job:acme" in texts[1]
    assert texts[2].count("job:acme/q/") == 3
    assert SECRET not in "".join(texts)


def test_release_removes_no_parked_call_and_purge_asks_first(make_app):
    app = make_app(result_backend="cache+memory://")
    park(app, "job", 2)
    run(app, "release", "job", "--yes", "--reset")
    refused = run(app, "purge", "job", answer="n\n")
    assert (refused.exit_code, "Revoke the 2 call(s)" in refused.stderr, Locks(app).status("job").waiting) == (
        1,
        True,
        2,
    )
    assert run(app, "purge", "job", answer="y\n").stdout.endswith("Purged 2 call(s).\n")
    assert (app.AsyncResult("job/q/0").state, list(Locks(app).list())) == ("REVOKED", [])


def test_a_call_whose_purge_fails_halfway_never_waits_again(make_app, monkeypatch):
    park(app := make_app(result_backend="cache+memory://"), "job", 1)
    monkeypatch.setattr(Calls, "finish", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Locks(app).purge("job")
    [call] = census.taken(Calls(store_for(app)), "job")
    assert (call.ending, Locks(app).status("job").waiting) == ("purged", 0)


def test_a_workflow_that_cannot_be_ended_does_not_keep_its_call_in_the_store(make_app, monkeypatch, caplog):
    park(app := make_app(result_backend="cache+memory://"), "job", 1)
    monkeypatch.setattr(canvas, "end_workflow", lambda *_: 1 / 0)
    assert (Locks(app).purge("job"), app.AsyncResult("job/q/0").state) == (1, "REVOKED")
    assert (list(census.taken(Calls(store_for(app)), "job")), "ZeroDivisionError" in caplog.text) == ([], True)


@pytest.mark.parametrize(("seconds_left", "queue"), [(-0.1, "q"), (5, "other")])
def test_a_review_relies_on_no_alarm_that_may_have_rung_or_is_for_other_workers(app, seconds_left, queue):
    park(app, "job", 1)
    calls, worker = Calls(store_for(app)), mock.Mock(**{"room.return_value": (0, False), "serves.return_value": False})
    [call] = calls.each(calls.within(State.WAITING, ""))
    if seconds_left > 0:
        calls.change(call, call._replace(not_before=calls.now() + MINUTE))
    known = Alarm.at(calls.now() + round(seconds_left * SECOND), route_of("broker", queue), call.lane.name)
    assert review(calls, call.lane, worker, alarm=known).alarm != known


@pytest.mark.parametrize("fate", ["brought forward by a patrol", "rung before the clock went back"])
def test_a_review_leaves_an_alarm_whatever_has_become_of_the_one_that_it_knows(app, fate):
    park(app, "job", 1)
    calls, worker = Calls(store := store_for(app)), mock.Mock(**{"room.return_value": (0, False)})
    [call] = calls.each(calls.within(State.WAITING, ""))
    calls.change(call, call._replace(not_before=calls.now() + MINUTE))

    def stored():
        return list(store.collections.each(alarms.of_route(store, call.route, 10)))

    known = review(calls, call.lane, worker, stored()).alarm
    if fate == "brought forward by a patrol":
        store.collections.replace(*stored(), Alarm.at_once(store, call.route, call.lane.name).item(store))
    review(calls, call.lane, worker, stored(), known)
    assert [Alarm.of(item).due for item in stored()] == [known.due]


def test_requeue_also_sends_the_call_of_a_worker_that_was_killed_and_tells_of_one_that_may_be_running(app):
    park(app, "job", 2)
    calls = Calls(store_for(app))
    for call, age in zip(list(calls.each(calls.within(State.WAITING, ""))), (2 * MINUTE, 0), strict=True):
        calls.take(call, "owner", calls.now() - age, MINUTE, returns=True)
    printed = run(app, "requeue")
    assert (printed.stdout, "1 more are running" in printed.stderr) == ("Sent 1 call(s) to the broker.\n", True)


@pytest.mark.parametrize("returns", [False, True])
def test_after_an_outage_the_owner_of_a_call_has_time_to_show_that_it_is_alive(app, returns):
    park(app, "job", 1)
    calls, worker = Calls(store_for(app)), mock.Mock(**{"room.return_value": (0, False), "serves.return_value": False})
    [call] = calls.each(calls.within(State.WAITING, ""))
    calls.take(call, "owner", calls.now() - 10 * MINUTE, MINUTE, returns)
    rung = [Alarm.at(0, call.route, call.lane.name).item(calls.store)]
    review(calls, call.lane, worker, rung)
    doubted = calls.find(call.lane, call.place)
    assert (doubted.state, doubted.owner) == (State.TAKEN, "owner")
    calls.change(doubted, doubted._replace(doubted_at=doubted.doubted_at - 3 * SECOND))
    review(calls, call.lane, worker, rung)
    assert (Locks(app).status("job").waiting, list(census.taken(calls, "job"))) == (int(returns), [])


def test_calls_stay_parked_if_requeue_cannot_reach_the_broker(make_app):
    app = make_app(broker_url=f"amqp://user:hunter2@127.0.0.1:{free_port()}", broker_connection_timeout=1)
    park(app, "job", 2)
    error = failure(app, "requeue")
    assert ("calls stay parked" in error, "hunter2" in error) == (True, False)
    assert Locks(app).status("job").waiting == 2


def test_check_says_where_calls_wait_and_warns_of_calls_that_nobody_takes(make_app):
    assert "Deferred calls wait in the store" in run(make_app(), "check").stdout
    park(app := make_app(dblock_wait_in="broker"), "job", 1)
    assert "run `celery dblock requeue`" in run(app, "check").stdout
