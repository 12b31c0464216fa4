"""Sends an entry's call on an operator's word. That is apart from its ledger, which neither decides nor records it."""

from typing import Any

from celery import uuid
from celery.result import AsyncResult

from celery_dblock.beat import headers
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.sender import message_with
from celery_dblock.history import recorder
from celery_dblock.stores.connect import store_for
from celery_dblock.util.broker import confirmed
from celery_dblock.util.units import to_datetime


def send(entry: Entry, slot: int) -> "AsyncResult[Any]":
    # The catch-up header makes the call wait for a busy lock, on workers of earlier releases too.
    ours = {headers.SLOT: to_datetime(slot).isoformat(), headers.CATCHUP: "all", headers.MANUAL: True}
    message = message_with(entry, ours)
    app, task = message.app, message.app.tasks.get(message.task)
    # With an id that the entry has fixed, the call would be taken for a copy of another.
    with confirmed(app, {**message.options, "task_id": uuid()}) as options:
        arguments = (message.args, message.kwargs)
        result: AsyncResult[Any] = (
            task.apply_async(*arguments, **options) if task else app.send_task(message.task, *arguments, **options)
        )
    recorder.note(store_for(app), "sent", entry=entry.name, slot=slot, task_id=result.id, reason="manual")
    return result
