"""Singleton tasks on real workers."""

import itertools
import os
import signal
import time

import psutil
import pytest
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from celery_dblock import ConfigurationError, TaskDropped, lock
from celery_dblock.util.units import SECOND
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.servers import REAL_STORES

ALONE = {"lock_key": [], "lock_on_conflict": "drop"}


def outcome(result):
    try:
        result.get(timeout=60)
    except TaskDropped:
        return "dropped"
    return "ran"


@pytest.mark.parametrize("kind", REAL_STORES)
def test_a_storm_of_triggers_starts_once_an_interval_and_drops_the_rest(kind, project):
    p = project(job(lock_interval=2), store=kind)
    p.workers(2)
    results = []
    for _ in range(1200):
        results.append(p.job.delay())
        time.sleep(0.05)
        if len(p.notes("start")) >= 3:
            break
    outcomes = [outcome(result) for result in results]
    tokens = sorted(note["token"] for note in p.notes("start"))
    assert outcomes.count("ran") == len(tokens) >= 3
    assert all(later - earlier >= 2 * SECOND for earlier, later in itertools.pairwise(tokens))
    # No call is refused for longer than the interval.
    assert all(
        result.result.retry_after <= 2
        for result in results
        if result.state == "REVOKED" and result.result.reason == "interval"
    )
    assert "Traceback" not in p.logs


@pytest.mark.parametrize(
    ("pool", "broker"),
    [(pool, broker) for broker in ("redis", "rabbitmq") for pool in ("prefork", "threads", "solo", "gevent")],
)
def test_a_run_of_four_times_its_lease_is_never_overlapped(pool, broker, project):
    p = project(job(lock_ttl=2, **ALONE), broker=broker, worker_prefetch_multiplier=1, task_acks_late=True)
    p.workers(2, pool=pool, concurrency=1 if pool == "solo" else 2)
    finish, until = p.hold(p.job, value="kept"), time.monotonic() + 8
    while time.monotonic() < until:
        assert outcome(p.job.delay()) == "dropped"
        time.sleep(0.3)
    assert finish() == "kept"
    assert outcome(p.job.delay()) == "ran"
    assert [note["lost"] for note in p.notes("end")] == [False, False]


@pytest.mark.parametrize("kind", ["redis", "postgresql", "mysql", "sqlite"])
def test_a_gevent_task_that_never_yields_keeps_its_lease_with_no_new_connection(kind, project, proxy):
    source = """
from celery_dblock import SingletonTask
@app.task(base=SingletonTask, name="spin", lock_ttl=6, shared=False)
def spin():
    journal.note("start")
    until = time.monotonic() + 60
    while time.monotonic() < until and not (journal.folder / "gate-stop").exists():
        pass
"""
    link = None if kind == "sqlite" else proxy(kind)
    p = project(source, store=link.url if link else kind, dblock_timeout=30)
    p.worker(pool="gevent", concurrency=10)
    p.spin.lock_status()
    result = p.spin.delay()
    p.wait("start")
    if link:
        link.mode = "refuse"
    first = p.spin.lock_status().holders[0]
    wait_for(lambda: (p.spin.lock_status().holders[0].expires - first.expires).total_seconds() > 3)
    p.journal.open("stop")
    result.get(timeout=60)


def test_time_in_the_queue_does_not_count_against_the_lease(project):
    p = project(job(lock_ttl=2, **ALONE))
    result = p.job.delay(gate="end")
    time.sleep(2.5)
    p.worker()
    p.wait("start")
    assert outcome(p.job.delay()) == "dropped"
    p.journal.open("end")
    assert outcome(result) == "ran"


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["redis", "postgresql", "sqlite"])
def test_a_killed_child_frees_its_lock(kind, project):
    p = project(job(lock_ttl=3600, **ALONE), store=kind)
    p.worker()
    held = p.hold(p.job)
    os.kill(p.notes("start")[0]["pid"], signal.SIGKILL)
    with pytest.raises(WorkerLostError):
        held.result.get(timeout=60)
    wait_for(lambda: not p.job.lock_status().holders)
    assert outcome(p.job.delay()) == "ran"


def test_a_killed_worker_frees_its_lock_within_one_lease_and_no_others(project):
    p = project(job(lock_ttl=3, lock_key="key", lock_on_conflict="drop"))
    doomed = p.worker(concurrency=1)
    p.hold(p.job, "doomed")
    doomed.signal(signal.SIGSTOP)
    doomed.kill()
    with lock("now", app=p.app) as now:
        assert all(
            holder.expires.timestamp() <= now.token / SECOND + 3 for holder in p.job.lock_status("doomed").holders
        )
    p.worker()
    finish = p.hold(p.job, "safe")
    wait_for(lambda: not p.job.lock_status("doomed").holders)
    assert outcome(p.job.delay("doomed")) == "ran"
    assert outcome(p.job.delay("safe")) == "dropped"
    finish()


STUBBORN = """
from celery_dblock import SingletonTask
@app.task(base=SingletonTask, name="stubborn", lock_ttl=3600, shared=False)
def stubborn():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    journal.note("start")
    time.sleep(120)
"""


@pytest.mark.oldest
def test_a_hard_time_limit_frees_the_lock_once_the_child_is_gone(project):
    p = project(STUBBORN)
    p.worker()
    result = p.stubborn.apply_async(time_limit=3)
    pid = p.wait("start")[0]["pid"]
    with pytest.raises(TimeLimitExceeded):
        result.get(timeout=60)
    wait_for(lambda: not p.stubborn.lock_status().holders)
    assert is_gone(pid)


