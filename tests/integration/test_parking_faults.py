"""What becomes of parked calls when processes die, connections break, and the code or the settings change."""

import contextlib
import os
import signal
import time

import pytest
from billiard.exceptions import WorkerLostError
from celery.exceptions import TaskRevokedError

from celery_dblock import Locks, lock
from celery_dblock.stores.connect import store_for
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.waiting import COUNT_PUBLISHES, MUTEX, PLAIN, QUORUM, is_tidy, parked, started

SHORT_LEASE = {"lock_key": [], "lock_on_conflict": "defer", "lock_ttl": 2}

IMPATIENT = in_processes("app.conf.dblock_timeout = 1")
"""Only for the workers. On a busy machine, the test's own first connection to the store can take longer."""


def park(p, count, task=None, **kwargs):
    results = [(task or p.job).delay(value=number, **kwargs) for number in range(count)]
    parked(p, count)
    return results


@pytest.mark.parametrize("store", ["redis", "mysql", "postgresql"])
@pytest.mark.parametrize("acks_late", [False, True])
def test_after_a_worker_is_killed_another_finishes_its_backlog(project, store, acks_late):
    """Redis would keep a message that the dead worker had not acknowledged for an hour."""
    p = project(job(acks_late=acks_late, **SHORT_LEASE), store)
    doomed = p.worker()
    with lock("job", app=p.app):
        running = p.job.delay(gate="killed", value="killed")
        parked(p, 1)
        results = [p.job.delay(value=number) for number in range(100)]
        parked(p, 101)
    p.wait("start", id=running.id)
    doomed.kill()
    p.journal.open("killed")
    p.worker()
    assert [result.get(timeout=60) for result in results] == list(range(100))
    wait_for(lambda: is_tidy(p.app))
    assert len(p.notes("start", id=running.id)) == (2 if acks_late else 1)
    assert [value for value in started(p) if value != "killed"] == list(range(100))


@pytest.mark.oldest
def test_a_killed_childs_call_runs_again_only_where_a_broker_would_hand_it_back(project):
    kinds = {"early": {}, "late": {"acks_late": True}, "again": {"acks_late": True, "reject_on_worker_lost": True}}
    p = project("".join(job(name, lock_key=[], lock_on_conflict="defer", **kinds[name]) for name in kinds))
    p.worker()
    for name in kinds:
        with lock(name, app=p.app):
            killed, following = getattr(p, name).delay(gate=name), getattr(p, name).delay(value="next")
            parked(p, 2, name)
        os.kill(p.wait("start", id=killed.id)[0]["pid"], signal.SIGKILL)
        p.journal.open(name)
        assert following.get(timeout=50) == "next"
        if name == "again":
            killed.get(timeout=50)
        else:
            with pytest.raises(WorkerLostError):
                killed.get(timeout=50)
        wait_for(lambda: is_tidy(p.app))
        assert len(p.notes("start", id=killed.id)) == (2 if name == "again" else 1)


def test_a_worker_that_dies_between_parking_and_acknowledging_doubles_no_call(project):
    dying = in_processes("""
        from celery_dblock.worker.parker import Parker
        if os.environ.get("DIES"):
            Parker._acknowledge = lambda *_: os.killpg(0, signal.SIGKILL)
    """)
    p = project(job(acks_late=True, **SHORT_LEASE) + dying, "sqlite", "rabbitmq")
    doomed = p.worker(env={"DIES": "1"})
    with lock("job", app=p.app):
        result = p.job.delay()
        wait_for(lambda: not doomed.is_alive)
        parked(p, 1)
    worker = p.worker()
    result.get(timeout=60)
    wait_for(lambda: worker.log.count(f"[{result.id}] received") == 2 and f"[{result.id}] ignored" in worker.log)
    wait_for(lambda: is_tidy(p.app))
    assert len(p.notes("start")) == 1


@pytest.mark.oldest
def test_a_warm_shutdown_hands_the_lane_on_and_a_revoke_outlasts_all_workers(project):
    p = project(MUTEX)
    first = p.worker()
    finish = p.hold(p.job)
    revoked, *results = park(p, 5)
    revoked.revoke()
    parked(p, 4)
    first.popen.terminate()
    first.wait_for_log("Warm shutdown")
    finish()
    assert first.popen.wait(60) == 0
    p.worker()
    # Without word from the first worker, the lane's next alarm would be at the end of a lease, in a minute.
    assert [result.get(timeout=30) for result in results] == [1, 2, 3, 4]
    with pytest.raises(TaskRevokedError):
        revoked.get(timeout=30)
    assert p.notes("start", id=revoked.id) == []


