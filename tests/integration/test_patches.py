"""Which apps are patched, and when, in real workers."""

import pytest

from celery_dblock import TaskDropped
from celery_dblock.beat.headers import ENTRY, SLOT, TOKEN
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import HOUR
from tests.support.events import listening
from tests.support.project import job

pytestmark = pytest.mark.oldest

DESCRIBE = """
@app.task(name="describe", bind=True, shared=False)
def describe(self):
    import sys
    return {
        "is_loaded": "celery_dblock.worker.patches" in sys.modules,
        "patched": [name for name in ("__call__", "before_start", "Request") if name in vars(self) | vars(type(self))],
        "bases": [base.__name__ for base in type(self).__mro__ if base.__module__.startswith("celery_dblock")],
        "steps": len(app.steps["worker"]),
    }
"""
NEIGHBOUR = """
@app.task(name="make_another_app", shared=False)
def make_another_app():
    Celery("another", set_as_current=True)

@app.task(name="look_around", bind=True, shared=False, track_started=True)
def look_around(self):
    started_on = self.AsyncResult(self.request.id).info["hostname"]
    return [type(self.request.headers["dblock_token"]).__name__, started_on, self.request.hostname]
"""


def test_an_app_that_uses_nothing_of_ours_is_left_alone(project):
    p = project(DESCRIBE, store=None)
    worker = p.worker()
    assert p.describe.delay().get(timeout=60) == {"is_loaded": True, "patched": [], "bases": [], "steps": 0}
    assert "dblock" not in worker.log.replace(str(p.folder), "")


def test_one_setting_is_enough_for_an_app_to_be_patched(project):
    p = project(DESCRIBE, store=None, beat_scheduler="dblock")
    p.worker()
    report = p.describe.delay().get(timeout=60)
    assert report == {"is_loaded": True, "patched": ["before_start", "Request"], "bases": [], "steps": 1}


@pytest.mark.parametrize("pool", ["prefork", "threads"])
def test_a_worker_with_none_of_our_settings_still_runs_a_slot_once(pool, project):
    """Its beats were started with ``-S dblock``, and use the broker as their store."""
    p = project(job(base=None) + NEIGHBOUR, store=None)
    p.worker("--task-events", pool=pool, concurrency=1)
    p.make_another_app.delay().get(timeout=60)

    def after_a_takeover(_, now):
        return None, {"cursor": 1, "expires": now + HOUR, "contests": [[0, "winner", now + HOUR]]}, now + HOUR

    def send(task, token):
        return task.apply_async(
            task_id=token, headers={ENTRY: "entry", SLOT: "1970-01-01T00:00:00+00:00", TOKEN: token}
        )

    def revoked():
        return {event["uuid"] for event in events if event["type"] == "task-revoked"}

    store_for(p.app).update("beat:entry", after_a_takeover)
    with listening(p.app, events := []) as listen_until:
        for token in ("first", "second"):
            with pytest.raises(TaskDropped, match="another message for this slot came first"):
                send(p.job, token).get(timeout=60)
        listen_until(lambda: revoked() == {"first", "second"})
    assert p.notes("start") == []
    type_of_token, started_on, worker_name = send(p.look_around, "winner").get(timeout=60)
    assert (type_of_token, started_on) == ("str", worker_name)
