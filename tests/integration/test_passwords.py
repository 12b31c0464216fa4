"""No password appears in anything that a worker or a command prints."""

import celery
import pytest

from celery_dblock import StoreUnavailable
from tests.support.processes import free_port
from tests.support.project import job
from tests.support.servers import PASSWORD, QUOTED


@pytest.mark.parametrize("form", ["redis", "postgresql", "mariadb", "sentinel", "options"])
def test_no_password_reaches_logs_errors_commands_or_the_report(form, servers, project):
    settings = {"dblock_on_store_error": "fail", "dblock_timeout": 1}
    if form == "sentinel":
        url = ";".join(f"sentinel://:{QUOTED}@127.0.0.1:{free_port()}" for _ in range(2))
        settings["dblock_backend_options"] = {"master_name": "main", "sentinel_kwargs": {"password": PASSWORD}}
    elif form == "options":
        url, settings["dblock_backend_options"] = servers.url("redis"), {"username": "nobody", "password": PASSWORD}
    else:
        url = f"{form}://nobody:{QUOTED}@127.0.0.1:{servers[form].port}/0"
    p = project(job(), store=url, **settings)
    worker = p.worker(level="DEBUG", pool="solo")
    result = p.job.delay()
    with pytest.raises(StoreUnavailable) as caught:
        result.get(timeout=60)
    commands = [p.celery(*command) for command in (["report"], ["dblock", "check"])]
    # Older releases cannot report any setting that lists several sentinels.
    assert "dblock_backend" in commands[0].stdout or (form == "sentinel" and celery.VERSION < (5, 7))
    assert "Remedy" in commands[1].stderr
    for output in (worker.log, repr(caught.value), result.traceback, *(done.stdout + done.stderr for done in commands)):
        assert "hunter2" not in output
