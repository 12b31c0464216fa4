"""Finds what is wrong with an app's store, tasks and entries, and names the remedy for each problem."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator

from celery import Celery

from celery_dblock.control.schedules import Schedules
from celery_dblock.errors import ConfigurationError, StoreUnavailable
from celery_dblock.locks.acquisition import random_id
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.stores.urls import has_password_parameter
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import SECOND
from celery_dblock.worker import bootstep

# The first remedy whose pattern is found in the driver's message applies.
_REMEDIES = {
    r"read.?only": "it is a read-only replica: point dblock_backend at the primary",
    r"command denied|permission denied|noperm|no permissions": (
        "grant SELECT, INSERT, UPDATE and DELETE on the table, and CREATE or else run the DDL of `dblock schema`; "
        "in Redis, grant the commands that docs/stores.md lists"
    ),
    r"access denied|authenticat|password|wrongpass|noauth": "correct the user and password, or grant them access",
    r"unknown database|database \S+ does not exist|unable to open": "create the database, or correct its name",
    r"no such table|n[o']t exist": "run the DDL of `dblock schema`, or set dblock_create_table = True",
    r"certificate|ssl": "correct the TLS settings, such as ssl_ca_certs, in dblock_backend_options",
    r"": "check that it runs, and that this host can reach its address",
}


def check(app: Celery) -> tuple[str, int, list[str]]:
    """Return the store's label, the number of locked tasks, and the problems."""
    entry_problems, store = Schedules(app).problems.values(), store_for(app)
    problems = [*_store_problems(store), *_task_problems(app), *entry_problems]
    return store.backend.label, len(bootstep.locked_tasks(app)), problems


def _store_problems(store: Store) -> Iterator[str]:
    if has_password_parameter(store.settings.backend or "") and "CELERY_DBLOCK_BACKEND" not in os.environ:
        yield "`celery report` would print the password in dblock_backend's query: move it to dblock_backend_options"
    key = f"check:{random_id()}"
    try:
        for _ in ("insert", "update"):
            record = store.update(key, lambda data, now: (None, {"checked": now}, now + SECOND))[1]
        # These two change nothing. They only test the rights that listing and pruning need.
        store.retrying(lambda connection: connection.page(b"check", None))
        store.retrying(lambda connection: connection.delete([(b"check", record)]))
        yield from store.retrying(lambda connection: connection.warnings())
    except StoreUnavailable as error:
        cause = str(error).partition(" is unavailable: ")[2]
        remedy = next(remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause, re.IGNORECASE))
        yield f"{error}. Remedy: {remedy}"


def _task_problems(app: Celery) -> Iterator[str]:
    yield from bootstep.ignored_options(app)
    sharers: dict[str, dict[str, object]] = defaultdict(dict)
    for task in bootstep.locked_tasks(app):
        try:
            options = options_of(task)
        except ConfigurationError as error:
            yield str(error)
        else:
            limits = options.limits
            sharers[options.keys.lock_name][task.name] = (limits.concurrency, limits.interval, limits.rate)
    for name, limits_of in sharers.items():
        if len(set(limits_of.values())) > 1:
            yield (
                f"Tasks {', '.join(sorted(limits_of))} share the lock {name} with conflicting limits: "
                "give them the same lock_concurrency, lock_interval and lock_rate"
            )
