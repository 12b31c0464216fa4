"""What real workers and beats write to history, as another process reads it."""

import json
import os
import signal
from datetime import datetime, timezone

import pytest

from celery_dblock import Locks, Schedules
from tests.support.processes import wait_for
from tests.support.project import job

FAILING = """
@app.task(name="failing", shared=False)
def failing(secret):
    raise KeyError(secret)
"""
SOURCE = (
    job(lock_key="key", lock_on_conflict="drop", lock_name="job")
    + job("brief", lock_key="key", lock_on_conflict="drop", lock_name="job", lock_ttl=3)
    + job("quiet", lock_key=[], lock_on_conflict="return_none")
    + job("plain", base=None)
    + FAILING
)


def lines(p, count, **search):
    """Wait for so many, and return each as its action and its reason, in the order of the alphabet."""
    found = wait_for(lambda: len(found := Locks(p.app).history(**search)) >= count and found, f"{count} of {search}")
    return sorted((line.action, line.reason) for line in found)


@pytest.mark.oldest
@pytest.mark.parametrize(("store", "pool"), [("postgresql", "prefork"), ("redis", "gevent")])
def test_each_slot_has_its_fate_and_a_drop_names_its_holder(project, store, pool):
    p = project(SOURCE, store=store)
    p.start("beat", "-S", "dblock")
    p.worker(pool=pool, concurrency=4)
    holding, schedules = [p.hold(p.job, "busy"), p.hold(p.quiet)], Schedules(p.app)
    calls = {"plain": ["plain"], "locked": ["job", "free"], "busy": ["job", "busy"], "quiet": ["quiet"]}
    for name, (task, *args) in (calls | {"failing": ["failing", "hunter2"]}).items():
        schedules.save(name, task, datetime.now(timezone.utc), args=args)
    assert lines(p, 3, entry="plain") == [("saved", None), ("sent", None), ("succeeded", None)]
    assert lines(p, 3, entry="locked") == [("saved", None), ("sent", None), ("succeeded", None)]
    assert lines(p, 3, entry="failing") == [("failed", "KeyError"), ("saved", None), ("sent", None)]
    assert lines(p, 3, entry="busy") == [("dropped", "held"), ("saved", None), ("sent", None)]
    assert lines(p, 3, entry="quiet") == [("dropped", "held"), ("saved", None), ("sent", None)]

    printed = json.loads(p.celery("dblock", "history", "--entry", "busy", "--json").stdout)
    [dropped] = [line for line in printed if line["action"] == "dropped"]
    assert (dropped["key"], dropped["holder"]) == ("job:busy", holding[0].id)
    assert lines(p, 2, task_id=dropped["task_id"]) == [("dropped", "held"), ("sent", None)]

    holding[1]()
    schedules.save("quiet again", "quiet", "1d")
    by_hand = schedules.run_now("quiet again")
    assert lines(p, 3, task_id=by_hand.id) == [
        ("run", None),
        ("sent", "manual"),
        ("succeeded", None),
    ]
    assert "hunter2" not in repr(Locks(p.app).history())


def test_a_killed_child_a_frozen_worker_and_the_last_drop_before_a_shutdown_are_recorded(project):
    p = project(SOURCE)
    frozen = p.worker()
    killed = p.hold(p.job, "a")
    os.kill(p.notes("start", id=killed.id)[0]["pid"], signal.SIGKILL)
    assert lines(p, 1, task_id=killed.id) == [("killed", "died")]

    overtaken = p.hold(p.brief, "b")
    p.app.control.cancel_consumer(p.name, reply=True, limit=1, timeout=60)
    frozen.signal(signal.SIGSTOP)
    other = p.worker()
    wait_for(lambda: not p.job.lock_status("b").holders)
    successor = p.hold(p.job, "b")
    frozen.signal(signal.SIGCONT)
    assert lines(p, 2, task_id=overtaken.id) == [("killed", "lapsed"), ("lost", None)]
    assert {line.holder for line in Locks(p.app).history(task_id=overtaken.id)} == {successor.id, None}

    last = p.job.delay("b")
    wait_for(last.ready)
    p.journal.open(successor.gate)
    other.popen.terminate()
    other.popen.wait(60)
    assert [(line.action, line.holder) for line in Locks(p.app).history(task_id=last.id)] == [("dropped", successor.id)]


ENDINGS = """
from celery.exceptions import Ignore, Reject

@app.task(name="ending", bind=True, shared=False)
def ending(self, how):
    if how == "replace":
        return self.replace(plain.s())
    raise Ignore if how == "ignore" else Reject(requeue=True)
"""


@pytest.mark.oldest
@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_slot_has_one_fate_however_its_call_ends(project, pool):
    p = project(SOURCE + ENDINGS + job("slow", time_limit=3))
    p.worker(pool=pool, concurrency=3)
    calls = {
        "retried": ("job", {"key": "a", "fail": 2}),
        "too slow": ("slow", {"gate": "shut"}),
        "terminated": ("job", {"key": "b", "gate": "shut"}),
        "unknown": ("absent", {}),
        **{how: ("ending", {"how": how}) for how in ("replace", "ignore", "reject")},
    }
    for name, (task, kwargs) in calls.items():
        Schedules(p.app).save(name, task, "1d", kwargs=kwargs)
        Schedules(p.app).run_now(name)
    p.app.control.revoke(p.wait("start", key="b")[0]["id"], terminate=True)
    fates = {
        "too slow": [("failed", "TimeLimitExceeded"), ("killed", "time_limit")],
        "terminated": [("killed", "terminated"), ("revoked", "terminated")],
        "unknown": [("failed", "NotRegistered")],
        "replace": [("ignored", "replaced")],
        "ignore": [("ignored", None)],
        "reject": [("failed", "Reject")],
        "retried": [("succeeded", None)],
    }
    by_hand = [("saved", None), ("run", None), ("sent", "manual")]
    for name, fate in fates.items():
        wait_for(lambda name=name, fate=fate: set(fate) <= set(lines(p, 1, entry=name)), f"the fate of {name}")
    assert {name: lines(p, 1, entry=name) for name in fates} == {name: sorted(fates[name] + by_hand) for name in fates}


def test_a_worker_that_has_none_of_our_settings_records_the_fate_of_a_manual_run(project):
    p = project(job("plain", base=None), store=None)
    p.worker()
    Schedules(p.app).save("entry", "plain", "1d")
    assert ("succeeded", None) in lines(p, 3, task_id=Schedules(p.app).run_now("entry").id)
