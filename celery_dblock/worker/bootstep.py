"""Gets a worker ready: checks its tasks, finds its store, and adds the slot check to plain tasks."""

import logging
from collections.abc import Iterator
from typing import Any

from celery import Celery, bootsteps, signals
from celery.app.trace import build_tracer
from celery.utils.imports import symbol_by_name

from celery_dblock.beat.headers import TOKEN
from celery_dblock.stores.connect import announce, store_for
from celery_dblock.tasks import messages, slot_check
from celery_dblock.tasks.base import LockedTask, SingletonTask
from celery_dblock.telemetry import logs
from celery_dblock.worker import request as parent


def locked_tasks(app: Celery) -> Iterator[LockedTask]:
    return (task for task in app.tasks.values() if isinstance(task, LockedTask) and task._outermost)


def forgotten_bases(app: Celery) -> Iterator[str]:
    """A warning for each task that has our options, and no class that would heed them."""
    for task in app.tasks.values():
        names = [name for name in vars(type(task)) if name.startswith("lock_") and hasattr(SingletonTask, name)]
        if names and not isinstance(task, LockedTask):
            yield f"Task {task.name} sets {names[0]}, which celery-dblock ignores without base=SingletonTask"


def prepare(app: Celery) -> None:
    _check_slots(app)
    for task in app.tasks.values():
        task.Request = parent.request_class(symbol_by_name(task.Request))
    signals.task_revoked.connect(_on_revoked)
    app.steps["worker"].add(Checks)


def prepare_spawned_child(app: Celery, hostname: str) -> None:
    """A child that was not forked has built its tracers from classes that nobody prepared."""
    for task in _check_slots(app):
        task.__trace__ = build_tracer(task.name, task, app.loader, hostname, app=app)


class Checks(bootsteps.Step):
    """A step, because Celery only logs what a signal's receiver raises, and a wrong option must stop the worker."""

    def __init__(self, worker: Any, **kwargs: Any) -> None:
        super().__init__(worker, **kwargs)
        app = worker.app
        for warning in forgotten_bases(app):
            logs.log(logging.WARNING, "ignored_option", warning)
        options = [task._options for task in locked_tasks(app)]
        if options or app.conf.get("dblock_backend") or "dblock" in str(app.conf.beat_scheduler):
            announce(store_for(app))
            logs.listen()


def _check_slots(app: Celery) -> list[Any]:
    """Locked tasks check their slots themselves. Returns the tasks that were changed."""
    locked = set(map(id, locked_tasks(app)))
    plain = [
        task for task in app.tasks.values() if id(task) not in locked and not hasattr(task.before_start, "checks_slots")
    ]
    for kind in {type(task) for task in plain}:
        _wrap_before_start(kind)
    return plain


def _wrap_before_start(cls: Any) -> None:
    inner = cls.before_start

    def before_start(task: Any, *args: Any, **kwargs: Any) -> Any:
        request = task.request
        if request.headers and TOKEN in request.headers and not getattr(task, "_outermost", None):
            slot_check.check(task, request)
        return inner(task, *args, **kwargs)

    before_start.checks_slots = True  # type: ignore[attr-defined]
    cls.before_start = before_start


def _on_revoked(sender: Any, request: Any, expired: bool, **_: Any) -> None:
    if getattr(sender, "_outermost", None) or messages.NOTES in (request.headers or {}):
        parent.on_revoked(sender, request, expired)