@pytest.mark.oldest
def test_a_terminated_call_keeps_its_lock_for_as_long_as_it_runs(project):
    p = project(STUBBORN)
    p.worker()
    result = p.stubborn.delay()
    pid = p.wait("start")[0]["pid"]
    result.revoke(terminate=True)
    with pytest.raises(TaskRevokedError):
        result.get(timeout=60)
    assert outcome(p.stubborn.delay()) == "dropped"
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not p.stubborn.lock_status().holders)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("kind", ["redis", "mariadb", "postgresql", "sqlite"])
def test_children_are_recycled_under_load_after_the_parent_used_the_store(kind, project):
    used_before_fork = "from celery_dblock import lock\nwith lock(str(os.getpid()), app=app): pass\n"
    p = project(job(lock_key="key", lock_on_conflict="defer") + used_before_fork, store=kind)
    p.worker("--max-tasks-per-child", 8, concurrency=3)
    results = [p.job.delay(number % 5, value=number) for number in range(40)]
    assert [result.get(timeout=120) for result in results] == list(range(40))
    assert len({note["pid"] for note in p.notes("start")}) > 3
    assert "Traceback" not in p.logs
    assert "unavailable" not in p.logs


def test_a_wrong_option_stops_the_worker_and_is_raised_again_on_use(project):
    p = project(job(lock_intervall=5))
    worker = p.start_worker()
    assert worker.popen.wait(90) != 0
    assert "Task job: there is no option lock_intervall: did you mean lock_interval?" in worker.log
    for _ in range(2):
        with pytest.raises(ConfigurationError):
            p.job.delay()


HOOKS = """
from celery_dblock import SingletonTask

class Hooked(SingletonTask):
    def before_start(self, task_id, args, kwargs):
        journal.note("before_start", id=task_id, token=self.lease.token)
        if kwargs.get("value") == "refuse":
            raise ValueError("not today")

    def on_failure(self, error, task_id, *_):
        journal.note("on_failure", id=task_id)

@app.task(name="errback", shared=False)
def errback(request, *_):
    journal.note("errback", id=request.id)
""" + in_processes("""
@signals.task_failure.connect
def on_task_failure(task_id, **_):
    journal.note("task_failure", id=task_id)
""")


@pytest.fixture(scope="module")
def p(shared_project):
    hooked = job("hooked", base="Hooked", **ALONE).replace("from celery_dblock import Hooked", "")
    others = job("quiet", lock_key=[], lock_on_conflict="return_none") + job("slow", soft_time_limit=1, **ALONE)
    annotations = {"annotated": {"lock_key": [], "lock_on_conflict": "drop"}}
    project = shared_project(
        job(**ALONE) + HOOKS + hooked + others + job("annotated", base=None), task_annotations=annotations
    )
    project.running = project.worker(concurrency=3)
    return project


@pytest.mark.oldest
class TestOnOneWorker:
    def test_a_dropped_call_ends_revoked_with_one_line_and_no_hook_of_failure(self, p):
        finish = p.hold(p.hooked)
        for _ in "BC":
            result = p.hooked.apply_async(link_error=p.errback.s())
            with pytest.raises(TaskDropped, match="the lock is held") as caught:
                result.get(timeout=60)
            assert (result.state, caught.value.key, caught.value.holder) == ("REVOKED", "hooked", finish.id)
            p.running.wait_for_log(f"[{result.id}] ignored")
            assert p.logs.count(f"[{result.id}] dropped on hooked: the lock is held (task {finish.id})") == 1
            assert [note for note in p.journal.read() if note.get("id") == result.id] == []
        finish()

    def test_the_users_before_start_runs_with_the_lock_and_its_error_frees_it(self, p):
        result = p.hooked.delay(value="refuse")
        with pytest.raises(ValueError, match="not today"):
            result.get(timeout=60)
        assert p.notes("before_start", id=result.id)[0]["token"]
        wait_for(lambda: not p.hooked.lock_status().holders)

    def test_return_none_ends_well_without_running(self, p):
        finish = p.hold(p.quiet)
        result = p.quiet.delay(value="unseen")
        assert (result.get(timeout=60), result.state) == (None, "SUCCESS")
        assert p.notes("start", id=result.id) == []
        finish()

    @pytest.mark.parametrize("value", [None, False, 0])
    def test_a_falsy_result_is_kept_and_runs_once(self, p, value):
        result = p.job.delay(value=value)
        assert result.get(timeout=60) is value
        assert len(p.notes("start", id=result.id)) == 1

    def test_a_soft_time_limit_releases(self, p):
        p.slow.delay(seconds=60).get(timeout=60, propagate=False)
        wait_for(lambda: not p.slow.lock_status().holders)

    def test_no_way_in_gets_past_the_lock(self, p):
        finish, before = p.hold(p.job), len(p.notes("start", task="job"))
        for result in (p.job.delay(), p.app.send_task("job"), p.app.signature("job").delay(), p.job.s().delay()):
            assert outcome(result) == "dropped"
        assert "LockBusy" in repr(p.job.map([1]).delay().get(timeout=60, propagate=False))
        assert len(p.notes("start", task="job")) == before
        finish()

    def test_annotations_lock_a_plain_task(self, p):
        finish = p.hold(p.annotated)
        assert outcome(p.app.send_task("annotated")) == "dropped"
        finish()

    def test_unlock_frees_the_key_and_the_holder_learns_of_it(self, p):
        finish = p.hold(p.job, value="stands")
        assert [holder.task_id for holder in p.job.lock_status().holders] == [finish.id]
        assert p.job.unlock()
        assert outcome(p.job.delay()) == "ran"
        assert finish() == "stands"
        assert f"[{finish.id}] lost its lease" in p.logs
