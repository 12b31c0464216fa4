"""Work that has started is never dropped, and never runs twice at once."""

import os
import signal

import pytest

from celery_dblock import TaskDropped
from tests.support.processes import wait_for
from tests.support.project import in_processes, job

pytestmark = pytest.mark.oldest

DROPPING = {"lock_key": "key", "lock_on_conflict": "drop"}
SOURCE = (
    job(lock_interval=600, **DROPPING)
    + job("mutex", **DROPPING)
    + job("tracked", track_started=True, max_retries=0, **DROPPING)
    + job("late", acks_late=True, reject_on_worker_lost=True, lock_interval=600, **DROPPING)
    + """
from celery.exceptions import Ignore, Reject

@app.task(base=SingletonTask, name="auto", bind=True,
          autoretry_for=[ConnectionError], default_retry_delay=0, shared=False)
def auto(self, key, fail):
    return journal.work(self, key, 0, None, "done", fail)

@app.task(base=SingletonTask, name="slow_retry", bind=True, lock_name="mutex",
          lock_key="key", lock_on_conflict="drop", shared=False)
def slow_retry(self, key):
    if not self.request.retries:
        raise self.retry(countdown=0, queue="parked")
    return "retried"

@app.task(base=SingletonTask, name="rejecting", acks_late=True, lock_interval=600, shared=False)
def rejecting():
    journal.note("rejecting")
    if len([note for note in journal.read() if note["event"] == "rejecting"]) == 1:
        raise Reject(requeue=True)
    return "again"

@app.task(base=SingletonTask, name="resending", bind=True, lock_interval=600, shared=False)
def resending(self):
    journal.note("resending")
    if len([note for note in journal.read() if note["event"] == "resending"]) == 1:
        self.signature_from_request().apply_async()
        raise Ignore
    return "again"
"""
)


@pytest.fixture(scope="module")
def p(shared_project):
    project = shared_project(SOURCE)
    project.workers(2)
    return project


@pytest.mark.parametrize("name", ["job", "auto"])
def test_every_retry_runs_and_the_key_ends_free(p, name):
    task = getattr(p, name)
    result = task.delay(f"{name} twice", fail=2)
    result.get(timeout=60)
    assert [note["retries"] for note in p.notes("start", id=result.id)] == [0, 1, 2]
    exhausted = task.delay(f"{name} always", fail=99)
    with pytest.raises(ConnectionError):
        exhausted.get(timeout=60)
    assert len(p.notes("start", id=exhausted.id)) == 4
    assert task.lock_status(f"{name} always", fail=99).holders == []
    assert p.most_at_once(id=exhausted.id) == 1


def test_a_retry_does_not_start_before_the_attempt_that_made_it_has_stored_its_state(project):
    # Celery reads the state before it writes RETRY, and this stalls between the two.
    stalling = """
from celery.backends.redis import RedisBackend
write = RedisBackend.set
def slow_write(self, key, value, **more):
    if "RETRY" in str(value):
        time.sleep(2)
    write(self, key, value, **more)
RedisBackend.set = slow_write
"""
    p = project(job() + in_processes(stalling))
    worker = p.worker()
    result = p.job.delay(fail=1)
    worker.wait_for_log(f"[{result.id}] succeeded")
    worker.wait_for_log(f"[{result.id}] retry")
    assert p.app.backend.get_task_meta(result.id, cache=False)["status"] == "SUCCESS"


def test_a_retry_runs_although_on_retry_raises(project):
    p = project(job() + "type(app.tasks['job']).on_retry = lambda *_: 1 / 0")
    p.worker()
    p.job.delay(fail=1)
    assert [note["retries"] for note in p.wait("end", 2)] == [0, 1]


def test_a_retry_that_meets_another_holder_waits(p):
    result = p.slow_retry.delay("contended")
    wait_for(lambda: result.state == "RETRY")
    finish = p.hold(p.mutex, "contended")
    p.app.control.add_consumer("parked")
    wait_for(lambda: f"[{result.id}] deferred" in p.logs)
    finish()
    assert result.get(timeout=60) == "retried"


def test_a_copy_of_a_running_message_neither_overlaps_nor_runs_nor_touches_the_result(p):
    finish = p.hold(p.mutex, "copied", value="original")
    p.mutex.apply_async(["copied"], {"value": "copy"}, task_id=finish.id)
    wait_for(lambda: f"[{finish.id}] deferred" in p.logs)
    assert finish.result.state == "PENDING"
    assert finish() == "original"
    wait_for(lambda: f"[{finish.id}] dropped on mutex:copied: a copy of this message has already run" in p.logs)
    assert p.app.AsyncResult(finish.id).result == "original"
    assert len(p.notes("start", id=finish.id)) == 1


