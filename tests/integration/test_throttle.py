"""Limits across workers, and what a deferral through the broker keeps."""

import time

import pytest
from celery.exceptions import TaskRevokedError

from celery_dblock import ConfigurationError
from celery_dblock.util.units import SECOND
from tests.support.events import listening
from tests.support.processes import wait_for
from tests.support.project import job

DEFERRING = job(lock_key="key", lock_on_conflict="defer")
IN_BROKER = {"dblock_wait_in": "broker"}


@pytest.mark.parametrize("kind", ["redis", "mysql", "postgresql"])
def test_three_workers_keep_to_one_rate_and_one_concurrency(kind, project):
    source = job("paced", "ThrottledTask", lock_rate="10/s") + job("few", "ThrottledTask", lock_concurrency=2)
    p = project(source, store=kind)
    p.workers(3)
    count = 100 if kind == "redis" else 40
    results = [p.paced.delay(value=number) for number in range(count)]
    results += [p.few.delay(seconds=0.2, value=count + number) for number in range(20)]
    assert [result.get(timeout=120) for result in results] == list(range(count + 20))
    starts = sorted(note["token"] for note in p.notes("start", task="paced"))
    assert len(starts) == count
    assert all(later - earlier > SECOND for earlier, later in zip(starts, starts[10:], strict=False))
    assert p.most_at_once(task="few") <= 2
    assert {note["retries"] for note in p.notes("start")} == {0}
    assert "ERROR" not in p.logs


INSPECTING = """
from celery_dblock import SingletonTask
@app.task(base=SingletonTask, name="inspect", bind=True, lock_name="job",
          lock_key="key", lock_on_conflict="defer", shared=False)
def inspect(self, key, extra=None):
    kept = ["id", "retries", "expires", "argsrepr", "kwargsrepr", "timelimit", "root_id", "shadow", "stamps"]
    return {
        **{name: self.request.get(name) for name in kept},
        "queue": self.request.delivery_info["routing_key"],
        "priority": self.request.delivery_info["priority"],
        "headers": [name for name in self.request.headers if name in ("mine", "dblock_notes")],
        "extra": repr(extra),
    }
"""


@pytest.mark.oldest
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_a_deferred_call_keeps_all_that_it_was_sent_with(broker, project):
    p = project(DEFERRING + INSPECTING, broker=broker, accept_content=["json", "pickle"], **IN_BROKER)
    worker = p.worker("-Q", f"{p.name},{p.name}-other")
    options = {"queue": f"{p.name}-other", "priority": 3, "expires": 600, "argsrepr": "(secret)", "kwargsrepr": "{}"}
    options |= {"time_limit": 99, "headers": {"mine": 1}, "serializer": "pickle", "compression": "zlib"}

    def send():
        signature = p.inspect.s("key", (1, {2}))
        signature.stamp(colour="red")
        return signature.apply_async(**options)

    at_once = send().get(timeout=60)
    finish, result = p.hold(p.job, "key"), send()
    wait_for(lambda: worker.log.count(f"[{result.id}] deferred") >= 2)
    finish()
    deferred = result.get(timeout=60)
    assert deferred.pop("expires")
    assert deferred == {name: at_once[name] for name in deferred} | {"id": result.id, "root_id": result.id}
    assert (deferred["extra"], deferred["argsrepr"], deferred["headers"]) == ("(1, {2})", "(secret)", ["mine"])


def test_a_call_whose_serializer_header_is_malformed_fails_clearly_and_frees_its_worker(project):
    p = project(DEFERRING)
    p.worker()
    finish = p.hold(p.job, "key")
    with pytest.raises(ConfigurationError, match="The header dblock_serializer='nope' is not valid"):
        p.job.apply_async(["key"], headers={"dblock_serializer": "nope"}).get(timeout=60)
    finish()


