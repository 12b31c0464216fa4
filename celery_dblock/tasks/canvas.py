"""Ends a call that will not run, together with the chain, group or chord that waits for it."""

from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from celery import states
from celery.app.task import Context
from celery.backends.base import Backend, DisabledBackend
from celery.exceptions import Ignore

from celery_dblock import signals
from celery_dblock.errors import TaskDropped
from celery_dblock.policy.model import Discard, Refusal
from celery_dblock.tasks import CeleryTask, fates, results
from celery_dblock.tasks.delivery import Event, Superfluous
from celery_dblock.telemetry.logs import explain
from celery_dblock.util.units import SECOND

SignatureData = Mapping[str, Any]
"""A signature or its options, as the plain dict that travels in a message."""


def announce_drop(task: CeleryTask, request: Context | None, key: str, refusal: Refusal) -> TaskDropped:
    """Tell history and ``task_dropped``, and return the error that becomes the result. A direct call has no request."""
    task_id, lock = request.id if request else None, None if refusal.reason == "slot" else key
    fates.note(task.app, request, "dropped", key=lock, reason=refusal.reason, holder=refusal.holder)
    signals.task_dropped.send(task, key=key, task_id=task_id, reason=refusal.reason, holder=refusal.holder)
    message = f"{task.name} was dropped on {key}: {explain(refusal.reason, refusal.holder)}"
    return TaskDropped(message, key, refusal.reason, refusal.holder, refusal.retry_after / SECOND)


def end_as_revoked(task: CeleryTask, request: Context, error: Exception, expired: bool = False) -> NoReturn:
    """Store REVOKED for the call and all that follows it, and fail any chord that waits for it. No errback runs."""
    _mark_revoked(task.backend, request, error, store_result=results.stores_errors(task))
    _end_successors(task.backend, request, error)
    raise Ignore(Event("task-revoked", {"terminated": False, "signum": None, "expired": expired}))


def end_workflow(backend: Backend, request: Context, error: Exception) -> None:
    """End what follows a call that Celery itself has revoked. Celery leaves the rest of its chain pending."""
    _mark_revoked(backend, Context(id=request.id, chain=request.chain), error, store_result=False)
    _end_successors(backend, request, error)


def discard(task: CeleryTask, key: str, decision: Discard) -> NoReturn:
    """Stop a duplicate, and signal that as a drop. The result and the workflow are left to its original."""
    announce_drop(task, task.request, key, Refusal(decision.reason))
    raise Ignore(Superfluous())


def _mark_revoked(backend: Backend, request: Context, error: Exception, store_result: bool) -> None:
    """Unlike ``mark_as_revoked``, this also tells the chords that wait further down the call's chain."""
    task_id = request.get("id")
    backend.mark_as_failure(task_id, error, None, request, store_result, call_errbacks=False, state=states.REVOKED)


def _end_successors(backend: Backend, request: Context, error: Exception) -> None:
    """Store REVOKED for every task that would have followed, or ``get()`` on one of them would hang."""
    if isinstance(backend, DisabledBackend):
        return
    for signature in [*(request.get("chain") or ()), *(request.callbacks or ())]:
        for options in _leaves(signature):
            if (task_id := options.get("task_id")) and task_id != request.id:
                context = Context(id=task_id, reply_to=options.get("reply_to") or request.reply_to)
                backend.store_result(task_id, error, states.REVOKED, request=context)


def _leaves(signature: SignatureData) -> Iterator[SignatureData]:
    """Yield the options of each task in a signature, however deeply chains, groups and chords are nested."""
    kind, parts = signature.get("subtask_type"), signature.get("kwargs") or {}
    options = signature.get("options") or {}
    if not kind:
        yield options
    nested = [parts.get(name) for name in ("tasks", "header", "body")] if kind else []
    for part in [*nested, options.get("link")]:
        for inner in [part] if isinstance(part, Mapping) else part or ():
            yield from _leaves(inner)