def test_a_copy_leaves_a_failure_standing_although_starts_are_tracked(p):
    finish = p.hold(p.tracked, "failing", fail=1)
    # It waits in a queue of its own, so that it comes back only after the failure is stored.
    p.tracked.apply_async(["failing"], task_id=finish.id, queue="copies")
    p.app.control.add_consumer("copies", reply=True, limit=2, timeout=60)
    wait_for(lambda: f"[{finish.id}] deferred" in p.logs)
    p.app.control.cancel_consumer("copies", reply=True, limit=2, timeout=60)
    wait_for(lambda: p.app.backend.client.from_url(p.app.conf.broker_url).llen("copies"))
    with pytest.raises(ConnectionError):
        finish()
    p.app.control.add_consumer("copies")
    wait_for(lambda: f"[{finish.id}] dropped" in p.logs)
    assert p.app.backend.get_task_meta(finish.id, cache=False)["status"] == "FAILURE"
    assert len(p.notes("start", id=finish.id)) == 1


def test_only_a_copy_that_was_already_waiting_makes_up_for_a_missing_result(p):
    def again(state, **options):
        result = p.job.delay(f"{state} {options}", value=1)
        result.get(timeout=60)
        result.forget()
        p.app.backend.store_result(result.id, None, state)
        return p.job.apply_async([f"{state} {options}"], {"value": 1}, task_id=result.id, **options)

    def stored(result):
        """``get()`` may return the original's result, since the sender may keep a late notice of it under its id."""
        wait_for(lambda: p.app.backend.get_task_meta(result.id, cache=False)["status"] in ("SUCCESS", "REVOKED"))
        return p.app.backend.get_task_meta(result.id, cache=False)["result"]

    waiting = {"dblock_notes": '{"resumed": true}'}
    copies, new = [again(state, headers=waiting) for state in ("PENDING", "RETRY", "PROGRESS")], again("PENDING")
    assert [stored(copy) for copy in copies] == [1] * 3
    with pytest.raises(TaskDropped, match="the interval has not passed"):
        raise stored(new)
    assert len(p.notes("start", id=new.id)) == 1


def test_a_killed_run_that_the_broker_hands_back_runs_again_within_its_interval(p):
    finish = p.hold(p.late, "killed", value="second try")
    os.kill(p.notes("start", id=finish.id)[0]["pid"], signal.SIGKILL)
    p.wait("start", 2, id=finish.id)
    assert finish() == "second try"


def test_a_call_that_rejects_itself_back_into_the_queue_runs_again(p):
    assert p.rejecting.delay().get(timeout=60) == "again"


def test_a_call_that_sends_itself_again_is_no_copy(p):
    assert p.resending.delay().get(timeout=60) == "again"


def test_a_copy_waits_for_as_long_as_the_result_backend_cannot_say_what_became_of_its_original(project, proxy):
    link = proxy("redis")
    p = project(job(lock_interval=600) + 'app.conf.result_backend = os.environ.get("RESULTS")\n')
    worker = p.worker(env={"RESULTS": link.url})
    original = p.job.delay()
    worker.wait_for_log(f"[{original.id}] succeeded")
    link.break_link()
    p.job.apply_async(task_id=original.id)
    worker.wait_for_log(f"[{original.id}] deferred")
    link.mend()
    worker.wait_for_log(f"[{original.id}] dropped")
    assert len(p.notes("start")) == 1


def test_a_killed_workers_message_waits_for_its_lease_and_then_runs(project):
    p = project(job(acks_late=True, lock_ttl=3), broker="rabbitmq")
    doomed = p.worker()
    finish = p.hold(p.job, value="survived")
    p.worker()
    doomed.kill()
    first, second = p.wait("start", 2)
    assert second["token"] - first["token"] >= 3_000_000
    assert finish() == "survived"


def test_a_retry_that_never_reaches_rabbitmq_is_sent_again(project, proxy):
    link = proxy("rabbitmq")
    p = project(job(), broker=link.url)
    p.worker()
    finish = p.hold(p.job, value="kept", fail=1)
    link.stall_at = finish.id.encode()
    p.journal.open(finish.gate)
    wait_for(lambda: link.stall_at is None)
    link.cut()
    assert finish() == "kept"
