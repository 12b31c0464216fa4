"""The checks that a worker makes as it starts."""

import contextlib
import logging
import os
from collections.abc import Iterator

from celery import Celery, bootsteps
from celery.worker import WorkController

from celery_dblock.errors import ConfigurationError, StoreUnavailable
from celery_dblock.stores.connect import FIRST_CONTACT, log_store, store_for
from celery_dblock.stores.memory import MemoryBackend
from celery_dblock.stores.retrying import within
from celery_dblock.tasks import CeleryTask
from celery_dblock.tasks.base import LockedTask, SingletonTask
from celery_dblock.tasks.destination import has_quorum_queues
from celery_dblock.tasks.ignored import ignored_call_options, ignored_functions, unlockable_body
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.wrapping import locking_class
from celery_dblock.telemetry import logs
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.choice import Choice, broker_name, choose, with_rights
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


def place_to_wait(app: Celery, has_children: bool) -> bool:
    """Return whether this worker's deferred calls wait in the store, and log that."""
    if not _needs_store(app):
        return False
    store, choice = store_for(app), choose(app)
    if choice.is_store and has_children and isinstance(store.backend, MemoryBackend):
        choice = Choice(False, "since a pool's processes do not share a memory store: use another store or pool")
    # If the store is down now, the dispatcher finds out about the rights later.
    with contextlib.suppress(StoreUnavailable), within(FIRST_CONTACT):
        choice = checked_choice(app, choice)
    name = f". This worker takes those of the broker {broker_name(app)}" if choice.is_store else ""
    logs.log(logging.INFO, "wait_chosen", f"{choice}{name}", wait_in="store" if choice.is_store else "broker")
    with within(FIRST_CONTACT):
        for warning in () if choice.is_store else warnings_for_the_broker(app):
            logs.log(logging.WARNING, "wait_unsafe", warning)
    store.pool.close_idle()
    return choice.is_store


def checked_choice(app: Celery, choice: Choice) -> Choice:
    """Try the rights that a choice needs, and raise if the tasks cannot do with the outcome."""
    choice = with_rights(app, choice)
    for task in () if choice.is_store else locked_tasks(app):
        if options_of(task).is_ordered:
            raise ConfigurationError(f"Task {task.name}: lock_ordered needs calls to wait in the store. {choice}")
    return choice


def warnings_for_the_broker(app: Celery) -> Iterator[str]:
    """Yield what an app whose calls wait in the broker must know."""
    causes = {"quorum queues": has_quorum_queues(app), "worker_eta_task_limit": app.conf.get("worker_eta_task_limit")}
    for cause in (cause for cause, applies in causes.items() if applies and locked_tasks(app)):
        problem = "calls that wait in the broker can use up a worker's prefetch, and hold up all other tasks"
        yield f'With {cause}, {problem}: set dblock_wait_in = "store"'
    with contextlib.suppress(StoreUnavailable):
        if any(census.of_prefix(Calls(store_for(app)), "")):
            yield "Calls are parked in the store, where these workers do not look: run `celery dblock requeue`"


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
    has_setting = app.conf.get("dblock_backend") or app.conf.get("dblock_wait_in")
    return bool(locked_tasks(app) or has_setting or "dblock" in str(app.conf.beat_scheduler))
