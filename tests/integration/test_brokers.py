"""Messages that a broker hands back, and a broker that blocks its publishers."""

import signal

import pytest

from celery_dblock import TaskDropped, lock
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.servers import Moto, RabbitMQ

LATE = {"lock_key": [], "lock_on_conflict": "drop", "acks_late": True}
NAMES = ["early", "late", "retrying"]


@pytest.mark.parametrize("broker", [pytest.param("redis", marks=pytest.mark.oldest), "rabbitmq"])
def test_a_duplicate_that_was_prefetched_at_a_warm_restart_is_dropped(broker, project):
    p = project(job(lock_interval=3600, **LATE), broker=broker)
    worker = p.worker(concurrency=1)
    finish, duplicate = p.hold(p.job), p.job.delay()
    worker.wait_for_log(f"[{duplicate.id}] received")
    worker.popen.send_signal(signal.SIGTERM)
    worker.wait_for_log("Warm shutdown")
    finish()
    worker.popen.wait(60)
    p.worker()
    with pytest.raises(TaskDropped):
        duplicate.get(timeout=60)


@pytest.mark.parametrize("on_store_error", ["defer", "run"])
def test_a_killed_run_that_sqs_hands_back_to_a_busy_key_waits(on_store_error, project, cleanup, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    sqs = f"sqs://key:secret@127.0.0.1:{cleanup.enter_context(Moto()).port}"
    options = {"region": "us-east-1", "is_secure": False, "visibility_timeout": 4, "wait_time_seconds": 1}
    settings = {"broker_transport_options": options, "worker_prefetch_multiplier": 1}
    source = job(lock_ttl=2, lock_on_store_error=on_store_error, **LATE)
    p = project(source, broker=sqs, worker_enable_remote_control=False, **settings)
    doomed = p.worker(concurrency=1)
    finish = p.hold(p.job, value="again")
    doomed.kill()
    with lock("job", app=p.app, wait=60):
        worker = p.worker()
        wait_for(lambda: f"[{finish.id}] ignored" in worker.log)
    assert finish() == "again"


def test_under_an_alarm_no_wait_for_a_confirm_is_endless_and_each_call_runs_once(project, cleanup):
    rabbitmq = cleanup.enter_context(RabbitMQ())
    impatient = in_processes("from celery_dblock.util import broker\nbroker.CONFIRM_TIMEOUT = 1")
    tasks = "".join(job(name, lock_key=[], lock_on_conflict="defer", acks_late=name == "late") for name in NAMES)
    p = project(tasks + impatient, broker=rabbitmq.new_url())
    with lock("early", app=p.app), lock("late", app=p.app):
        results = [p.early.delay(), p.late.delay(), p.retrying.delay(fail=1)]
        wait_for(lambda: p.queued(p.name) == len(results))
        rabbitmq.control("set_vm_memory_high_watermark", 0)
        wait_for(lambda: "memory resource limit alarm set" in rabbitmq.logs())
        worker = p.worker(concurrency=3)
        for text in ("Cannot defer early", "Cannot defer late", "Cannot send a retry of retrying"):
            worker.wait_for_log(text)
    for name in ("early", "late"):
        p.wait("end", task=name)
    rabbitmq.control("set_vm_memory_high_watermark", 0.9)
    assert [result.get(timeout=60) for result in results] == [None] * 3
    wait_for(lambda: not p.queued(p.name) and not any(p.app.control.inspect(limit=1, timeout=60).scheduled().values()))
    assert [len(p.notes("start", task=name)) for name in NAMES] == [1, 1, 2]
