"""``lock_ordered`` on real workers."""

import os
import random

import pytest
from celery.exceptions import TaskRevokedError

from celery_dblock import Locks, lock
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.waiting import COUNT_DEFERRALS, is_tidy, parked, started

ORDERED = {"lock_key": "key", "lock_ordered": True}

MORE = """
IN_ONE_ORDER = {"lock_name": "job", "lock_key": "key", "lock_ordered": True}

@app.task(base=SingletonTask, name="slow_retry", bind=True, shared=False, **IN_ONE_ORDER)
def slow_retry(self, key, countdown=2):
    journal.work(self, key, 0, None, f"attempt {self.request.retries}", 0)
    if not self.request.retries:
        raise self.retry(countdown=countdown)

@app.task(base=SingletonTask, name="replaced", bind=True, shared=False, **IN_ONE_ORDER)
def replaced(self, key):
    journal.work(self, key, 0, None, "original", 0)
    raise self.replace(job.si(key, value="replacement").set(countdown=1))
"""


@pytest.mark.timeout(420)
@pytest.mark.parametrize(("store", "count"), [("redis", 1000), ("mysql", 300), ("postgresql", 300)])
def test_calls_on_twenty_keys_start_in_order_despite_retries_and_a_kill(project, store, count):
    p = project(job(acks_late=True, lock_ttl=3, **ORDERED), store, "rabbitmq", dblock_wait_in="store")
    doomed, _ = p.workers(2)
    generator, results = random.Random(1), []
    for number in range(count):
        results.append(p.job.delay(number % 20, seconds=0.01, value=number, fail=generator.choice([0] * 9 + [2])))
        if number == count // 2:
            p.wait("start", count // 5)
            doomed.kill()
            p.start_worker()
    assert [result.get(timeout=200) for result in results] == list(range(count))
    for key in range(20):
        values = started(p, key=key)
        assert values == sorted(values)
    wait_for(lambda: is_tidy(p.app))


@pytest.fixture(scope="module")
def p(shared_project):
    source = job(**ORDERED) + job("impatient", lock_name="job", lock_unique_ttl=2, **ORDERED) + MORE + COUNT_DEFERRALS
    project = shared_project(source)
    project.workers(1)
    project.worker("-Q", "other")
    return project


@pytest.fixture
def key():
    return f"k{os.urandom(4).hex()}"


def finish(*results):
    return [result.get(timeout=60) for result in results]


@pytest.mark.oldest
def test_the_order_holds_across_queues_and_for_a_message_that_is_too_large_to_park(p, key):
    values = [0, 1, "x" * 1_100_000, *range(3, 12)]
    finish(*(p.job.apply_async([key], {"value": v}, queue=[p.name, "other"][n % 2]) for n, v in enumerate(values)))
    assert [str(value)[:1] for value in started(p, key=key)] == [str(value)[:1] for value in values]


def test_a_call_on_a_free_key_is_not_reported_as_deferred(p, key):
    finish(first := p.job.delay(key))
    with lock(f"job:{key}", app=p.app):
        p.wait("deferred", id=p.job.delay(key).id)
    assert p.notes("deferred", id=first.id) == []


@pytest.mark.oldest
def test_a_retry_and_a_replacement_keep_their_place_through_a_countdown(p, key):
    finish(p.slow_retry.delay(key), p.replaced.delay(key), p.job.delay(key, value="last"))
    assert started(p, key=key) == ["attempt 0", "attempt 1", "original", "replacement", "last"]


def test_a_call_that_fails_is_revoked_or_expires_lets_the_next_start(p, key):
    waiting_for_retry = p.slow_retry.delay(key, countdown=600)
    failing, expiring = p.job.delay(key, fail=9), p.job.apply_async([key], queue="unread", expires=3)
    last = p.job.delay(key, value="last")
    wait_for(lambda: waiting_for_retry.state == "RETRY")
    parked(p, 2, f"job:{key}")
    waiting_for_retry.revoke()
    assert finish(last) == ["last"]
    assert (failing.state, expiring.state) == ("FAILURE", "PENDING")


def test_a_call_with_an_eta_and_one_from_send_task_take_their_places_at_the_worker(p, key):
    with lock(f"job:{key}", app=p.app):
        results = [p.job.apply_async([key], {"value": "eta"}, countdown=3), p.job.delay(key, value="sent")]
        results.append(p.app.send_task("job", [key], {"value": "by name"}))
        parked(p, 3, f"job:{key}")
    finish(*results)
    assert started(p, key=key) == ["sent", "by name", "eta"]


def test_a_message_that_does_not_arrive_holds_up_the_rest_until_its_time_is_up_or_a_release(p, key):
    p.impatient.apply_async([key], queue="unread")
    assert finish(p.job.delay(key, value="after its time")) == ["after its time"]
    late, held_up = p.job.apply_async([key], {"value": "late"}, queue=key), p.job.delay(key, value="released")
    assert p.wait("deferred", id=held_up.id)[0]["reason"] == "order"
    assert late.id in p.celery("dblock", "show", f"job:{key}").stdout
    assert p.job.unlock(key)
    finish(held_up)
    p.app.control.add_consumer(key, destination=["worker1@test"])
    finish(late)
    assert started(p, key=key) == ["after its time", "released", "late"]


def test_requeued_calls_keep_their_order_and_purged_ones_free_the_lane(p, key):
    with lock(f"job:{key}", app=p.app):
        purged = p.job.delay(key)
        parked(p, 1, f"job:{key}")
        assert Locks(p.app).purge(f"job:{key}") == 1
        results = [p.job.delay(key, value=number) for number in range(20)]
        parked(p, 20, f"job:{key}")
        assert Locks(p.app).requeue(f"job:{key}") == 20
    finish(*results)
    with pytest.raises(TaskRevokedError):
        purged.get(timeout=60)
    assert started(p, key=key) == list(range(20))


@pytest.mark.parametrize("moment", ["before_task_publish", "task_retry"])
def test_a_run_that_is_killed_around_sending_its_retry_leaves_one_retry_in_its_place(project, moment):
    dying = in_processes(f"""
        @signals.{moment}.connect
        def die(**_):
            if os.environ.get("DIES"):
                os.killpg(0, signal.SIGKILL)
    """)
    p = project(job(**ORDERED) + MORE + dying, "sqlite", "rabbitmq", task_acks_late=True, dblock_ttl=2)
    results = [p.slow_retry.delay("key", countdown=6), p.job.delay("key", value="last")]
    doomed = p.start_worker(env={"DIES": "1"})
    wait_for(lambda: not doomed.is_alive)
    p.worker()
    finish(*results)
    again = ["attempt 0"] if moment == "before_task_publish" else []
    assert started(p) == ["attempt 0", *again, "attempt 1", "last"]
