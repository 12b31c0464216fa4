"""A sender, a child and the worker's main process agree on a key, and a warning stops none of them."""

import os
import signal

from tests.support.processes import wait_for

SOURCE = """
import functools
from celery_dblock import SingletonTask

def with_session(function):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        return function(self, "session", *args, **kwargs)
    return wrapper

@app.task(name="sync", base=SingletonTask, bind=True, shared=False, lock_key="tenant", lock_unique=True,
          lock_ttl="1h", lock_cost=lambda *_: 1)
@with_session
def sync(self, session, tenant, page=1, gate=None):
    return journal.work(self, tenant, 0, gate, tenant, 0)
"""


def test_a_decorated_task_has_one_key_everywhere_and_what_is_ignored_is_logged(project):
    site = project(SOURCE, ONCE={})
    worker = site.worker()
    for words in ("sets lock_cost", "setting ONCE"):
        worker.wait_for_log(words)
    held = site.hold(site.sync, "a", 2)
    assert site.sync.delay("a").id == held.id
    assert site.sync.delay("b", 2).get(timeout=60) == "b"
    [holder] = site.sync.lock_status(tenant="a").holders
    os.kill(holder.pid, signal.SIGKILL)
    wait_for(lambda: not site.sync.lock_status("a").holders, "the main process to release the lock")