@pytest.mark.oldest
@pytest.mark.parametrize(("broker", "pool"), [("redis", "prefork"), ("rabbitmq", "prefork"), ("rabbitmq", "gevent")])
def test_a_lost_broker_connection_loses_and_doubles_no_parked_call(project, proxy, broker, pool):
    link = proxy(broker)
    p = project(MUTEX, "postgresql", link.url)
    worker = p.worker(pool=pool)
    with lock("job", app=p.app):
        results = park(p, 60, seconds=0.05)
    for count in (5, 25):
        p.wait("end", count)
        link.cut()
    assert [result.get(timeout=90) for result in results] == list(range(60))
    assert "Connection to broker lost" in worker.log
    assert started(p) == list(range(60))
    wait_for(lambda: is_tidy(p.app))


@pytest.mark.oldest
@pytest.mark.parametrize("moment", ["unread", "running", "being refused"])
def test_the_worker_still_hears_from_a_child_after_it_has_lost_the_broker(project, proxy, moment):
    slow = in_processes("""
        signals.worker_process_init.connect(lambda **_: journal.note("child"), weak=False)

        @signals.task_prerun.connect
        def linger(kwargs, **_):
            if kwargs.get("value") == "being refused":
                journal.note("prerun")
                journal.wait_at("cut")
    """)
    link, is_ordered = proxy("redis"), moment != "being refused"
    p = project(job(lock_ordered=is_ordered, **SHORT_LEASE) + slow, "postgresql", link.url)
    worker, child = p.worker(concurrency=1), p.wait("child")[0]["pid"]
    inspect = p.app.control.inspect(limit=1, timeout=60)
    # The pool writes nothing to a child that is stopped before it has said that it is up.
    wait_for(lambda: inspect.stats()["worker1@test"]["pool"]["writes"]["inqueues"]["total"])
    with contextlib.nullcontext() if is_ordered else lock("job", app=p.app):
        if moment == "unread":
            os.kill(child, signal.SIGSTOP)
        first = p.job.delay(gate="cut", value=moment)
        if moment == "unread":
            wait_for(lambda: inspect.stats()["worker1@test"]["pool"]["writes"]["total"])
        else:
            p.wait("start" if is_ordered else "prerun")
            wait_for(lambda: inspect.active()["worker1@test"])
        link.cut()
        wait_for(lambda: worker.log.count("Connected to redis") == 2)
        os.kill(child, signal.SIGCONT)
        p.journal.open("cut")
        if not is_ordered:
            parked(p, 1)
    assert (first.get(timeout=30), p.job.delay(value="next").get(timeout=30)) == (moment, "next")
    wait_for(lambda: is_tidy(p.app))
    assert len(p.notes("start")) == 2


def test_an_outage_that_outlasts_the_lease_does_not_make_a_finished_call_run_again(project, proxy):
    link = proxy("redis")
    p = project(job(acks_late=True, **SHORT_LEASE) + IMPATIENT, link.url, dblock_wait_in="store")
    workers = p.workers(3, concurrency=1)
    with lock("job", app=p.app):
        [result] = park(p, 1, gate="down")
    p.wait("start")
    link.break_link()
    p.journal.open("down")
    result.get(timeout=30)
    for worker in workers:
        worker.wait_for_log("is unavailable")
    time.sleep(SHORT_LEASE["lock_ttl"])
    link.mend()
    wait_for(lambda: is_tidy(p.app))
    assert len(p.notes("start")) == 1


@pytest.mark.parametrize("store", ["redis", "mysql"])
def test_in_a_store_outage_parked_calls_stay_and_new_ones_wait_in_the_broker(project, proxy, store):
    link = proxy(store)
    p = project(job(**SHORT_LEASE) + PLAIN + IMPATIENT, link.url, dblock_wait_in="store")
    worker = p.worker()
    with lock("job", app=p.app):
        results = park(p, 40, seconds=0.05)
    p.wait("end", 3)
    link.break_link()
    results += [p.job.delay(value=number) for number in range(40, 50)]
    worker.wait_for_log("is unavailable")
    assert p.plain.delay(value="through").get(timeout=60) == "through"
    link.mend()
    assert [result.get(timeout=90) for result in results] == list(range(50))
    assert sorted(started(p, task="job")) == list(range(50))
    assert p.most_at_once(task="job") == 1


@pytest.mark.parametrize("is_written", [False, True])
def test_a_call_whose_parking_fails_waits_in_the_broker_and_runs_once(project, is_written):
    failing = in_processes(f"""
        from celery_dblock import StoreUnavailable
        from celery_dblock.waiting.calls import Calls
        def fail(calls, arrivals, park=Calls.park):
            Calls.park = park
            if {is_written}:
                park(calls, arrivals)
            raise StoreUnavailable("no answer")
        Calls.park = fail
    """)
    p = project(MUTEX + failing)
    worker = p.worker()
    with lock("job", app=p.app):
        result = p.job.delay(value="kept")
        worker.wait_for_log("Cannot park calls, so they wait in the broker")
        wait_for(lambda: worker.log.count(f"[{result.id}] ignored") >= 2)
        parked(p, 1)
    assert result.get(timeout=60) == "kept"
    wait_for(lambda: is_tidy(p.app))
    assert len(p.notes("start")) == 1


