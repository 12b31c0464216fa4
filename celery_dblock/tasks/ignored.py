"""Finds what a locked task or one of its calls is given in vain, and names the remedy. None of it is an error."""

import inspect
import logging
from collections.abc import Iterable, Iterator

from celery_dblock.tasks import CeleryTask
from celery_dblock.tasks.options import OPTION_NAMES, OPTIONS_OF_OTHER_LIBRARIES, is_own_method, unknown_names
from celery_dblock.tasks.wrappers import decorators_return_result
from celery_dblock.tasks.wrapping import is_overridden
from celery_dblock.telemetry import logs


def ignored_functions(task: CeleryTask) -> Iterator[str]:
    """Yield a warning for each function that is given like an option, such as ``lock_cost=lambda ...``, but is none."""
    for name in unknown_names(task):
        if inspect.isroutine(inspect.getattr_static(task, name)) and not is_own_method(task, name):
            yield (
                f"Task {task.name} sets {name}, which is no option, so celery-dblock ignores it: remove it, or define "
                f"it as a method if it is your own. The options are {', '.join(OPTION_NAMES)}"
                + (". A cost belongs to a Limit in lock_limits" if "cost" in name else "")
            )


def unlockable_body(task: CeleryTask) -> Iterator[str]:
    """Yield a warning for a generator. Celery never iterates one, and a message's lock ends when Celery is done."""
    function = inspect.unwrap(task.run)
    is_generator = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    if is_generator and not is_overridden(type(task), "__call__") and decorators_return_result(task):
        yield (
            f"Task {task.name} is a generator, which a worker does not run, so only a direct call holds its lock "
            "while the body runs: return a list, or iterate it in a base class's __call__"
        )


def ignored_call_options(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each of these options of ``apply_async`` that is meant for a lock, and a sentence's end about it."""
    for name in names:
        if name in OPTIONS_OF_OTHER_LIBRARIES:
            yield name, f"{name}, which celery-dblock ignores. It is an option of {OPTIONS_OF_OTHER_LIBRARIES[name]}"
        elif name.startswith("lock_"):
            remedy = "set it on the task" if name in OPTION_NAMES else "remove it"
            yield name, f"{name}, which celery-dblock ignores, since a call has no lock options of its own: {remedy}"


def warn_of_call_options(task: CeleryTask, names: Iterable[str]) -> None:
    """Log each ignored option the first time that this process passes it to this task."""
    for name, warning in ignored_call_options(names):
        reported: set[str] = task.__dict__.setdefault("_dblock_reported_options", set())
        if name not in reported:
            reported.add(name)
            logs.log(logging.WARNING, "ignored_option", f"A call of task {task.name} passes {warning}")
