"""Wraps a task class's outermost ``__call__``, so that no base class or override can run the body without its lock."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from celery import Task, signals
from celery.app.task import Context
from celery.exceptions import Ignore, Retry

from celery_dblock.locks.holders import Outcome
from celery_dblock.locks.lease import Holding
from celery_dblock.tasks import endings, messages, results
from celery_dblock.tasks.admission import Skipped, admit

_ADMITTED = "_dblock_admitted"
"""Set on a request by ``before_start``: its holding, None to run without one, or `Skipped`."""

_ENTERED = "_dblock_entered"
"""Set on a request by the call that runs it. A task that calls itself keeps its request, but that is a direct call."""

_running: ContextVar[tuple[tuple[Any, Holding | None], ...]] = ContextVar("dblock_running", default=())
"""The tasks that run in this thread or greenlet, innermost first, and what each holds."""


def holding_of(task: Any) -> Holding | None:
    return next((holding for running, holding in _running.get() if running is task), None)


def holds(key: str) -> bool:
    return any(holding and holding.key == key for _, holding in _running.get())


def protect(cls: Any) -> None:
    if not _is_ours(vars(cls).get("__call__")):
        _wrap_call(cls)
    signals.task_retry.connect(endings.on_retry_stored)
    if cls.track_started:
        signals.task_prerun.connect(_remember_result)
    # The user's own hook runs with the lock, and not at all for a call that is refused.
    if _is_customised(cls, "before_start") and not _is_ours(vars(cls).get("before_start")):
        _wrap_before_start(cls)
        signals.task_postrun.connect(_release_if_never_called)


def _wrap_call(cls: Any) -> None:
    inner = _inner(cls, "__call__")
    is_plain = not _is_customised(cls, "__call__")

    def __call__(task: Any, /, *args: Any, **kwargs: Any) -> Any:
        if task._outermost is not cls:
            return inner(task, *args, **kwargs)
        request = task.request
        if request.called_directly or _ENTERED in request.__dict__:
            request = None
        else:
            setattr(request, _ENTERED, True)
        try:
            holding = _acquire(task, request, args, kwargs)
        except Skipped:
            return None
        except Ignore as refusal:
            # Celery copies and formats each frame twice, though nobody sees them. That is most of a refusal's cost.
            raise refusal.with_traceback(None) from None
        outcome: Outcome = "unfinished"
        token = _running.set(((task, holding), *_running.get()))
        try:
            if holding:
                holding.keep_alive()
            # Celery's tracer does the same for a task that has no __call__ of its own.
            result = task.run(*args, **kwargs) if request and is_plain else inner(task, *args, **kwargs)
            outcome = "result"
            return result
        except Exception as error:
            outcome = endings.outcome_of(error, task.request)
            if holding and request and isinstance(error, Retry) and not request.is_eager:
                endings.release_once_stored(request, holding)
                holding = None
            raise
        finally:
            _running.reset(token)
            if holding:
                holding.release(outcome)

    _install(cls, "__call__", __call__)
    cls._outermost = cls


def _wrap_before_start(cls: Any) -> None:
    inner = _inner(cls, "before_start")

    def before_start(task: Any, task_id: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        request = task.request
        if task._outermost is not cls:
            return inner(task, task_id, args, kwargs)  # type: ignore[no-any-return]
        try:
            holding = _acquire(task, request, args, kwargs)
        except Skipped:
            return setattr(request, _ADMITTED, Skipped)
        setattr(request, _ADMITTED, holding)
        token = _running.set(((task, holding), *_running.get()))
        try:
            if holding:
                holding.keep_alive()
            return inner(task, task_id, args, kwargs)  # type: ignore[no-any-return]
        finally:
            _running.reset(token)

    _install(cls, "before_start", before_start)


def _acquire(task: Any, request: Context | None, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Holding | None:
    if request is not None and _ADMITTED in request.__dict__:
        admitted = request.__dict__.pop(_ADMITTED)
        if admitted is Skipped:
            raise Skipped
        return admitted  # type: ignore[no-any-return]
    options = task._options
    return admit(task, options, request, options.keys(args, kwargs))


def _remember_result(task: Any, **_: Any) -> None:
    request = task.request
    is_repeat = messages.NOTES in (request.headers or ()) or (request.delivery_info or {}).get("redelivered")
    if is_repeat and task.track_started:
        results.remember(task, request)


def _release_if_never_called(task: Any, **_: Any) -> None:
    if isinstance(holding := task.request.__dict__.pop(_ADMITTED, None), Holding):
        holding.release("unfinished")


def _inner(cls: Any, name: str) -> Callable[..., Any]:
    """The method as it is before wrapping: the class's own, or the next one in each instance's order."""
    own: Callable[..., Any] | None = vars(cls).get(name)
    return own or (lambda task, /, *args, **kwargs: getattr(super(cls, task), name)(*args, **kwargs))


def _install(cls: Any, name: str, wrapper: Any) -> None:
    wrapper._dblock_replaces = vars(cls).get(name)
    setattr(cls, name, wrapper)


def _is_ours(method: object) -> bool:
    return hasattr(method, "_dblock_replaces")


def _is_customised(cls: Any, name: str) -> bool:
    methods = (vars(kind).get(name) for kind in cls.__mro__[: cls.__mro__.index(Task)])
    return any(getattr(method, "_dblock_replaces", method) for method in methods)
