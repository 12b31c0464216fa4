"""Shared limits, back-offs and steering on real workers. The rules themselves are tested in tests/unit."""

import pytest
from celery import chain

from celery_dblock import ConfigurationError, Locks, TaskDropped
from tests.support import sharing
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.sharing import limited
from tests.support.waiting import PLAIN, is_tidy, parked, started

PER_TENANT = limited("job", 'Limit("api", concurrency=1), Limit("plan", key="key", concurrency=lambda key, **_: 2)')

BACKS_OFF = """
from celery_dblock import Limit, ThrottledTask

@app.task(name="job", base=ThrottledTask, bind=True, shared=False, autoretry_for=(Exception,), **OPTIONS,
          lock_limits=[Limit("api", concurrency=1), Limit("db", rate="1000/s")])
def job(self, value):
    journal.note("start", value=value, retries=self.request.retries, token=self.lease.token)
    if value == "refused" and not (journal.folder / "gate-once").exists():
        journal.wait_at("others are sent")
        journal.open("once")
        journal.note("429")
        raise self.back_off("3", limit=self.lock_limits[1])
    return value
"""


@pytest.mark.oldest
@pytest.mark.parametrize("store", ["redis", "mysql"])
def test_a_small_tenant_takes_turns_with_a_backlog(project, store):
    p = project(PER_TENANT, store=store)
    p.workers(2)
    finish = p.hold(p.job, "big", value="big")
    for tenant, count, total in [("big", 40, 40), ("small", 3, 43)]:
        results = [p.job.delay(tenant, value=tenant) for _ in range(count)]
        parked(p, total, "api")
    finish()
    for result in results:
        result.get(timeout=60)
    p.wait("end", 44)
    # A lane whose worker is too slow for its turn may lose it, so this leaves some room.
    assert started(p)[:12].count("small") == 3
    assert p.most_at_once() == 1
    wait_for(lambda: is_tidy(p.app))


@pytest.mark.parametrize(("store", "wait_in"), [("redis", "store"), ("postgresql", "store"), ("redis", "broker")])
def test_transfers_never_overlap_on_an_account_and_all_end(project, store, wait_in):
    p = project(sharing.TRANSFER, store=store, dblock_wait_in=wait_in)
    p.workers(2, concurrency=3)
    sharing.send_transfers(p, 150)
    done = p.wait("transfer", 150)
    assert (sorted(note["number"] for note in done), sharing.overlaps(done)) == (list(range(150)), 0)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("options", "wait_in", "was_parked"),
    [
        ({}, "store", False),
        ({"acks_late": True}, "store", True),
        ({"lock_ordered": True, "lock_key": []}, "store", True),
        ({}, "broker", False),
    ],
    ids=str,
)
def test_a_back_off_stops_every_worker_and_spends_no_retry(project, options, wait_in, was_parked):
    p = project(f"OPTIONS = {options}" + BACKS_OFF + PLAIN, dblock_wait_in=wait_in)
    p.workers(2)
    if was_parked:
        Locks(p.app).pause("db")
    workflow = chain(p.job.s("refused"), p.plain.si(value="went on")).delay()
    if was_parked:
        # An ordered call is parked before it is judged, so only its deferral shows that the pause has held it up.
        wait_for(lambda: f"[{workflow.parent.id}] deferred for" in p.logs, "the first call to be deferred")
        Locks(p.app).resume("db")
    p.wait("start")
    others = [p.job.delay(number) for number in range(3)]
    wait_for(lambda: all(f"[{result.id}] deferred for" in p.logs for result in others), "the others to be deferred")
    p.journal.open("others are sent")
    assert [result.get(timeout=60) for result in (workflow, *others)] == ["went on", 0, 1, 2]
    [refusal], (_, *later) = p.notes("429"), [note for note in p.notes("start") if "task" not in note]
    assert min(note["at"] for note in later) >= refusal["at"] + 3
    assert [note["retries"] for note in later] == [0] * 4
    assert later[0]["value"] == "refused" or wait_in == "broker"


@pytest.mark.oldest
def test_a_pause_and_an_override_outlive_all_workers(project):
    p = project(limited("job", 'Limit("api", concurrency=1), Limit("plan", key="key", concurrency=9)'))
    for command in (["pause", "plan:acme"], ["override", "api", "--concurrency", "3"]):
        assert p.celery("dblock", *command).returncode == 0
    worker = p.worker(concurrency=4)
    results = [p.job.delay("acme", gate="open") for _ in range(4)]
    parked(p, 4, "plan:acme")
    worker.kill()
    p.worker(concurrency=4)
    p.job.delay("other").get(timeout=60)
    assert p.notes("start", key="acme") == []
    assert "4 of them wait for plan:acme: it is paused" in p.celery("dblock", "show", "api").stdout
    Locks(p.app).resume("plan:acme")
    p.wait("start", 3, key="acme")
    p.journal.open("open")
    for result in results:
        result.get(timeout=60)
    assert p.most_at_once() == 3


