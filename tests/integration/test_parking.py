"""Calls that wait in the store, on real workers. The rules themselves are tested in tests/unit/test_lanes.py."""

import json
import os
import time
from datetime import datetime, timedelta, timezone

import pytest
from celery import chord
from celery.exceptions import ChordError, TaskRevokedError

from celery_dblock import Locks, TaskDropped, lock
from celery_dblock.control import explaining
from tests.integration.test_throttle import INSPECTING
from tests.support.events import listening
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.waiting import COUNT_DEFERRALS, COUNT_PUBLISHES, MUTEX, PLAIN, QUORUM, is_tidy, parked, started

SETUPS = [
    ("prefork", "redis", "redis"),
    ("prefork", "rabbitmq", "mysql"),
    ("prefork", "quorum", "postgresql"),
    ("threads", "redis", "mariadb"),
    ("threads", "rabbitmq", "sqlite"),
    ("solo", "redis", "postgresql"),
    ("gevent", "redis", "redis"),
    ("gevent", "rabbitmq", "postgresql"),
]


@pytest.mark.oldest
@pytest.mark.parametrize(("pool", "broker", "store"), SETUPS)
def test_parked_calls_start_in_order_and_cross_the_broker_once(project, pool, broker, store):
    source = MUTEX + PLAIN + COUNT_PUBLISHES + COUNT_DEFERRALS + (QUORUM if broker == "quorum" else "")
    p = project(source, store, broker.replace("quorum", "rabbitmq"))
    worker = p.worker(pool=pool, concurrency=1 if pool == "solo" else 3)
    assert "Deferred calls wait in the store" in worker.log
    with lock("job", app=p.app):
        results = [p.job.delay(value=number) for number in range(30)]
        parked(p, 30)
        assert p.plain.delay(value="through").get(timeout=60) == "through"
    assert [result.get(timeout=60) for result in results] == list(range(30))
    assert started(p, task="job") == list(range(30))
    assert p.most_at_once(task="job") == 1
    assert p.notes("published") == []
    assert sorted(note["id"] for note in p.wait("deferred", 30)) == sorted(result.id for result in results)
    wait_for(lambda: is_tidy(p.app), "the store to be empty again")
    assert "Traceback" not in worker.log


@pytest.fixture(scope="module")
def p(shared_project):
    tasks = job(lock_key="key", lock_on_conflict="defer") + PLAIN + INSPECTING + COUNT_PUBLISHES + COUNT_DEFERRALS
    tasks += job("paced", "ThrottledTask", lock_rate="20/s", lock_key="key")
    tasks += job("merged", lock_key="key", lock_on_conflict="coalesce")
    tasks += job("unique", lock_key="key", lock_on_conflict="defer", lock_unique=True, lock_unique_ttl=1)
    project = shared_project(tasks, "postgresql", accept_content=["json", "pickle"])
    project.main = project.worker("-Q", f"{project.name},{project.name}-other", "--task-events")
    return project


@pytest.fixture
def key():
    return f"k{os.urandom(4).hex()}"


def test_a_parked_call_runs_as_the_message_that_it_was(p, key):
    options = {"queue": f"{p.name}-other", "priority": 3, "expires": 600, "argsrepr": "(secret)", "kwargsrepr": "{}"}
    options |= {"time_limit": 99, "headers": {"mine": 1}, "serializer": "pickle", "compression": "zlib"}

    def send():
        signature = p.inspect.s(key, (1, {2}))
        signature.stamp(colour="red")
        return signature.apply_async(**options)

    at_once = send().get(timeout=60)
    with lock(f"job:{key}", app=p.app):
        result = send()
        parked(p, 1, f"job:{key}")
        [call] = Locks(p.app).waiting(f"job:{key}")
    assert (call.task_id, call.task, call.queue) == (result.id, "inspect", f"{p.name}-other")
    waited = result.get(timeout=60)
    assert waited.pop("expires")
    assert waited == {name: at_once[name] for name in waited} | {"id": result.id, "root_id": result.id}
    assert (waited["extra"], waited["argsrepr"], waited["headers"]) == ("(1, {2})", "(secret)", ["mine"])


