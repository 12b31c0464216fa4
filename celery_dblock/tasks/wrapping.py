"""Puts `execute` around a locked task's outermost ``__call__``, so that no base class or override can bypass it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CoroutineType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from celery import Task, signals
from celery.app.task import Context

from celery_dblock.tasks import Args, CeleryTask, Kwargs, headers, results, suspended
from celery_dblock.tasks.execution import Execution, execute
from celery_dblock.tasks.options import NEWER_OPTIONS

Method = Callable[..., object]


@dataclass(eq=False)
class _Call:
    """A request alone does not identify a call: celery-aio-pool uses two for each, and one of them for every call."""

    delivery: object
    """The request's ``delivery_info``, which is a new object for each message."""
    execution: Execution


_calls: "WeakValueDictionary[int, _Call]" = WeakValueDictionary()
"""Each call that is being handled, by the id of its delivery, so that all of Celery's hooks find the same execution."""

_owners: "WeakKeyDictionary[Context, _Call]" = WeakKeyDictionary()
"""Keeps a call for as long as its request exists."""


def wrap(cls: type[CeleryTask]) -> None:
    """Make a task class take its lock. Doing so again changes nothing."""
    if not _is_wrapper(vars(cls).get("__call__")):
        _wrap_call(cls)
    _keep_own_methods(cls)
    signals.task_retry.connect(_on_retry)
    if cls.track_started:
        signals.task_prerun.connect(_on_prerun)
    if is_overridden(cls, "before_start") and not _is_wrapper(vars(cls).get("before_start")):
        _wrap_before_start(cls)
        signals.task_postrun.connect(_on_postrun)


def locking_class(task: object) -> type | None:
    """Return the class whose wrapper takes a task's lock, or None for a plain task.

    If a locked class has a locked subclass, that is the subclass. The other wrapper then does nothing.
    """
    return getattr(task, "_dblock_locking_class", None)


def _keep_own_methods(cls: type[CeleryTask]) -> None:
    """The first release lacks these names. A mixin that comes after our class may have one, and must keep it."""
    for name in ("back_off", *NEWER_OPTIONS):
        first, *later = [kind for kind in cls.__mro__ if name in vars(kind)]
        if (
            later
            and first.__module__.startswith("celery_dblock.")
            and (name == "back_off" or inspect.isroutine(vars(later[0])[name]))
        ):
            setattr(cls, name, vars(later[0])[name])


def _wrap_call(cls: type[CeleryTask]) -> None:
    inner, has_own_call = _unwrapped(cls, "__call__"), is_overridden(cls, "__call__")

    def __call__(task: CeleryTask, /, *args: Any, **kwargs: Any) -> object:
        if locking_class(task) is not cls:
            return inner(task, *args, **kwargs)
        # A task that calls itself keeps its request, but that second call is a direct one.
        request = task.request
        if request.called_directly or (execution := _execution_of(task, request)).was_called:
            execution = Execution(task, is_direct=True)
        execution.was_called = True
        # Celery's tracer also goes straight to `run`, for a task that has no __call__ of its own.
        body = partial(inner, task) if has_own_call or execution.is_direct else task.run
        try:
            result = execute(execution, body, args, kwargs)
        except BaseException:
            execution.release_if_interrupted()
            raise
        if execution.is_suspended:
            signals.task_postrun.connect(_on_postrun)
        return result

    _install(cls, "__call__", __call__)
    cls._dblock_locking_class = cls  # type: ignore[attr-defined]


def _wrap_before_start(cls: type[CeleryTask]) -> None:
    """Admit the call earlier, so that the user's hook runs with the lock, and not at all for a refused call."""
    inner = _unwrapped(cls, "before_start")

    def before_start(task: CeleryTask, task_id: str, args: Args, kwargs: Kwargs) -> object:
        if locking_class(task) is not cls:
            return inner(task, task_id, args, kwargs)
        if not (execution := _execution_of(task, task.request)).admit(args, kwargs):
            return None
        result = execution.run(inner, (task, task_id, args, kwargs), {})
        # A pool such as celery-aio-pool awaits what a hook returns.
        return suspended.with_lease(execution, result) if isinstance(result, CoroutineType) else result

    _install(cls, "before_start", before_start)


def _execution_of(task: CeleryTask, request: Context) -> Execution:
    if execution := _known_execution(request):
        return execution
    _owners[request] = _calls[_id_of(request)] = call = _Call(request.delivery_info, Execution(task))
    return call.execution


def _known_execution(request: Context) -> Execution | None:
    return call.execution if (call := _calls.get(_id_of(request))) else None


def _id_of(request: Context) -> int:
    """A request that was pushed by hand may have no delivery."""
    return id(request.delivery_info or request)


def _on_prerun(task: CeleryTask, **_: object) -> None:
    """Celery is about to write STARTED. If this message is a duplicate, save its original's result from that."""
    may_be_duplicate = headers.was_deferred(task.request) or headers.was_redelivered(task.request)
    if may_be_duplicate and task.track_started and locking_class(task):
        _execution_of(task, task.request).earlier_result = results.final_result(task, str(task.request.id))


def _on_retry(request: Context, **_: object) -> None:
    if (execution := _known_execution(request)) and execution.was_called:
        execution.release_after_retry()


def _on_postrun(task: CeleryTask, **_: object) -> None:
    """The lock is still held if the user's ``before_start`` raised, or if nothing ran a message's suspended body."""
    if (execution := _known_execution(task.request)) and (execution.is_message or not execution.is_suspended):
        execution.release_if_interrupted()


def _unwrapped(cls: type[CeleryTask], name: str) -> Method:
    """Return the class's own method, or one that calls the next in each instance's method resolution order."""
    own: Method | None = vars(cls).get(name)
    return own or (lambda task, /, *args, **kwargs: getattr(super(cls, task), name)(*args, **kwargs))


def _install(cls: type[CeleryTask], name: str, wrapper: Method) -> None:
    vars(wrapper)["_dblock_wraps"] = vars(cls).get(name)
    setattr(cls, name, wrapper)


def _is_wrapper(method: object) -> bool:
    return hasattr(method, "_dblock_wraps")


def is_overridden(cls: type[CeleryTask], name: str) -> bool:
    """Whether any class below Celery's ``Task`` defines this method, leaving our wrappers aside."""
    methods = (vars(kind).get(name) for kind in cls.__mro__[: cls.__mro__.index(Task)])
    return any(getattr(method, "_dblock_wraps", method) for method in methods)
