"""Calls that wait in the store, on real workers. The rules themselves are tested in tests/unit/test_lanes.py."""

import pytest

from celery_dblock import Locks, lock
from tests.support.processes import wait_for
from tests.support.project import job
from tests.support.waiting import COUNT_DEFERRALS, COUNT_PUBLISHES, MUTEX, PLAIN, QUORUM, is_tidy, parked, started

pytestmark = pytest.mark.oldest

SETUPS = [
    ("prefork", "redis", "redis"),
    ("prefork", "rabbitmq", "mysql"),
    ("prefork", "quorum", "postgresql"),
    ("threads", "redis", "mariadb"),
    ("threads", "rabbitmq", "sqlite"),
    ("solo", "redis", "postgresql"),
    ("gevent", "redis", "redis"),
    ("gevent", "rabbitmq", "postgresql"),
]


@pytest.mark.parametrize(("pool", "broker", "store"), SETUPS)
def test_parked_calls_start_in_order_and_cross_the_broker_once(project, pool, broker, store):
    source = MUTEX + PLAIN + COUNT_PUBLISHES + COUNT_DEFERRALS + (QUORUM if broker == "quorum" else "")
    p = project(source, store, broker.replace("quorum", "rabbitmq"))
    worker = p.worker(pool=pool, concurrency=1 if pool == "solo" else 3)
    assert "Deferred calls wait in the store" in worker.log
    with lock("job", app=p.app):
        results = [p.job.delay(value=number) for number in range(30)]
        parked(p, 30)
        assert p.plain.delay(value="through").get(timeout=60) == "through"
    assert [result.get(timeout=60) for result in results] == list(range(30))
    assert started(p, task="job") == list(range(30))
    assert p.most_at_once(task="job") == 1
    assert p.notes("published") == []
    assert sorted(note["id"] for note in p.wait("deferred", 30)) == sorted(result.id for result in results)
    wait_for(lambda: is_tidy(p.app), "the store to be empty again")
    assert "Traceback" not in worker.log
