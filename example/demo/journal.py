"""Notes what really happens in the demo's workers, which import this module."""

import json
import os
import time
from pathlib import Path

from celery.signals import task_success

from celery_dblock import signals

FILE = "journal.jsonl"


def note(event, folder=".", **fields):
    with Path(folder, FILE).open("a") as journal:
        journal.write(json.dumps({"event": event, "at": time.time(), "pid": os.getpid(), **fields}) + "\n")


def read(folder):
    path = Path(folder, FILE)
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def _short(task):
    return task.name.rpartition(".")[2]


@signals.lock_acquired.connect
def _started(sender, task_id, token, **_):
    note("started", task=_short(sender), id=task_id, token=token)


@signals.lock_released.connect
def _ended(sender, task_id, held, **_):
    note("ended", task=_short(sender), id=task_id, held=held)


@signals.task_dropped.connect
def _dropped(sender, task_id, **_):
    note("dropped", task=_short(sender), id=task_id)


@signals.task_deferred.connect
def _parked(sender, task_id, **_):
    note("parked", task=_short(sender), id=task_id)


@task_success.connect
def _succeeded(sender, result, **_):
    if _short(sender) == "summarize":
        # The next call can start before lock_released is sent, so only the task's own times can show an overlap.
        note("served", task="summarize", id=sender.request.id, **result)
    if _short(sender) == "bill":
        note("billed", task="bill", slot=sender.request.headers["dblock_slot"])
