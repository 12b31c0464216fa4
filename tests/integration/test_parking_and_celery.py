"""How parked calls get on with Celery's own limits, rejections and signatures."""

import pytest
from celery import chord
from celery.exceptions import NotRegistered, TimeLimitExceeded

from celery_dblock import Locks, lock
from tests.support.processes import wait_for
from tests.support.project import in_processes, job
from tests.support.waiting import MUTEX, PLAIN, is_tidy, parked, started

pytestmark = pytest.mark.oldest

ORDERED = {"lock_key": "key", "lock_ordered": True}

REJECTING = """
from celery.exceptions import Reject
from celery_dblock import SingletonTask
from kombu import Queue

DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": f"{app.main}-dead"}
NOWHERE = {"x-dead-letter-exchange": "missing"}
app.conf.task_queues = [
    Queue(name, routing_key=name, queue_arguments=arguments)
    for name, arguments in {app.main: DEAD, f"{app.main}-other": NOWHERE}.items()
]

@app.task(name="job", base=SingletonTask, lock_key=[], lock_on_conflict="defer", acks_late=True, shared=False)
def job(value):
    raise Reject("bad", requeue=False)
"""


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_hard_time_limit_ends_an_ordered_call_and_the_next_starts(project, pool):
    p = project(job(time_limit=1, **ORDERED))
    p.worker(pool=pool)
    slow, following = p.job.delay("key", seconds=30), p.job.delay("key", value="next")
    assert following.get(timeout=30) == "next"
    assert isinstance(slow.get(timeout=30, propagate=False), TimeLimitExceeded)
    wait_for(lambda: is_tidy(p.app))


def test_calls_that_wait_for_celerys_rate_limit_hold_up_no_other_lane_and_are_charged_once(project):
    p = project(job("slow", rate_limit="1/h", **ORDERED) + job(**ORDERED))
    worker = p.worker()
    results = [p.slow.delay(key) for key in range(150)]
    p.wait("end", task="slow")
    wait_for(lambda: sum(each.waiting for each in Locks(p.app).list()) == 149)
    assert p.job.delay("free", value="through").get(timeout=30) == "through"
    assert sum(result.ready() for result in results) == 1
    assert worker.log.count("] received") < 150 + 110, "the worker has read the whole backlog into its memory"


def test_a_rejected_call_goes_to_its_queues_dead_letter_exchange(project):
    p = project(REJECTING, "sqlite", "rabbitmq")
    with p.app.connection_for_write() as connection:
        connection.default_channel.queue_declare(dead := f"{p.name}-dead", durable=True, auto_delete=False)
        p.worker()
        with lock("job", app=p.app):
            result = p.job.delay("kept")
            p.job.apply_async(["discarded"], queue=f"{p.name}-other")
            parked(p, 2)
        wait_for(lambda: is_tidy(p.app))
        message = connection.default_channel.basic_get(dead, no_ack=True)
        assert (message.headers["id"], b"kept" in bytes(message.body, "utf-8"), p.queued(dead)) == (result.id, True, 0)


def test_an_ordered_message_that_the_worker_throws_away_frees_its_place(project):
    unknown = job("new", lock_name="job", **ORDERED) + in_processes("app.tasks.pop('new')")
    p = project(job(**ORDERED) + unknown)
    p.worker()
    unregistered = p.new.delay("key")
    p.job.apply_async(["key"], serializer="pickle")
    assert p.job.delay("key", value="next").get(timeout=30) == "next"
    assert isinstance(unregistered.get(timeout=30, propagate=False), NotRegistered)


def test_a_frozen_signature_takes_its_place_when_it_is_sent_and_a_chords_body_does_not(project):
    noting = in_processes("""
        @signals.before_task_publish.connect
        def note_place(headers, **_):
            journal.note("published", has_place="dblock_place" in headers)
    """)
    p = project(job(**ORDERED) + PLAIN + noting)
    (frozen := p.job.s("key", value=0)).freeze()
    results = [frozen.delay(), p.job.delay("key", value=1)]
    p.worker()
    assert [result.get(timeout=30) for result in results] == started(p) == [0, 1]
    assert chord([p.plain.si(), p.plain.si()], p.job.si("key", value=2)).delay().get(timeout=30) == 2
    assert [note["has_place"] for note in p.notes("published")] == [False]


def test_a_stamp_revokes_a_backlog_that_is_longer_than_one_batch(project):
    p = project(MUTEX)
    p.worker()
    with lock("job", app=p.app):
        results = [p.job.s().set(stamped_headers=["batch"], batch="bad").delay() for _ in range(50)]
        kept = p.job.delay(value="kept")
        parked(p, 51)
        p.app.control.revoke_by_stamped_headers({"batch": "bad"})
        wait_for(lambda: all(result.state == "REVOKED" for result in results))
        parked(p, 1)
    assert kept.get(timeout=30) == "kept"
