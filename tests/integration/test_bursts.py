"""Coalescing, unique calls and debouncing."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import celery
import pytest
from celery.exceptions import TaskRevokedError
from kombu.exceptions import OperationalError

from celery_dblock import LockBusy, TaskDropped, lock
from celery_dblock.util.units import SECOND
from tests.support.processes import free_port, wait_for
from tests.support.project import job

BY_KEY = {"lock_key": "key"}
SOURCE = (
    job("coalescing", lock_on_conflict="coalesce", **BY_KEY)
    + job("unique", lock_unique=True, **BY_KEY)
    + job("raising", lock_unique="raise", **BY_KEY)
    + job("spaced", lock_unique=True, lock_interval=600, **BY_KEY)
    + job("both", lock_unique=True, lock_on_conflict="coalesce", **BY_KEY)
    + job("credit", lock_name="account", lock_unique=True, lock_on_conflict="defer", **BY_KEY)
    + job("debit", lock_name="account", lock_unique=True, lock_on_conflict="defer", **BY_KEY)
    + job("debounced", lock_debounce=2, **BY_KEY)
    + job("bounded", lock_debounce=5, lock_debounce_max=5, **BY_KEY)
    + """
@app.task(base=SingletonTask, name="relay", bind=True,
          lock_key=[], lock_on_conflict="coalesce", lock_unique=True, shared=False)
def relay(self, left):
    journal.note("relay", left=left)
    if left:
        self.delay(left - 1)
