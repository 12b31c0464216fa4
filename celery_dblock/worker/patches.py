"""Every patch that this package applies to Celery, each with its reason.

The tasks of an app that uses nothing of this package are left as they are. Every ``celery`` command loads this module,
so it imports the rest only when there is work to do. tests/unit/test_celery_internals.py checks what it assumes.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from celery import Celery, Task, signals
from celery.app import app_or_default
from celery.app.annotations import resolve_all
from celery.utils.imports import symbol_by_name

if TYPE_CHECKING:
    from collections.abc import Callable

    from celery.worker import WorkController
    from celery.worker.consumer import Consumer
    from celery.worker.request import Request

    from celery_dblock.tasks import Args, CeleryTask, Kwargs

_unpatched_child: list[Celery] = []
"""In a child that is not patched yet, its app. A task may have changed the current app since."""


def install() -> None:
    """Hook into Celery when this package is imported, so that a setting is enough and the user need import nothing.

    Patch: ``Task.annotate``. Senders need the lock options in ``task_annotations`` as much as workers do, and Celery
    has no signal for a task being set up. No app is known yet, so this one patch is for the whole process. It does
    nothing to a task that has no such annotation.
    """
    signals.worker_init.connect(_on_worker_init)
    signals.worker_process_init.connect(_on_child_init)
    annotate = vars(Task)["annotate"].__func__

    def annotate_and_lock(cls: type[CeleryTask]) -> None:
        annotate(cls)
        _lock_if_annotated(cls)

    Task.annotate = classmethod(annotate_and_lock)  # type: ignore[method-assign, assignment]


def lock_annotated_tasks(app: Celery) -> None:
    """Catch up on the tasks that were set up before this package was imported."""
    for task in app.tasks.values():
        _lock_if_annotated(type(task))


def _lock_if_annotated(cls: type[CeleryTask]) -> None:
    """Patch: a task's ``__bases__``. An annotation can set attributes, but cannot give a plain task our base class."""
    if hasattr(cls, "_gives_defaults") or not cls.name or cls.name.startswith("celery."):
        return
    annotated = {name: value for each in resolve_all(cls.app.annotations, cls) for name, value in each.items()}  # type: ignore[attr-defined]
    # An option that one of its base classes already has belongs to some other locking library.
    if any(name.startswith("lock_") and not hasattr(super(cls, cls), name) for name in annotated):
        from celery_dblock.tasks import base, wrapping

        throttles = (
            annotated.get("lock_rate")
            or annotated.get("lock_concurrency", None if "lock_limits" in annotated else 1) != 1
        )
        cls.__bases__ = (base.ThrottledTask if throttles else base.SingletonTask, *cls.__bases__)
        wrapping.wrap(cls)


def _on_worker_init(sender: WorkController, **_: object) -> None:
    from celery import concurrency

    from celery_dblock.tasks import time_limits
    from celery_dblock.worker import bootstep

    signals.task_unknown.connect(_on_unknown_task)
    lock_annotated_tasks(app := sender.app)
    if bootstep.uses_dblock(app):
        app.steps["worker"].add(bootstep.Checks)
        time_limits.worker_limits = (sender.time_limit, sender.soft_time_limit)  # type: ignore[attr-defined]
        _extend_requests(app, concurrency.get_implementation(sender.pool_cls))  # type: ignore[attr-defined]
        _check_slots_of_plain_tasks(app)
        _add_intake(app)
        _skip_tracebacks_of_refusals()
    else:
        signals.task_received.connect(_patch_for_a_slot)


def _on_unknown_task(sender: Consumer, message: Any, id: str, **_: object) -> None:
    """This is no patch. A slot whose task the worker lacks never becomes a request, so history hears of it here."""
    from celery.app.task import Context

    from celery_dblock.beat.headers import ENTRY
    from celery_dblock.tasks import fates

    if ENTRY in (message.headers or ()):
        fates.note(sender.app, Context(id=id, headers=message.headers), "failed", reason="NotRegistered")


