"""Windows, simulated by deleting the names that it lacks before anything is imported."""

import pytest

from tests.support.project import job

_SITECUSTOMIZE = """
import os, stat

for name in ("register_at_fork", "fork", "forkpty", "waitid", "get_blocking", "set_blocking", "killpg"):
    delattr(os, name)

def dup(descriptor, dup=os.dup):
    if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError(9, "On Windows a socket is no file descriptor")
    return dup(descriptor)

os.dup = dup
"""


@pytest.mark.parametrize(("pool", "store"), [("solo", "mariadb"), ("threads", "postgresql")])
def test_a_locked_task_runs_without_fork_and_the_other_posix_calls(pool, store, project):
    p = project(job(lock_on_store_error="fail"), store=store, dblock_timeout=30)
    (p.folder / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    p.worker(pool=pool)
    finish = p.hold(p.job, "key")
    assert p.job.lock_status("key", gate=finish.gate).holders
    finish()
