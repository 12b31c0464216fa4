"""The first release shares a lock whose record the store edits for today's workers."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

from celery_dblock import LockBusy, lock
from celery_dblock.locks.records import read_lock
from celery_dblock.stores.connect import store_for
from tests.compat.released import python_path
from tests.contract.test_edits import crowd, is_open

TAKE_ALL = """
import contextlib, json, sys
from celery import Celery
import celery_dblock

app = Celery(broker="memory://")
app.conf.update(dblock_backend=sys.argv[1], dblock_timeout=60)
with contextlib.ExitStack() as stack:
    tokens = []
    try:
        for _ in range(100):
            tokens.append(stack.enter_context(celery_dblock.lock("key", app=app, **json.loads(sys.argv[2]))).token)
    except celery_dblock.LockBusy as busy:
        print(json.dumps([celery_dblock.__path__[0], tokens, busy.reason]), flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("kind", ["redis", "postgresql", "mysql"])
@pytest.mark.parametrize(
    ("limits", "reason"),
    [({"concurrency": 60, "rate": "99/day"}, "held"), ({"concurrency": 99, "rate": "60/day"}, "rate")],
)
def test_it_counts_the_holders_and_starts_of_edits_and_then_has_the_record_kept_closed(
    kind, limits, reason, make_app, released
):
    app = make_app(kind, dblock_timeout=60)
    command = [sys.executable, "-c", TAKE_ALL, app.conf.dblock_backend, json.dumps(limits)]
    options = {"cwd": released, "env": os.environ | python_path(released), "text": True}
    with crowd(app, 30, **limits), contextlib.ExitStack() as last:
        token = last.enter_context(lock("key", app=app, **limits)).token
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as old:
            path, tokens, refusal = json.loads(old.stdout.readline())
            assert (path, len(tokens), refusal) == (f"{released}/celery_dblock", 29, reason)
            assert token < tokens[0]
            with pytest.raises(LockBusy), lock("key", app=app, **limits):
                pass
            last.close()
        assert old.returncode == 0
        # Even with the older worker gone, a write leaves the record closed for when it comes back.
        with contextlib.suppress(LockBusy), lock("key", app=app, **limits):
            pass
        record = read_lock(store_for(app), "key").record
        assert (len(record.holders), bool(record.older_worker), is_open(app, "key")) == (30, True, False)