@pytest.mark.parametrize("acks_late", [False, True])
def test_a_deferral_that_cannot_be_published_loses_nothing(acks_late, project):
    refusing = """
from kombu.exceptions import OperationalError
send = app.send_task
def send_unless_deferred(*args, **options):
    if "dblock_notes" in (options.get("headers") or {}):
        journal.note("refused")
        raise OperationalError("the broker refuses")
    return send(*args, **options)
app.send_task = send_unless_deferred
"""
    p = project(DEFERRING + refusing, task_acks_late=acks_late, **IN_BROKER)
    p.worker()
    finish, result = p.hold(p.job), p.job.delay(value="kept")
    p.wait("refused", 2)
    finish()
    assert result.get(timeout=60) == "kept"
    assert len(p.notes("start", id=result.id)) == 1


@pytest.mark.oldest
def test_a_deferral_that_never_reaches_rabbitmq_is_sent_again(project, proxy):
    link = proxy("rabbitmq")
    p = project(DEFERRING, broker=link.url, broker_pool_limit=2, **IN_BROKER)
    p.worker()
    finish = p.hold(p.job)
    link.stall_at = b"dblock_notes"
    result = p.job.delay(value="kept")
    wait_for(lambda: link.stall_at is None)
    link.cut()
    finish()
    assert result.get(timeout=60) == "kept"
    assert len(p.notes("start", id=result.id)) == 1
    assert "Cannot defer" not in p.logs


def test_a_long_wait_is_cut_into_deferrals_below_the_visibility_timeout(project, heard):
    settings = {"broker_transport_options": {"visibility_timeout": 2}, **IN_BROKER}
    p = project(job(lock_interval=4, lock_on_conflict="defer"), **settings)
    worker = p.worker()
    assert [result.get(timeout=60) for result in [p.job.delay(value=1), p.job.delay(value=1)]] == [1, 1]
    delays = [
        float(line.split("deferred for ")[1].split()[0]) for line in worker.log.splitlines() if "deferred for" in line
    ]
    assert 0 < max(delays) <= 1


def test_drops_and_deferrals_show_in_events_with_arguments_still_redacted(project):
    p = project(DEFERRING + job("other", lock_name="job", lock_key="key", lock_on_conflict="drop"), **IN_BROKER)
    p.worker("--task-events")
    p.hold(p.job)
    events = []

    def seen(result):
        return [event for event in events if event.get("uuid") == result.id]

    def kinds(result):
        return [event["type"] for event in seen(result)]

    with listening(p.app, events) as listen_until:
        dropped, deferred = p.other.delay(), p.job.apply_async((None, 0), argsrepr="(secret)")
        listen_until(lambda: kinds(deferred).count("task-retried") > 1 and "task-revoked" in kinds(dropped))
    assert kinds(dropped) == ["task-received", "task-started", "task-revoked"]
    assert set(kinds(deferred)) == {"task-received", "task-started", "task-retried"}
    assert {event["args"] for event in seen(deferred) if "args" in event} == {"(secret)"}


@pytest.fixture(scope="module")
def p(shared_project):
    paced = job("paced", "ThrottledTask", lock_rate="2/s", lock_key="key")
    project = shared_project(DEFERRING + paced + job("plain", base=None), **IN_BROKER)
    project.worker()
    return project


def test_one_keys_backlog_holds_up_no_other_key_or_task(p):
    finish = p.hold(p.job, "busy")
    backlog = [p.job.delay("busy") for _ in range(20)]
    assert (p.job.delay("free", value=1).get(timeout=60), p.plain.delay(value=2).get(timeout=60)) == (1, 2)
    assert {result.state for result in backlog} == {"PENDING"}
    finish()
    assert [result.get(timeout=120) for result in backlog] == [None] * 20


def test_a_revoked_backlog_leaves_later_calls_no_long_wait(p):
    backlog = [p.paced.delay("key") for _ in range(300)]
    wait_for(lambda: f"[{backlog[-1].id}] deferred" in p.logs)
    p.app.control.revoke([result.id for result in backlog])
    wait_for(lambda: "Tasks flagged as revoked" in p.logs)
    time.sleep(0.3)
    # The line had turns for 150 s.
    assert [result.get(timeout=60) for result in [p.paced.delay("key", value=1) for _ in range(4)]] == [1] * 4


def test_expiry_bounds_the_wait(p):
    finish = p.hold(p.job, "expiring")
    with pytest.raises(TaskRevokedError):
        p.job.apply_async(["expiring"], expires=2).get(timeout=60)
    finish()