def test_slow_runs_before_many_quick_ones_leave_no_guess_behind(p, key):
    """Each call is woken by the release before it. One that waited for its alarm would take a lease, of a minute."""
    results = [p.job.delay(key, seconds=1) for _ in range(3)] + [p.job.delay(key, value=n) for n in range(200)]
    assert [result.get(timeout=50) for result in results[3:]] == list(range(200))
    assert len(p.notes("deferred", id=results[-1].id)) <= 1
    assert not {note["id"] for note in p.notes("published")} & {result.id for result in results}


def test_calls_that_arrive_at_the_rate_do_not_pass_a_backlog(p, key):
    results = [p.paced.delay(key, value=number) for number in range(80)]
    wait_for(lambda: Locks(p.app).status(f"paced:{key}").waiting >= 20)
    for number in range(80, 140):
        results.append(p.paced.delay(key, value=number))
        time.sleep(0.05)
    assert [result.get(timeout=60) for result in results] == list(range(140))
    # Two children start calls side by side, so neighbours may change places.
    assert max(abs(place - value) for place, value in enumerate(started(p, key=key)[30:], 30)) <= 5


def test_one_tenants_backlog_is_counted_and_holds_up_no_other_tenant(p, key):
    with lock(f"job:{key}", app=p.app):
        for _ in range(500):
            p.job.apply_async([key], ignore_result=True)
        assert [result.get(timeout=60) for result in [p.job.delay(f"{key}2", value=1) for _ in range(5)]] == [1] * 5
        parked(p, 500, f"job:{key}")
        shown = json.loads(p.celery("dblock", "show", f"job:{key}", "--json").stdout)
        assert (shown["waiting"], bool(shown["oldest_waiting"])) == (500, True)
        # The estimate counts the calls ahead, at a tenth of a second each.
        wait_for(lambda: any(note["delay"] > 30 for note in p.notes("deferred")))
        assert Locks(p.app).purge(f"job:{key}") == 500
    assert p.notes("start", key=key) == []


def test_a_backlog_starves_no_caller_that_cannot_be_parked(p, key):
    for _ in range(400):
        p.job.apply_async([key, 0.2], ignore_result=True)
    wait_for(lambda: Locks(p.app).status(f"job:{key}").waiting > 300)
    with lock(f"job:{key}", app=p.app, wait=30):
        pass
    large = p.job.delay(key, value="x" * 1_100_000)
    assert len(large.get(timeout=30)) == 1_100_000
    assert large.id in {note["id"] for note in p.notes("published")}
    assert Locks(p.app).purge(f"job:{key}") > 0


def test_a_lane_that_no_worker_serves_holds_up_no_other_and_goes_on_when_one_comes(p, key):
    control = {"destination": ["worker1@test"], "reply": True, "timeout": 60}
    with lock(f"job:{key}", app=p.app):
        assert p.app.control.add_consumer(key, **control)
        unserved = p.job.apply_async([key], queue=key)
        parked(p, 1, f"job:{key}")
        assert p.app.control.cancel_consumer(key, **control)
        served = [p.job.delay(key, value=1) for _ in range(30)]
        parked(p, 31, f"job:{key}")
    assert [result.get(timeout=30) for result in served] == [1] * 30
    assert unserved.state == "PENDING"
    p.app.control.add_consumer(key, **control)
    unserved.get(timeout=30)


def test_the_lanes_of_one_lock_take_turns(p, key):
    with lock(f"job:{key}", app=p.app):
        results = [p.job.delay(key, value="many") for _ in range(40)]
        results += [p.job.apply_async([key], {"value": "few"}, queue=f"{p.name}-other") for _ in range(5)]
        parked(p, 45, f"job:{key}")
    for result in results:
        result.get(timeout=60)
    assert started(p, key=key)[:15].count("few") == 5