def test_an_override_reaches_an_ordered_lane_that_waits_for_a_run(project):
    p = project(job(lock_key=[], lock_ordered=True, lock_ttl=600))
    p.worker(concurrency=3)
    finish = p.hold(p.job, value=0)
    results = [p.job.delay(value=value) for value in (1, 2)]
    parked(p, 2)
    Locks(p.app).override("job", concurrency=3)
    assert [result.get(timeout=60) for result in results] + [finish()] == [1, 2, 0]


@pytest.mark.oldest
def test_duplicates_of_a_charge_a_failure_and_a_redelivery_give_one_successful_run(project):
    p = project(sharing.CHARGE)
    p.workers(2)
    results, charged = sharing.charge_many_times(p, 50)
    assert sorted(result.state for result in results) == ["FAILURE", *["REVOKED"] * 49, "SUCCESS"]
    assert (len(p.notes("start")), p.app.backend.get_task_meta(charged, cache=False)["result"]) == (2, "charged")
    with pytest.raises(TaskDropped, match="already succeeded"):
        p.charge.delay(7).get(timeout=60)


def test_a_run_that_returns_after_sending_its_retry_is_not_done(project):
    p = project(f"""{sharing.IMPORTS}
@app.task(name="job", base=SingletonTask, bind=True, shared=False, lock_done_for=600)
def job(self):
    journal.note("start")
    if not self.request.retries:
        self.retry(countdown=0, throw=False)
""")
    p.worker()
    p.job.delay()
    assert len(p.wait("start", 2)) == 2


def test_a_child_that_is_killed_between_two_reservations_frees_them_and_its_call_runs_again(project):
    dies_once = in_processes("""
        from celery_dblock.locks import joint

        def reserve(store, key, *rest, inner=joint.reserve):
            if key == "plan:acme" and not (journal.folder / "gate-died").exists():
                journal.open("died")
                os.kill(os.getpid(), signal.SIGKILL)
            return inner(store, key, *rest)

        joint.reserve = reserve
    """)
    p = project(PER_TENANT + dies_once, task_acks_late=True, task_reject_on_worker_lost=True, dblock_ttl=600)
    p.worker()
    for result in [p.job.delay("acme", 0.02) for _ in range(5)]:
        result.get(timeout=90)
    assert ((p.folder / "gate-died").exists(), len(p.notes("start")), p.most_at_once()) == (True, 5, 1)


def test_a_function_runs_only_in_the_tasks_process_and_its_error_fails_that_call_alone(project):
    source = """
def cap(key, **_):
    journal.note("asked")
    return {"good": 1, "junk": "many"}[key]
"""
    options = "lock_key=[], lock_ordered=True"
    p = project(source + limited("job", 'Limit("plan", concurrency=cap)', options=options))
    worker = p.worker()
    finish = p.hold(p.job, "good")
    junk, unknown, good = [p.job.delay(key, value=key) for key in ("junk", "unknown", "good")]
    parked(p, 3)
    finish()
    assert good.get(timeout=60) == "good"
    assert [type(result.get(timeout=60, propagate=False)) for result in (junk, unknown)] == [
        ConfigurationError,
        KeyError,
    ]
    assert worker.popen.pid not in {note["pid"] for note in p.notes("asked")}
    wait_for(lambda: is_tidy(p.app) and not list(Locks(p.app).list()))


def test_parked_calls_follow_a_deploy_that_changes_their_limits(project):
    old, new = '[Limit("old", rate="1/day"), Limit("db", concurrency=1)]', '[Limit("new", concurrency=1)]'
    p = project(limited("job", f'*({old} if os.environ.get("OLD") else {new})'))
    worker = p.worker(env={"OLD": "1"})
    results = [p.job.delay(value=value) for value in range(4)]
    parked(p, 3, "old")
    worker.popen.terminate()
    worker.popen.wait(60)
    p.worker()
    assert [result.get(timeout=60) for result in results] == [0, 1, 2, 3]
    wait_for(lambda: is_tidy(p.app))


def test_a_wrong_limit_stops_the_worker_and_names_the_task(project):
    p = project(limited("job", 'Limit("api", rate="1/s", cost=-1)'))
    worker = p.start_worker()
    assert worker.popen.wait(60) != 0
    assert "Task job: Limit('api') cost=-1 is not valid: give a whole number from 0" in worker.log
