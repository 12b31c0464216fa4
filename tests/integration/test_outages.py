"""What real workers do while the store is down or crowded."""

import contextlib
import sqlite3
import time

import pytest

from celery_dblock import StoreUnavailable
from celery_dblock.beat.headers import ENTRY, SLOT, TOKEN
from celery_dblock.stores.connect import store_for
from tests.support.processes import wait_for
from tests.support.project import job
from tests.support.servers import KINDS


def test_a_crowded_store_is_no_reason_to_run_or_fail(project, servers):
    url, source = servers.url("sqlite"), job("run", lock_on_store_error="run") + job("plain", base=None)
    p = project(source, store=url, dblock_timeout=5, dblock_on_store_error="fail")
    worker = p.worker()
    claimed = {"cursor": 1, "claims": [[0, "a", 0, 1]]}
    store_for(p.app).update("beat:entry", lambda _, now: (None, claimed, now + 10**9))
    slot = {ENTRY: "entry", TOKEN: "a", SLOT: "1970-01-01T00:00:00+00:00"}
    with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        results = [p.run.delay(value=1), p.plain.apply_async(kwargs={"value": 2}, headers=slot)]
        for result in results:
            worker.wait_for_log(f"[{result.id}] ignored")
        assert p.notes("start") == []
    assert [result.get(timeout=60) for result in results] == [1, 2]


@pytest.mark.parametrize("kind", ["redis", "mariadb", "postgresql"])
def test_a_restart_while_idle_mid_task_or_just_before_release_loses_nothing(kind, project, cleanup):
    server = cleanup.enter_context(KINDS[kind]())
    p = project(job(lock_key=[], lock_on_conflict="defer", lock_ttl=3), store=server.new_url(), dblock_timeout=2)
    worker = p.worker()
    assert p.job.delay(value="first").get(timeout=60) == "first"
    server.restart()
    finish = p.hold(p.job, value="kept")
    server.restart()
    server.stop()
    assert finish() == "kept"
    waiting = p.job.delay(value="waited")
    server.start()
    assert waiting.get(timeout=60) == "waited"
    assert worker.is_alive
    assert "Traceback" not in worker.log


def test_each_choice_for_an_outage_is_followed(project, proxy):
    link = proxy("redis")
    source = "".join(job(choice, lock_on_store_error=choice) for choice in ("defer", "run", "fail"))
    p = project(source, store=link.url, dblock_timeout=1)
    p.worker(concurrency=3)
    link.break_link()
    deferred, run, failed = p.defer.delay(value=1), p.run.delay(value=2), p.fail.delay()
    assert run.get(timeout=60) == 2
    with pytest.raises(StoreUnavailable):
        failed.get(timeout=60)
    wait_for(lambda: f"[{deferred.id}] ignored" in p.logs)
    assert [(note["task"], note["token"]) for note in p.notes("start")] == [("run", None)]
    link.mend()
    assert deferred.get(timeout=60) == 1
    assert p.notes("start", task="defer")[0]["retries"] == 0


def test_an_outage_holds_up_no_plain_task_and_loses_no_call(project, proxy):
    # If each call waited for the timeout, the plain one would start long after this test has given up.
    link = proxy("redis")
    p = project(job() + job("plain", base=None), store=link.url, dblock_timeout=3, dblock_max_delay=2)
    p.worker()
    link.break_link()
    results = [p.job.delay(value=number) for number in range(60)]
    assert p.plain.delay(value="passed").get(timeout=60) == "passed"
    link.mend()
    assert [result.get(timeout=60) for result in results] == list(range(60))


def test_crowded_gevent_workers_run_no_call_without_its_lock(project):
    p = project(job(base="ThrottledTask", lock_concurrency=300, lock_on_store_error="run"), dblock_max_delay=5)
    results = [p.job.delay(gate="full", seconds=1) for _ in range(1500)]
    p.workers(2, pool="gevent", concurrency=500)
    p.wait("start", 300)
    p.journal.open("full")
    wait_for(lambda: time.sleep(1) or len(p.notes("end")) >= len(results), timeout=200)
    assert [note for note in p.notes("start") if note["token"] is None] == []
    assert p.most_at_once() == 300