def test_marks_last_for_as_long_as_their_call_is_parked(p, key):
    with lock(f"unique:{key}", app=p.app, concurrency=1), lock(f"merged:{key}", app=p.app):
        unique, merged = p.unique.delay(key), p.merged.delay(key)
        for name in ("unique", "merged"):
            parked(p, 1, f"{name}:{key}")
            wait_for(lambda: marks_end(p, f"{name}:{key}") > datetime.now(timezone.utc) + timedelta(days=300))  # noqa: B023
        assert p.unique.delay(key).id == unique.id
        with pytest.raises(TaskDropped, match="another call is waiting"):
            p.merged.delay(key).get(timeout=60)
    assert (unique.get(timeout=60), merged.get(timeout=60)) == (None, None)
    wait_for(lambda: not p.unique.lock_status(key).holders)
    assert p.unique.delay(key).id != unique.id


def marks_end(p, key):
    return max(until for _, _, until in explaining.explain(p.app, key).refusals)


@pytest.mark.oldest
@pytest.mark.parametrize("how", ["revoke", "stamp", "expire", "purge"])
def test_a_parked_call_that_is_ended_takes_its_workflow_and_its_mark_with_it(p, key, how):
    events = []
    with lock(f"unique:{key}", app=p.app), listening(p.app, events) as listen_until:
        first = p.unique.si(key).set(expires=4 if how == "expire" else None)
        first.stamp(batch=key)
        member = first.freeze()
        result = chord([first, p.plain.si()], p.plain.si(key) | p.plain.si(key))()
        following = (p.unique.si(key).set(expires=4 if how == "expire" else None) | p.plain.si(key)).delay()
        parked(p, 2, f"unique:{key}")
        if how == "purge":
            assert p.celery("dblock", "purge", "unique:*", "--yes").stdout == "Purged 2 call(s).\n"
        elif how != "expire":
            p.app.control.revoke([following.parent.id, *([member.id] if how == "revoke" else [])])
            if how == "stamp":
                p.app.control.revoke_by_stamped_headers({"batch": key})
        with pytest.raises((ChordError, TaskRevokedError)):
            result.get(timeout=30)
        with pytest.raises(TaskRevokedError):
            following.get(timeout=30)
        parked(p, 0, f"unique:{key}")
        wait_for(lambda: [reason for reason, *_ in explaining.explain(p.app, f"unique:{key}").refusals] == ["held"])
        if how != "purge":
            listen_until(lambda: {"type": "task-revoked", "uuid": member.id}.items() <= merged(events, member.id))
    assert member.state == "REVOKED"
    assert p.notes("start", key=key) == []


def merged(events, task_id):
    return {name: value for event in events if event.get("uuid") == task_id for name, value in event.items()}.items()


def test_a_retry_and_a_chain_go_on_from_a_parked_call(p, key):
    with lock(f"job:{key}", app=p.app):
        result = (p.job.si(key, fail=2, value=1) | p.job.si(key, value=2)).delay()
        parked(p, 1, f"job:{key}")
    assert result.get(timeout=60) == 2
    assert [note["retries"] for note in p.notes("start", key=key)] == [0, 1, 2, 0]


@pytest.mark.parametrize(("store", "budget"), [("redis", 2), ("postgresql", 2)])
def test_a_call_that_does_not_wait_takes_no_further_round_trip(project, proxy, store, budget):
    # On a busy machine the estimate of the clock can be off, which costs a trip that is not the protocol's.
    patient = in_processes("from celery_dblock.stores import store\nstore.CLOCK_ERROR = 60_000_000")
    link = proxy(store)
    options = {"connect_args": {"prepare_threshold": None}} if store == "postgresql" else {}
    p = project(MUTEX + patient, link.url, dblock_wait_in="store", dblock_timeout=60, dblock_backend_options=options)
    p.worker(concurrency=1)
    p.job.delay().get(timeout=60)
    link.recording = True
    for _ in range(10):
        p.job.delay().get(timeout=60)
    link.recording = False
    assert len([request for request in link.requests if b"alarms" not in request]) == 10 * budget