def test_a_call_that_can_never_be_parked_pauses_in_the_broker_between_its_tries(project):
    failing = in_processes("""
        from celery_dblock.waiting.calls import Calls
        Calls.park = lambda *_: 1 / 0
    """)
    p = project(MUTEX + failing + COUNT_PUBLISHES)
    worker = p.worker()
    with lock("job", app=p.app):
        result = p.job.delay(value="kept")
        p.wait("published", 3)
        assert worker.log.count(f"[{result.id}] received") <= 2 * len(p.notes("published")) + 2
    assert result.get(timeout=60) == "kept"


def test_a_stopping_worker_sends_back_the_calls_that_it_could_not_park_in_time(project):
    stuck = in_processes("""
        from celery_dblock.waiting.calls import Calls
        if os.environ.get("STUCK"):
            Calls.park = lambda *_: journal.note("parking") or time.sleep(100)
    """)
    p = project(MUTEX + stuck, dblock_timeout=1)
    worker = p.worker(env={"STUCK": "1"})
    with lock("job", app=p.app):
        result = p.job.delay(value="kept")
        p.wait("parking")
        worker.popen.terminate()
        worker.popen.wait(60)
    p.worker()
    assert result.get(timeout=30) == "kept"


def test_a_worker_goes_on_when_it_has_its_rights_again(project):
    denying = in_processes("""
        from celery_dblock.stores.items import CollectionsDenied
        from celery_dblock.stores.redis.items import RedisItems
        def run(*arguments, run=RedisItems._run):
            if (journal.folder / "denied").exists():
                raise CollectionsDenied("no rights")
            return run(*arguments)
        RedisItems._run = run
    """)
    p = project(MUTEX + denying + COUNT_PUBLISHES)
    worker = p.worker()
    with lock("job", app=p.app):
        results = park(p, 1)
        (p.folder / "denied").touch()
        results.append(p.job.delay(value=1))
        p.wait("published")
        assert "no rights" in worker.log
        (p.folder / "denied").unlink()
    assert [result.get(timeout=60) for result in results] == [0, 1]


def test_a_damaged_call_holds_up_no_other_lane_and_a_later_releases_fields_are_ignored(project):
    p = project(job(lock_key="key", lock_on_conflict="defer"))
    worker, collections = p.worker(), store_for(p.app).collections
    with lock("job:a", app=p.app), lock("job:b", app=p.app):
        p.job.apply_async(["a"], expires=4)
        result = p.job.delay("b", value="fine")
        parked(p, 1, "job:a"), parked(p, 1, "job:b")
        damaged, longer = collections.each(collections.named("calls").starting_with("", 10))
        assert collections.replace(damaged, damaged._replace(body="?"))
        assert collections.replace(longer, longer._replace(body=longer.body[:-1] + ', "new"]'))
        worker.wait_for_log("is damaged")
    assert result.get(timeout=30) == "fine"
    assert "Traceback" not in worker.log


def test_a_call_is_not_doubled_when_its_acknowledgement_goes_into_a_silent_link(project, proxy):
    link = proxy("rabbitmq")
    slow = in_processes("""
        from celery_dblock.waiting.calls import Calls
        def park(*arguments, park=Calls.park):
            journal.note("parking")
            journal.wait_at("silent")
            return park(*arguments)
        Calls.park = park
    """)
    p = project(job(acks_late=True, **SHORT_LEASE) + slow, "sqlite", link.url)
    worker = p.worker()
    with lock("job", app=p.app):
        result = p.job.delay()
        p.wait("parking")
        link.mode = "silent"
        p.journal.open("silent")
        parked(p, 1)
    p.wait("end")
    time.sleep(4)  # Receipts are cleared away after 2 s, if the broker has been heard from.
    link.mend()
    wait_for(lambda: worker.log.count(f"[{result.id}] ignored") == 2 or len(p.notes("start")) == 2)
    assert len(p.notes("start")) == 1


