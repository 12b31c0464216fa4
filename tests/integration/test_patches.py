"""Which apps are patched, and when, in real workers."""

import pytest

from celery_dblock import TaskDropped
from celery_dblock.beat.headers import ENTRY, SLOT, TOKEN
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import HOUR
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
    p = project(job(base=None), store=None)
    p.worker(pool=pool)
    assert p.job.delay(value="before").get(timeout=60) == "before"

    def take_over(_, now):
        return None, {"cursor": 1, "expires": now + HOUR, "contests": [[0, None, now + HOUR]]}, now + HOUR

    store_for(p.app).update("beat:entry", take_over)
    slot = {ENTRY: "entry", SLOT: "1970-01-01T00:00:00+00:00"}
    first, *others = ({"task_id": token, "headers": slot | {TOKEN: token}} for token in "abcd")
    assert p.job.apply_async(["slot"], {"value": "first"}, **first).get(timeout=60) == "first"
    for result in [p.job.apply_async(["slot"], **options) for options in others]:
        with pytest.raises(TaskDropped, match="another message for this slot came first"):
            result.get(timeout=60)
    assert [note["id"] for note in p.notes("start", key="slot")] == ["a"]
