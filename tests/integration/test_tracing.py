"""Tracing libraries put a header named "headers" on each message, which hides all the others from the task."""

import pytest

from celery_dblock import lock
from tests.support.beats import FAULTS, assert_each_slot_runs_once, every, inject
from tests.support.processes import wait_for
from tests.support.project import in_processes, job

pytestmark = pytest.mark.oldest

TRACERS = {
    "sentry": """
        import sentry_sdk
        from sentry_sdk.transport import Transport

        class Local(Transport):
            def capture_envelope(self, envelope):
                pass

        sentry_sdk.init(dsn="http://key@127.0.0.1/1", transport=Local, traces_sample_rate=1)
    """,
    "as ddtrace does it": """
        @signals.before_task_publish.connect
        def add_trace(headers, **_):
            headers.setdefault("headers", {})["trace-id"] = "1"
    """,
}
SOURCE = (
    job("debounced", lock_key=[], lock_debounce=1)
    + job("plain", base=None)
    + every(1, "plain", dblock_catchup="all")
    + FAULTS
    + """
@app.task(name="send", shared=False)
def send():
    return debounced.delay(value="paused").id, mutex.apply_async(headers={"own": "kept"}).id

@app.task(base=SingletonTask, name="mutex", bind=True, lock_on_conflict="defer", shared=False)
def mutex(self):
    return self.request.headers["own"]
"""
)


@pytest.mark.parametrize("tracer", TRACERS)
def test_our_headers_are_read_and_carried(tracer, project):
    p = project(in_processes(TRACERS[tracer]) + SOURCE)
    p.beats(2)
    inject(p, "kill after publish")
    wait_for(lambda: "Took over" in p.logs)
    with lock("mutex", app=p.app):
        worker = p.worker()
        debounced, deferred = p.send.delay().get(timeout=60)
        worker.wait_for_log(f"[{deferred}] deferred")
    assert p.app.AsyncResult(deferred).get(timeout=60) == "kept"
    assert p.app.AsyncResult(debounced).get(timeout=60) == "paused"
    worker.wait_for_log("another message for this slot came first")
    p.wait("start", 3, task="plain")
    assert_each_slot_runs_once(p, task="plain")
