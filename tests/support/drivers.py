"""Helpers for tests of how stores connect."""

import importlib.util
import os
import subprocess
import sys

import pytest
from celery import Celery

from celery_dblock import LockBusy, lock
from celery_dblock.control.locks import Locks
from celery_dblock.stores.connect import store_for
from tests.support.project import ROOT
from tests.support.servers import MissingServer


def url_with_driver(servers, place):
    """The URL of an empty database. `place` is a kind of server, which may be followed by "+" and a driver."""
    kind, _, driver = place.partition("+")
    if driver == "mysqldb" and not importlib.util.find_spec("MySQLdb"):
        raise MissingServer("mysqlclient is not installed: apt install libmariadb-dev pkg-config, and tox -r")
    url = servers.url(kind)
    return f"{place}://{url.partition('://')[2]}" if driver else url


def borrowing(**settings):
    app = Celery(set_as_current=False)
    app.conf.update(settings)
    return app


def assert_locks(app):
    with lock("key", app=app, wait=30) as lease:
        assert [status.key for status in Locks(app).list()] == ["key"]
        with pytest.raises(LockBusy), lock("key", app=app):
            pass
        assert lease._keeper.renew()
    assert "hunter2" not in store_for(app).backend.label


def run_python(script, *arguments, first_on_path=None):
    """Run a script in a new process, for a test that needs other libraries or patches than this process has."""
    path = os.pathsep.join(filter(None, [first_on_path, str(ROOT), os.environ.get("PYTHONPATH")]))
    command, env = [sys.executable, "-c", script, *arguments], os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