def _on_child_init(sender: str | None, **_: object) -> None:
    """A child that is spawned, and not forked, inherits no patches. Newer Celerys send the worker's name."""
    from celery_dblock.worker import bootstep

    _unpatched_child.append(app := app_or_default())
    if bootstep.uses_dblock(app):
        _patch_child(sender)
        _skip_tracebacks_of_refusals()


def _extend_requests(app: Celery, pool: type) -> None:
    """Patch: each task's ``Request`` class.

    Only its methods hear that a child was killed, can send events, and see the headers before any of a task's hooks do.
    """
    from celery_dblock.worker.request import extended, on_revoked

    for task in app.tasks.values():
        task.Request = extended(symbol_by_name(task.Request), pool)  # type: ignore[assignment]
    signals.task_revoked.connect(on_revoked)


def _skip_tracebacks_of_refusals() -> None:
    """Patch: the tracer's ``ExceptionInfo`` and ``handle_ignore``, for the ``Ignore`` of a refused call alone.

    Celery copies and formats its traceback twice, sends that to the main process, and never shows it. That takes
    several times as long as a whole empty task. It also prepares a log line, whether or not that will be written.
    """
    import logging
    import sys

    from billiard.einfo import ExceptionInfo
    from celery.app import trace

    from celery_dblock.tasks.delivery import is_refusal

    def exception_info(*args: Any, **kwargs: Any) -> ExceptionInfo:
        if args or "exc_info" in kwargs or not is_refusal(error := sys.exc_info()[1]):
            return ExceptionInfo(*args, **kwargs)
        info = ExceptionInfo.__new__(ExceptionInfo)
        vars(info).update(type=type(error), exception=error, traceback="", **kwargs)
        return info

    def handle_ignore(info: Any, *args: Any, **kwargs: Any) -> None:
        if trace.logger.isEnabledFor(logging.INFO) or not is_refusal(info.retval):
            inner(info, *args, **kwargs)

    if vars(trace)["ExceptionInfo"] is ExceptionInfo:
        vars(trace)["ExceptionInfo"], inner = exception_info, trace.TraceInfo.handle_ignore
        trace.TraceInfo.handle_ignore = handle_ignore  # type: ignore[method-assign, assignment]


def _add_intake(app: Celery) -> None:
    """Patch: the remote control commands that revoke. Celery has no signal for revoking a call that no worker has.

    The bootstep patches two things of its own consumer, and gives the reasons there.
    """
    from celery.worker.control import Panel

    from celery_dblock.worker import intake

    app.steps["consumer"].add(intake.Intake)

    def patch(name: str) -> None:
        inner = Panel.data[name]

        def command(state: Any, *args: Any, **arguments: Any) -> object:
            intake.note_revoke(state.consumer, arguments.get("task_id"), arguments.get("headers"))
            return inner(state, *args, **arguments)

        vars(command)["ends_parked_calls"] = True
        Panel.data[name] = command

    for name in ("revoke", "terminate", "revoke_by_stamped_headers"):
        if not hasattr(Panel.data[name], "ends_parked_calls"):
            patch(name)


def before_rate_limit(consumer: Any, takes_over: Callable[[Any], bool]) -> None:
    """Patch: the consumer's ``_limit_task``. A request that waits there for its ``rate_limit`` needs no pool slot."""
    limit_task = consumer._limit_task
    consumer._limit_task = lambda request, *args: takes_over(request) or limit_task(request, *args)


def before_discarding(consumer: Any, note: Callable[[Any], None]) -> None:
    """Patch: the consumer's handlers of messages that it cannot use. No signal covers all three."""

    def patch(name: str, position: int) -> None:
        def handler(*args: Any) -> object:
            note(args[position])
            return inner(*args)

        inner = getattr(consumer, name)
        setattr(consumer, name, handler)

    for name, position_of_message in {"on_unknown_task": 1, "on_invalid_task": 1, "on_decode_error": 0}.items():
        patch(name, position_of_message)


