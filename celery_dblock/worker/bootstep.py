"""The checks that a worker makes as it starts."""

import logging
import os
from collections.abc import Iterator

from celery import Celery, bootsteps
from celery.worker import WorkController

from celery_dblock.stores.connect import log_store, store_for
from celery_dblock.tasks import CeleryTask
from celery_dblock.tasks.base import LockedTask, SingletonTask
from celery_dblock.tasks.ignored import ignored_call_options, ignored_functions, unlockable_body
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.wrapping import locking_class
from celery_dblock.telemetry import logs
from celery_dblock.worker.leftovers import leftover_settings


class Checks(bootsteps.Step):
    """A wrong option must stop the worker. So this is a bootstep, since Celery only logs a signal receiver's error."""

    def __init__(self, worker: WorkController, **kwargs: object) -> None:
        super().__init__(worker, **kwargs)
        for warning in ignored_options(app := worker.app):
            logs.log(logging.WARNING, "ignored_option", warning)
        for task in locked_tasks(app):
            options_of(task)
        if _needs_store(app):
            log_store(store_for(app))
            logs.listen()


def uses_dblock(app: Celery) -> bool:
    """Whether an app shows any sign of using this package."""
    return _needs_store(app) or "CELERY_DBLOCK_BACKEND" in os.environ or any(_options_without_base(app))


def locked_tasks(app: Celery) -> list[CeleryTask]:
    return [task for task in app.tasks.values() if locking_class(task)]


def ignored_options(app: Celery) -> Iterator[str]:
    """Yield a warning for each option and setting that has no effect. An app that does not use us gets none."""
    if not uses_dblock(app):
        return
    yield from _options_without_base(app)
    for task in locked_tasks(app):
        yield from ignored_functions(task)
        yield from unlockable_body(task)
    yield from leftover_settings(app)
    for name, entry in (app.conf.beat_schedule or {}).items():
        # An entry that is malformed is for beat to report.
        options = entry.get("options") if isinstance(entry, dict) else None
        if isinstance(options, dict) and locking_class(app.tasks.get(str(entry.get("task")))):
            yield from (f"Entry {name} passes {warning}" for _, warning in ignored_call_options(map(str, options)))


def _options_without_base(app: Celery) -> Iterator[str]:
    """Yield a warning for each task that has our options but not our base class."""
    for task in app.tasks.values():
        names = [name for name in vars(type(task)) if name.startswith("lock_") and hasattr(SingletonTask, name)]
        if names and not isinstance(task, LockedTask):
            yield f"Task {task.name} sets {names[0]}, which celery-dblock ignores without base=SingletonTask"


def _needs_store(app: Celery) -> bool:
    return bool(locked_tasks(app) or app.conf.get("dblock_backend") or "dblock" in str(app.conf.beat_scheduler))
