"""Each pool, under each way in which a task can end."""

import subprocess
import sys

import pytest

from celery_dblock import TaskDropped, lock
from tests.support.events import listening
from tests.support.processes import wait_for
from tests.support.project import in_processes, job

SOURCE = """
import asyncio, sys
from celery.exceptions import Ignore, Reject
from celery_dblock import SingletonTask
from tests.support.processes import wait_for

def end_by(self, way):
    journal.note("start", id=self.request.id)
    if way == "raise":
        raise ValueError
    if way == "retry" and not self.request.retries:
        raise self.retry(countdown=0)
    if way == "retry" and self.name == "plain":
        # Celery publishes a retry before it stores RETRY, which can then overwrite a quick one's result.
        wait_for(lambda: self.backend.get_state(self.request.id) == "RETRY")
    if way == "replace":
        raise self.replace(self.s("return"))
    if way in ("ignore", "reject"):
        self.update_state(state="REVOKED")
        raise Ignore() if way == "ignore" else Reject()
    if way == "exit":
        sys.exit(1)
    if way in ("time_limit", "soft_time_limit", "terminate"):
        journal.wait_at("never")

locked = app.task(end_by, name="locked", base=SingletonTask, lock_ttl=3600, bind=True, shared=False)
plain = app.task(end_by, name="plain", bind=True, shared=False)

@app.task(base=SingletonTask, name="waits", bind=True, lock_ttl=3600, shared=False)
async def waits(self, gate):
    await asyncio.sleep(0)
    journal.note("start", id=self.request.id)
    await asyncio.to_thread(journal.wait_at, gate)
    return self.lease.token

@app.task(base=SingletonTask, name="yields", lock_ttl=3600, shared=False)
def yields():
    yield
"""

ANYWHERE = ["return", "raise", "retry", "replace", "ignore", "reject"]
WAYS = {
    "prefork": [*ANYWHERE, "exit", "time_limit", "soft_time_limit", "terminate"],
    "threads": ANYWHERE,
    "solo": ANYWHERE,
    "gevent": [*ANYWHERE, "time_limit", "terminate"],
    "eventlet": [*ANYWHERE, "terminate"],
    "custom": ANYWHERE,
}
AIO = {"CELERY_CUSTOM_WORKER_POOL": "celery_aio_pool.pool:AsyncIOPool"}


def end_by(p, task, way):
    result = task.apply_async([way], **({way: 3} if way.endswith("limit") else {}))
    if way == "terminate":
        p.wait("start", id=result.id)
        result.revoke(terminate=True)
    return result


@pytest.mark.parametrize("pool", WAYS)
def test_a_locked_task_ends_as_a_plain_one_does_and_frees_its_lock(pool, project):
    p = project(SOURCE)
    worker = p.worker(pool=pool, concurrency=4, env=AIO)
    for way in WAYS[pool]:
        results = [end_by(p, task, way) for task in (p.locked, p.plain)]
        wait_for(lambda: all(result.ready() for result in results), way)  # noqa: B023
        if way != "reject":
            assert len({(result.state, type(result.result)) for result in results}) == 1, way
        wait_for(lambda: not p.locked.lock_status(way).holders, f"the release after {way}")  # noqa: B023
    assert worker.is_alive
    assert "OverflowError" not in worker.log


def test_an_async_body_holds_its_lock_under_celery_aio_pool(project):
    p = project(SOURCE)
    p.workers(2, pool="custom", env=AIO)
    for gate in ("first", "second"):
        running = p.waits.delay(gate)
        p.wait("start", id=running.id)
        assert [holder.task_id for holder in p.waits.lock_status(gate).holders] == [running.id]
        p.journal.open(gate)
        assert running.get(timeout=60)
        assert p.waits.lock_status(gate).holders == []


HOOKED = """
from celery import Task
from celery_dblock import SingletonTask

class Hooked(Task):
    async def before_start(self, *_):
        journal.note("hook", task=self.name, is_locked=hasattr(self, "lease") and self.lease.token is not None)

async def work():
    pass

plain = app.task(work, name="plain", base=Hooked, shared=False)
locked = app.task(work, name="locked", base=type("Both", (Hooked, SingletonTask), {}), shared=False)
"""


def test_celery_aio_pool_still_awaits_an_async_hook(project):
    p = project(HOOKED)
    p.worker(pool="custom", env=AIO)
    for task in (p.plain, p.locked):
        task.delay().get(timeout=60)
    assert [(note["task"], note["is_locked"]) for note in p.notes("hook")] == [("plain", False), ("locked", True)]


def test_celery_aio_pool_drops_each_refused_message(project):
    p = project(SOURCE)
    p.worker(pool="custom", env=AIO)
    with lock(p.waits.lock_status("busy").key, app=p.app):
        for _ in range(2):
            with pytest.raises(TaskDropped):
                p.waits.delay("busy").get(timeout=60)


def test_a_body_that_the_pool_never_runs_frees_its_lock(project):
    p = project(SOURCE)
    worker = p.worker()
    for task, args in ((p.waits, ["never"]), (p.yields, [])):
        task.delay(*args).get(timeout=60, propagate=False)
        wait_for(lambda: not task.lock_status(*args).holders)  # noqa: B023
    assert "Task yields is a generator" in worker.log


FORKING = """
import sys
from celery_dblock import SingletonTask

@app.task(base=SingletonTask, name="forks", bind=True, shared=False)
def forks(self):
    if not (pid := os.fork()):
        # As if the lease that this child knows of had run out.
        self.lease._keeper._renewed_at -= 100
        sys.exit(int(self.lease.lost))
    print(os.waitpid(pid, 0)[1], len(self.lock_status().holders))

forks.apply()
"""


def test_a_child_that_a_task_forks_sees_the_lease_and_does_not_release_it(project):
    p = project(FORKING)
    assert subprocess.check_output([sys.executable, p.path], env=p.env, text=True, timeout=120) == "0 1\n"


@pytest.mark.oldest
def test_the_event_of_a_drop_on_a_pools_thread_is_sent_although_others_are_being_published(project):
    publishing_slowly = in_processes("""
        from kombu import Producer

        def publish(self, body, *args, inner=Producer.publish, **kwargs):
            inner(self, body, *args, **kwargs)
            if kwargs.get("routing_key") == "task.multi":
                journal.open("publishing")
                time.sleep(0.5)

        Producer.publish = publish
        signals.task_prerun.connect(lambda **_: journal.wait_at("publishing"), weak=False)
    """)
    p = project(job(lock_key=[], lock_on_conflict="drop") + publishing_slowly)
    p.worker("--task-events", pool="threads")
    with lock("job", app=p.app), listening(p.app, events := []) as listen_until:
        dropped = p.job.delay()
        listen_until(lambda: any(event["type"] == "task-revoked" for event in events))
    assert [event["uuid"] for event in events if event["type"] == "task-revoked"] == [dropped.id]
