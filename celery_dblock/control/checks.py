"""Finds what is wrong with an app's store, tasks and entries, and names the remedy for each problem."""

import os
from collections import defaultdict
from collections.abc import Iterator

from celery import Celery

from celery_dblock.control.entries import Entries, load_tasks
from celery_dblock.errors import ConfigurationError, DblockError, StoreUnavailable
from celery_dblock.locks.acquisition import random_id
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.remedies import remedy_for
from celery_dblock.stores.store import Store
from celery_dblock.stores.urls import has_password_parameter
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.choice import choose
from celery_dblock.worker import bootstep
from celery_dblock.worker.patches import lock_annotated_tasks


def check(app: Celery) -> tuple[str, int, list[str], list[str]]:
    """Return the store's label, the number of locked tasks, what there is to say of waiting, and the problems."""
    load_tasks(app)
    lock_annotated_tasks(app)
    entries, store = Entries(app), store_for(app)
    problems = list(_store_problems(store))
    for _ in entries.own.each() if problems else entries.each():
        pass  # Reading an entry checks it.
    problems += [*_task_problems(app), *entries.problems.values()]
    waiting = []
    try:
        if not problems:
            choice = bootstep.checked_choice(app, choose(app))
            waiting = [str(choice), *([] if choice.is_store else bootstep.warnings_for_the_broker(app))]
    except DblockError as error:
        problems.append(str(error))
    return store.backend.label, len(bootstep.locked_tasks(app)), waiting, problems


def _store_problems(store: Store) -> Iterator[str]:
    if has_password_parameter(store.settings.backend or "") and "CELERY_DBLOCK_BACKEND" not in os.environ:
        yield "`celery report` would print the password in dblock_backend's query: move it to dblock_backend_options"
    key = f"check:{random_id()}"
    try:
        for _ in ("insert", "update"):
            record = store.update(key, lambda data, now: (None, {"checked": now}, now + SECOND))[1]
        # These two change nothing. They only test the rights that listing and pruning need.
        next(store.scan(key), None)
        store.retrying(lambda connection: connection.delete([(b"check", record)]))
        yield from store.retrying(lambda connection: connection.warnings())
    except StoreUnavailable as error:
        yield f"{error}. Remedy: {remedy_for(error)}"
    except ConfigurationError as error:
        yield str(error)


def _task_problems(app: Celery) -> Iterator[str]:
    yield from bootstep.ignored_options(app)
    definitions: dict[str, dict[str, set[object]]] = defaultdict(lambda: defaultdict(set))
    for task in bootstep.locked_tasks(app):
        try:
            needs = options_of(task).needs
        except ConfigurationError as error:
            yield str(error)
            continue
        named = [(each.limit.name, each.caps.caps) for each in needs.shared]
        if needs.own_key and (any(needs.own.caps) or not named):
            named.append((needs.own_key.lock_name, needs.own.caps))
        for name, caps in named:
            definitions[name][task.name].add(tuple(map(_comparable, caps)))
    for name, of_task in definitions.items():
        if len(set(map(frozenset, of_task.values()))) > 1:
            yield (
                f"Tasks {', '.join(sorted(of_task))} share the lock {name} with conflicting limits: "
                "give them the same lock_concurrency, lock_interval and lock_rate, or list the same Limits in each"
            )


def _comparable(cap: object) -> object:
    """Functions agree if they have the same source, as those do that one factory has made."""
    return getattr(cap, "__code__", id(cap)) if callable(cap) else cap
