"""Time that is spent on the store costs a task neither its result nor its time limit."""

import pytest

from tests.support.processes import wait_for
from tests.support.project import job

SLOT = {"dblock_entry": "entry", "dblock_token": "a", "dblock_slot": "1970-01-01T00:00:00+00:00"}
SOURCE = job() + job("soft", soft_time_limit=4) + job("hard", time_limit=4) + job("plain", base=None)


@pytest.mark.parametrize("pool", [pytest.param("prefork", marks=pytest.mark.oldest), "gevent"])
def test_a_call_with_a_time_limit_is_deferred_while_the_store_is_silent(pool, project, proxy):
    link = proxy("redis")
    p = project(SOURCE, store=link.url, dblock_timeout=60, dblock_max_delay=1)
    worker = p.worker("--time-limit", 6, pool=pool, concurrency=5)
    link.mode = "silent"
    results = [p.soft.delay(value=0), p.hard.delay(value=1), p.job.delay(value=2)]
    results.append(p.job.apply_async(kwargs={"value": 3}, time_limit=4))
    results.append(p.plain.apply_async(kwargs={"value": 4}, headers=SLOT))
    wait_for(lambda: all(f"[{result.id}] ignored" in worker.log or result.ready() for result in results))
    link.mend()
    assert [result.get(timeout=60) for result in results] == list(range(5))


def test_a_finished_body_keeps_its_result_although_the_release_would_outlast_the_limit(project, proxy):
    link = proxy("redis")
    p = project(job("soft", soft_time_limit=12) + job("hard", time_limit=12), store=link.url, dblock_timeout=60)
    p.worker()
    results = [task.delay(gate="end", value="kept") for task in (p.soft, p.hard)]
    p.wait("start", 2)
    link.break_link()
    p.journal.open("end")
    assert [result.get(timeout=60) for result in results] == ["kept"] * 2
    link.mend()
    wait_for(lambda: not (p.soft.lock_status(gate="end", value="kept").holders), timeout=50)


def test_a_call_that_never_has_long_to_ask_still_learns_of_the_outage(project, proxy):
    link = proxy("redis")
    p = project(job(soft_time_limit=4, lock_on_store_error="run"), store=link.url, dblock_max_delay=1)
    p.worker(concurrency=1)
    link.break_link()
    assert p.job.delay(value="unlocked").get(timeout=60) == "unlocked"