def keep_jobs_in_children(pool: Any) -> None:
    """Patch: a prefork pool's ``flush``, which Celery calls when it loses the broker.

    That makes the pool forget jobs that are already in a child: in Celery 5.5 all of them, and later those that the
    child has yet to accept. We would never hear that such a call is to be parked, or that a parked one is over.
    """
    if not (flush := getattr(pool, "flush", None)) or not hasattr(flush.__self__, "_cache"):
        return

    def is_awaited(job: Any) -> bool:
        delivery = getattr(getattr(job._accept_callback, "__self__", None), "delivery", None)
        # The broker delivers again a message that no child has accepted.
        return bool(delivery and (job._accepted or (delivery.call and job._write_to)))

    def flush_and_restore() -> None:
        jobs = flush.__self__._cache
        awaited = {number: job for number, job in list(jobs.items()) if is_awaited(job)}
        try:
            flush()
        finally:
            jobs.update({number: job for number, job in awaited.items() if not job.ready()})

    pool.flush = flush_and_restore


def _check_slots_of_plain_tasks(app: Celery) -> list[CeleryTask]:
    """Patch: ``before_start`` on the class of each plain task. Returns the tasks that were not patched before.

    A second message for a slot must not run, and no signal receiver can stop a task. Locked tasks check for themselves.
    The same goes for a call that was parked before its task lost its limits, and that another worker has started.
    """
    from celery_dblock.tasks import parking, slot_check, wrapping

    def patch(cls: type[CeleryTask]) -> None:
        inner = cls.before_start

        def before_start(task: CeleryTask, task_id: str, args: Args, kwargs: Kwargs) -> object:
            if not wrapping.locking_class(task):
                slot_check.check(task, task.request)
                parking.take_without_lock(task)
            return inner(task, task_id, args, kwargs)  # type: ignore[arg-type]

        vars(before_start)["checks_slots"] = True
        cls.before_start = before_start  # type: ignore[method-assign, assignment]

    plain = [task for task in app.tasks.values() if not wrapping.locking_class(task)]
    unpatched = [task for task in plain if not hasattr(task.before_start, "checks_slots")]
    for cls in {type(task) for task in unpatched}:
        patch(cls)
    return unpatched


def _patch_child(hostname: str | None) -> None:
    """Patch: a task's ``__trace__``. The tracer looked up ``before_start`` when it was built, so build it again."""
    from celery.app.trace import build_tracer

    while _unpatched_child:
        app = _unpatched_child.pop()
        for task in _check_slots_of_plain_tasks(app):
            task.__trace__ = build_tracer(task.name, task, app.loader, hostname, app=app)


def _patch_for_a_slot(sender: Consumer, request: Request, **_: object) -> None:
    """Patch: the slot's header in a request, so that an app with none of our settings is patched by its first slot.

    Beats may be started with ``-S dblock`` and borrow the broker as their store. Nothing tells their workers before a
    slot arrives. By then the pool has forked, and the request is all that reaches the child that will run it.
    """
    from celery.concurrency import prefork

    from celery_dblock.beat.headers import ENTRY, TOKEN
    from celery_dblock.worker.request import extended, unnest_ours

    unnest_ours(request)
    headers = request.request_dict.get("headers") or request.request_dict
    if (ENTRY in headers or TOKEN in headers) and _check_slots_of_plain_tasks(sender.app):
        _extend_requests(sender.app, type(sender.pool))
        sender.update_strategies()
        request.__class__ = extended(type(request), type(sender.pool))  # type: ignore[arg-type]
        request.watch_if_slot()  # type: ignore[attr-defined]
    if TOKEN in headers and isinstance(sender.pool, prefork.TaskPool):
        headers[TOKEN] = token = _PatchingToken(headers[TOKEN])
        token.hostname = request.hostname


class _PatchingToken(str):
    """A slot's token. When a prefork child unpickles it, that patches the child, and gives it a plain string."""

    hostname: str

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _unpickle_token, (str(self), self.hostname)


def _unpickle_token(token: str, hostname: str) -> str:
    _patch_child(hostname)
    return token