@pytest.mark.parametrize(
    "after",
    [job(base=None), job(base="ThrottledTask", lock_rate="100/s"), job(lock_key="value", lock_on_conflict="defer")],
    ids=["no limit", "a higher limit", "another key"],
)
def test_parked_calls_run_after_a_deploy_that_lifts_their_limit(project, after):
    p = project(before := job(base="ThrottledTask", lock_rate="1/day"))
    worker = p.worker()
    p.job.delay().get(timeout=60)
    results = park(p, 30)
    worker.popen.terminate()
    worker.popen.wait(60)
    p.path.write_text(p.path.read_text().replace(before, after))
    p.worker()
    assert [result.get(timeout=60) for result in results] == list(range(30))
    wait_for(lambda: is_tidy(p.app))
    assert len(p.notes("start")) == 31


def test_a_worker_takes_no_call_of_another_broker_and_no_content_that_it_does_not_accept(project):
    p = project(MUTEX + "app.conf.update(eval(os.environ.get('SETTINGS', '{}')))", accept_content=["json", "pickle"])
    first = p.worker()
    with lock("job", app=p.app):
        pickled, result = p.job.apply_async(serializer="pickle"), p.job.delay(value="mine")
        parked(p, 2)
        first.kill()
    staging = p.worker(env={"SETTINGS": "{'dblock_broker_name': 'staging'}"})
    assert p.job.delay(value="staged").get(timeout=60) == "staged"
    assert Locks(p.app).status("job").waiting == 2
    staging.kill()
    strict = p.worker(env={"SETTINGS": "{'accept_content': ['json']}"})
    assert result.get(timeout=60) == "mine"
    assert "Refusing to deserialize untrusted content" in strict.log
    assert p.notes("start", id=pickled.id) == []


@pytest.mark.parametrize("cause", ["quorum queues", "worker_eta_task_limit"])
@pytest.mark.parametrize("wait_in", ["store", "broker"])
def test_a_backlog_does_not_use_up_a_prefetch_that_cannot_grow_or_else_there_is_a_warning(project, cause, wait_in):
    source = job(base="ThrottledTask", lock_rate="1/m") + PLAIN
    source += QUORUM if cause == "quorum queues" else "app.conf.worker_eta_task_limit = 10"
    p = project(source, "sqlite", "rabbitmq", dblock_wait_in=wait_in)
    worker = p.worker(concurrency=1)
    assert (f"With {cause}, calls that wait in the broker can use up" in worker.log) is (wait_in == "broker")
    if wait_in == "store":
        for _ in range(15):
            p.job.delay()
        assert p.plain.delay(value="through").get(timeout=30) == "through"


def test_a_worker_that_the_broker_keeps_busy_still_runs_parked_calls(project):
    p = project(MUTEX + PLAIN)
    p.worker()
    with lock("job", app=p.app):
        results = park(p, 5)
        flood = [p.plain.delay(seconds=0.2) for _ in range(600)]
    assert [result.get(timeout=50) for result in results] == list(range(5))
    assert flood[-1].state == "PENDING"


def test_a_call_that_is_stuck_behind_long_tasks_is_taken_over_by_an_idle_worker(project):
    p = project(MUTEX + PLAIN)
    busy = p.worker(concurrency=1)
    with lock("job", app=p.app):
        [result] = park(p, 1)
        finish = p.hold(p.plain)
    wait_for(lambda: busy.log.count(f"[{result.id}] received") == 2)
    p.worker()
    assert result.get(timeout=30) == 0
    finish()
    wait_for(lambda: busy.log.count(f"[{result.id}] ignored") == 2)
    assert (len(p.notes("start", id=result.id)), result.state) == (1, "SUCCESS")


def test_a_broker_without_an_event_loop_works_too(project, tmp_path):
    folders = dict.fromkeys(["data_folder_in", "data_folder_out", "control_folder"], str(tmp_path))
    p = project(MUTEX, "sqlite", "filesystem://", broker_transport_options={**folders, "polling_interval": 0.05})
    p.worker()
    with lock("job", app=p.app):
        results = park(p, 6)
    assert [result.get(timeout=60) for result in results] == list(range(6))


def test_parking_comes_before_reviews_since_the_broker_no_longer_has_the_calls(project):
    """Without ``acks_late`` nothing slows the children down, and a kill would lose all that had piled up."""
    slow_reviews = in_processes("""
        from celery_dblock.worker import dispatcher, parker
        def review(*arguments, review=dispatcher.review):
            time.sleep(0.03)
            return review(*arguments)
        def add(self, refused, add=parker.Parker.add):
            journal.note("refused", unparked=len(self))
            return add(self, refused)
        dispatcher.review, parker.Parker.add = review, add
    """)
    p = project(job(base="ThrottledTask", lock_key="key", lock_interval="1d") + slow_reviews, results=None)
    for key in range(400):
        with lock(f"job:{key}", app=p.app, interval="1d"):
            p.job.delay(key)
    p.worker()
    assert max(note["unparked"] for note in p.wait("refused", 400)) < 200
    wait_for(lambda: sum(each.waiting for each in Locks(p.app).list()) == 400)
