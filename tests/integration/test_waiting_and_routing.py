"""A waiting call stays the message that it was, in its own queue, wherever it waits."""

import boto3
import pytest

from celery_dblock import lock
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.servers import Moto
from tests.support.waiting import MUTEX, PLAIN, QUORUM

either_place = pytest.mark.parametrize("wait_in", ["store", "broker"])


@either_place
def test_no_waiter_sleeps_in_a_pool_slot(project, wait_in):
    p = project(job(base="ThrottledTask", lock_rate="1/0.2s") + PLAIN, dblock_wait_in=wait_in)
    p.worker(concurrency=1)
    for _ in range(150):
        p.job.delay()
    p.plain.delay().get(timeout=60)
    assert len(p.notes("start", task="job")) < 75


@pytest.mark.oldest
@either_place
@pytest.mark.parametrize(("broker", "kind"), [("redis", "classic"), ("rabbitmq", "classic"), ("rabbitmq", "quorum")])
def test_a_waiter_does_not_pass_through_its_exchange_again(project, wait_in, broker, kind):
    routing = f"""
from kombu import Exchange, Queue
events, arguments = Exchange(app.main + "-events", "topic"), {{"x-queue-type": {kind!r}}}
app.conf.task_queues = [Queue(app.main, events, "work.job", queue_arguments=arguments)]
audit = Queue(app.main + "-audit", events, "#")
"""
    p = project(job(base="ThrottledTask", lock_rate="1/s") + routing, broker=broker, dblock_wait_in=wait_in)
    p.worker()
    with p.app.connection_for_write() as connection:
        p.audit(connection.default_channel).declare()
    for result in [p.job.delay() for _ in range(5)]:
        result.get(timeout=60)
    assert (len(p.notes("start")), p.queued(f"{p.name}-audit")) == (5, 5)


@either_place
@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_each_workers_copy_of_a_broadcast_is_judged_once_on_its_own(project, wait_in, broker):
    source = """
from kombu.common import Broadcast
from celery_dblock import ThrottledTask
app.conf.task_queues = [Broadcast(app.main)]

@app.task(base=ThrottledTask, name="local", bind=True, shared=False, lock_rate="1/s", lock_key=lambda: os.getpgid(0))
def local(self):
    journal.note("ran", task="local", worker=self.request.hostname, id=self.request.id)

@app.task(base=ThrottledTask, name="roomy", bind=True, shared=False, lock_rate="100/s")
def roomy(self):
    journal.note("ran", task="roomy", worker=self.request.hostname, id=self.request.id)
    time.sleep(1)

@app.task(name="ping", bind=True, shared=False)
def ping(self):
    journal.note("pong", worker=self.request.hostname)
"""
    p = project(source, broker=broker, results=None, dblock_wait_in=wait_in)
    p.workers(2)
    # On Redis, a sender takes an exchange for a direct one until it has declared it.
    fanout = {"declare": [p.app.conf.task_queues[0].exchange]}
    # Redis keeps no message for a worker that has not subscribed yet.
    wait_for(lambda: p.ping.apply_async(**fanout) and len({note["worker"] for note in p.notes("pong")}) == 2)
    for task in [p.local] * 3 + [p.roomy]:
        task.apply_async(**fanout)
    p.wait("ran", 8)
    wait_for(lambda: not any(p.app.control.inspect(limit=2, timeout=60).scheduled().values()))
    runs = [(note["worker"], note["id"]) for note in p.notes("ran")]
    assert len(runs) == len(set(runs)) == 8


@pytest.mark.oldest
@either_place
def test_a_call_on_a_quorum_queue_of_its_own_runs_there_and_so_does_its_retry(project, wait_in):
    routing = """
from kombu import Exchange, Queue
app.conf.task_queues = [
    Queue(name, Exchange(app.main, "topic"), name, queue_arguments={"x-queue-type": "quorum"})
    for name in (app.main, app.main + "-gpu")
]
"""
    p = project(MUTEX + QUORUM + routing, broker="rabbitmq", dblock_wait_in=wait_in)
    p.worker("-Q", p.name)
    gpu = p.worker("-Q", f"{p.name}-gpu")
    with lock("job", app=p.app):
        result = p.job.apply_async(kwargs={"fail": 1}, queue=f"{p.name}-gpu")
        gpu.wait_for_log(f"[{result.id}] deferred")
    result.get(timeout=60)
    gpu.wait_for_log(f"[{result.id}] succeeded")


@either_place
def test_a_call_from_send_task_keeps_its_serializer_and_has_no_parent(project, wait_in):
    source = """
from celery_dblock import ThrottledTask
@app.task(base=ThrottledTask, name="job", bind=True, shared=False, lock_concurrency=1)
def job(self, value):
    return repr(value), self.request.parent_id
"""
    p = project(source, accept_content=["json", "pickle"], dblock_wait_in=wait_in)
    worker = p.worker()
    with lock("job", app=p.app):
        result = p.app.send_task("job", [{1: (2, 3)}], serializer="pickle")
        worker.wait_for_log(f"[{result.id}] deferred")
    assert list(result.get(timeout=60)) == ["{1: (2, 3)}", None]


@pytest.fixture
def on_sqs(project, cleanup, monkeypatch):
    """Makes a project whose queue is there already, so that kombu does not give it a visibility timeout."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    address = f"127.0.0.1:{cleanup.enter_context(Moto()).port}"
    login = {"aws_access_key_id": "key", "aws_secret_access_key": "secret"}
    client = boto3.client("sqs", "us-east-1", endpoint_url=f"http://{address}", **login)

    def make(source, queue, attributes, **settings):
        client.create_queue(QueueName=queue, Attributes=attributes)
        options = {"region": "us-east-1", "is_secure": False, "wait_time_seconds": 1}
        settings |= {"broker_transport_options": options, "worker_enable_remote_control": False}
        return project(source, "sqlite", f"sqs://key:secret@{address}", task_default_queue=queue, **settings)

    return make


@either_place
def test_a_wait_longer_than_the_visibility_timeout_of_an_sqs_queue_doubles_no_call(on_sqs, wait_in):
    p = on_sqs(job(lock_interval=35, lock_on_conflict="defer", lock_key=[]), "work", {}, dblock_wait_in=wait_in)
    worker = p.worker()
    p.job.delay().get(timeout=60)
    result = p.job.delay()
    worker.wait_for_log(f"[{result.id}] deferred")
    if wait_in == "broker":
        assert f"[{result.id}] deferred for 15.0 s" in worker.log
        result.get(timeout=90)
        assert len(p.notes("start", id=result.id)) == 1
        assert worker.log.count(f"[{result.id}] received") == worker.log.count(f"[{result.id}] deferred") + 1
    else:
        assert p.job.lock_status().waiting == 1


@either_place
def test_a_waiter_keeps_its_message_group_on_an_sqs_fifo_queue(on_sqs, wait_in):
    noting = in_processes("""
        @signals.task_prerun.connect
        def note_group(task, **_):
            journal.note("delivered", group=task.request.properties.get("MessageGroupId"))
    """)
    p = on_sqs(MUTEX + noting, "work.fifo", {"FifoQueue": "true"}, dblock_wait_in=wait_in)
    worker = p.worker()
    with lock("job", app=p.app):
        result = p.job.apply_async(MessageGroupId="tenant-7")
        worker.wait_for_log(f"[{result.id}] deferred")
    result.get(timeout=60)
    assert {note["group"] for note in p.wait("delivered", 2)} == {"tenant-7"}
