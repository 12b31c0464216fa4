"""Smoke tests with pytest-celery, over local processes in place of its containers."""

import pytest
from pytest_celery import (
    CeleryBackendCluster,
    CeleryBrokerCluster,
    CeleryTestBackend,
    CeleryTestBroker,
    CeleryTestWorker,
    CeleryWorkerCluster,
)

from celery_dblock import TaskDropped
from tests.support.project import job


class LocalContainer:
    """As much of a container as pytest-celery's nodes use."""

    def __init__(self, url=None, process=None):
        self.name = url or "worker"
        self.celeryconfig = {"url": url, "host_url": url}
        self.logs = lambda: process.log


@pytest.fixture(params=["redis", "rabbitmq"])
def p(request, project):
    return project(job(lock_interval=600), store="sqlite", broker=request.param)


@pytest.fixture
def celery_broker_cluster(p):
    return CeleryBrokerCluster(CeleryTestBroker(LocalContainer(p.app.conf.broker_url)))


@pytest.fixture
def celery_backend_cluster(p):
    return CeleryBackendCluster(CeleryTestBackend(LocalContainer(p.app.conf.result_backend)))


@pytest.fixture
def celery_worker_cluster(p):
    return CeleryWorkerCluster(CeleryTestWorker(LocalContainer(process=p.worker()), p.app))


@pytest.fixture
def celery_setup_app(p):
    return p.app


def test_a_worker_names_its_store_runs_one_call_and_drops_the_next(celery_setup):
    celery_setup.worker.assert_log_exists("celery-dblock uses sqlite:///")
    assert celery_setup.app.send_task("job", kwargs={"value": 1}).get(timeout=60) == 1
    with pytest.raises(TaskDropped):
        celery_setup.app.send_task("job", kwargs={"value": 1}).get(timeout=60)
    celery_setup.worker.assert_log_exists("the interval has not passed")