"""
)


@pytest.fixture(scope="module", params=["redis", "postgresql"])
def p(request, shared_project):
    project = shared_project(SOURCE, store=request.param)
    project.worker(concurrency=3)
    return project


def ends(results):
    return [type(result.get(timeout=60, propagate=False)) for result in results]


def test_twenty_calls_during_a_run_give_exactly_one_more(p):
    finish = p.hold(p.coalescing, "a")
    results = [p.coalescing.delay("a", value=number) for number in range(20)]
    wait_for(lambda: sum(result.ready() for result in results) == 19)
    finish()
    assert (ends(results).count(TaskDropped), ends(results).count(int)) == (19, 1)
    assert len(p.notes("start", task="coalescing")) == 2


def test_a_task_that_queues_its_own_next_run_runs_every_time(p):
    p.relay.delay(5)
    assert [note["left"] for note in p.wait("relay", 6)] == [5, 4, 3, 2, 1, 0]


def test_fifty_unique_calls_give_one_message_and_one_id(p):
    results = [p.unique.delay("a", gate="unique", value=number) for number in range(50)]
    p.wait("start", task="unique", key="a")
    results.append(p.unique.delay("a"))
    p.journal.open("unique")
    assert {(result.id, result.get(timeout=60)) for result in results} == {(results[0].id, 0)}
    assert p.logs.count(f"[{results[0].id}] received") == 1
    assert p.unique.delay("a", value="next").get(timeout=60) == "next"


def test_a_call_that_the_interval_would_drop_is_given_the_earlier_result(p):
    assert p.spaced.delay(value=1).get(timeout=60) == p.spaced.delay(value=2).get(timeout=60) == 1


def test_unique_can_raise_instead(p):
    finish = p.hold(p.raising)
    with pytest.raises(LockBusy) as caught:
        p.raising.delay()
    assert caught.value.holder == finish.id
    finish()


def test_with_coalesce_only_a_queued_call_counts(p):
    finish = p.hold(p.both)
    first, second = p.both.delay(value=1), p.both.delay(value=2)
    assert first.id == second.id != finish.id
    finish()
    assert second.get(timeout=60) == 1


def test_a_call_with_an_id_or_links_is_never_merged(p):
    finish = p.hold(p.unique, "b")
    results = [
        p.unique.apply_async(["b"], task_id=f"mine-{p.name}"),
        p.unique.apply_async(["b"], link=p.unique.si("c")),
    ]
    assert ends(results) == [TaskDropped] * 2
    finish()


@pytest.mark.parametrize("how", ["revoked", "expired"])
def test_a_unique_call_that_will_never_run_makes_way(p, how):
    if how == "revoked":
        # Earlier workers say nothing of a revoked call until its ETA.
        first = p.unique.apply_async([how], countdown=600 if celery.VERSION >= (5, 7) else 15)
        first.revoke()
    else:
        first = p.unique.apply_async([how], countdown=1, expires=0.5)
    with pytest.raises(TaskRevokedError):
        first.get(timeout=60)
    assert p.unique.delay(how, value=2).get(timeout=60) == 2


def test_twenty_debounced_calls_give_one_run_with_the_last_arguments(project):
    p = project(SOURCE)
    results = [p.debounced.delay("a", value=number) for number in range(20)]
    other = p.debounced.delay("b", value="other")
    p.worker()
    assert ends(results) == [TaskDropped] * 19 + [int]
    assert other.get(timeout=60) == "other"
    assert [note["value"] for note in p.notes("start", key="a")] == [19]


def test_a_debounced_call_waits_for_its_pause_and_for_the_lock_however_it_was_sent(p):
    finish = p.hold(p.debounced, "c")
    sent, result = time.time(), p.app.send_task("debounced", ["c"], {"value": "last"})
    wait_for(lambda: f"on debounced:c: the lock is held (task {finish.id})" in p.logs)
    assert time.time() - sent >= 2
    finish()
    assert result.get(timeout=60) == "last"


def test_a_stream_that_never_pauses_runs_at_the_maximum(p):
    began = time.time()
    wait_for(lambda: p.bounded.delay() and (time.sleep(0.1) or p.notes("start", task="bounded")))
    assert p.notes("start", task="bounded")[0]["token"] / SECOND - began >= 5


def test_revoking_the_surviving_call_cancels_the_burst(project):
    p = project(SOURCE)
    worker = p.worker()
    first, last = (p.debounced.apply_async(countdown=countdown) for countdown in (3, 600))
    last.revoke()
    worker.wait_for_log("flagged as revoked")
    first.get(timeout=60, propagate=False)
    assert p.debounced.delay(value="new").get(timeout=60) == "new"
    assert [note["value"] for note in p.notes("start") if note["id"] != first.id] == ["new"]


def test_a_refused_publish_is_raised_ends_its_id_and_blocks_nothing(project, proxy):
    link = proxy("redis")
    p = project(SOURCE, broker=link.url, task_publish_retry=False, broker_connection_timeout=1)
    ids = []
    send = p.app.send_task
    p.app.send_task = lambda *args, **options: ids.append(options["task_id"]) or send(*args, **options)
    link.break_link()
    with pytest.raises(OperationalError):
        p.unique.delay()
    assert p.app.AsyncResult(ids[0]).state == "FAILURE"
    link.mend()
    assert p.unique.delay().id == ids[1]


def test_a_purged_call_counts_only_until_its_ttl(project):
    p = project(job(lock_unique=True, lock_unique_ttl=2))
    began, first = time.monotonic(), p.job.delay()
    assert p.app.control.purge() == 1
    wait_for(lambda: p.job.delay().id != first.id)
    assert time.monotonic() - began > 1.9


def test_calls_go_out_while_the_store_is_down(project):
    p = project(SOURCE, store=f"redis://127.0.0.1:{free_port()}", dblock_timeout=0.2)
    assert len({task.delay().id for task in (p.unique, p.unique, p.debounced)}) == p.app.control.purge() == 3


def test_a_unique_call_that_ran_through_an_outage_blocks_no_later_one(project, proxy, servers):
    link = proxy(url := servers.url("redis"))
    p = project(job(lock_unique=True, lock_on_store_error="run"), store=url, results=None, dblock_timeout=1)
    link.break_link()
    p.worker(env={"CELERY_DBLOCK_BACKEND": link.url})
    first = p.job.delay()
    p.wait("end")
    link.mend()
    assert wait_for(lambda: p.job.delay().id != first.id)


def test_the_last_call_that_was_sent_runs_although_two_later_publishes_fail(project):
    p = project(SOURCE)
    sent, send, joined, failed = p.debounced.delay(value="A"), p.app.send_task, threading.Event(), threading.Event()

    def failing(name, args, kwargs, **_):
        # B and C have both joined the burst before B's publish fails, and then C's.
        if kwargs["value"] == "B":
            calls.append(threads.submit(p.debounced.delay, value="C"))
            joined.wait(60)
        else:
            joined.set()
            failed.wait(60)
        raise OperationalError

    p.app.send_task, calls = failing, []
    with ThreadPoolExecutor() as threads:
        with pytest.raises(OperationalError):
            p.debounced.delay(value="B")
        failed.set()
    assert isinstance(calls[0].exception(), OperationalError)
    p.app.send_task = send
    p.worker()
    assert sent.get(timeout=60) == "A"


def test_no_caller_is_given_the_id_of_a_call_that_leaves_no_result(p):
    with ThreadPoolExecutor() as threads:
        threads.submit(p.spaced.apply, ["eager"], {"gate": "eager"})
        p.wait("start", key="eager")
        during = p.spaced.delay("eager")
        p.journal.open("eager")
    assert ends([during]) == ends([p.spaced.delay("eager")]) == [TaskDropped]

    ignored = p.unique.apply_async(["ignored"], countdown=600, ignore_result=True)
    assert p.unique.delay("ignored", value=1).get(timeout=60) == 1
    assert p.unique.apply_async(["ignored"], ignore_result=True).id == ignored.id

    expired = p.spaced.delay("expired")
    expired.get(timeout=60)
    expired.forget()
    assert ends([p.spaced.delay("expired")]) == [TaskDropped]


def test_only_calls_of_one_task_merge(p):
    finish = p.hold(p.credit, "a", value="credit")
    debits = [p.debit.delay("a", value="debit") for _ in range(2)]
    assert p.credit.delay("a").id == finish.id
    assert (finish(), debits[0].get(timeout=60), debits[1].id) == ("credit", "debit", debits[0].id)


def test_raise_sees_a_holder_that_is_no_message(p):
    with lock("raising:outside", app=p.app), pytest.raises(LockBusy, match="the lock is held"):
        p.raising.delay("outside")
