"""Hooks into Celery, so that a setting is enough and the user imports nothing.

Every ``celery`` command loads this module, so it imports the rest only once there is work for it.
"""

from typing import Any

from celery import Task, current_app, signals
from celery.app.annotations import resolve_all


def install() -> None:
    signals.worker_init.connect(_on_worker_init)
    signals.worker_process_init.connect(_on_child_init)
    annotate = Task.annotate.__func__

    # Celery has no signal for a task being set up, and senders need the options as much as workers do.
    def annotate_and_adopt(cls: Any) -> None:
        annotate(cls)
        adopt(cls)

    Task.annotate = classmethod(annotate_and_adopt)


def adopt(cls: Any) -> None:
    """Make a plain task a locked one, if ``task_annotations`` gives it lock options."""
    if hasattr(cls, "_gives_defaults") or not cls.name or cls.name.startswith("celery."):
        return
    annotated = {name: value for notes in resolve_all(cls.app.annotations, cls) for name, value in notes.items()}
    # What a base class already has belongs to some other kind of lock.
    if any(name.startswith("lock_") and not hasattr(super(cls, cls), name) for name in annotated):
        from celery_dblock.tasks import base, guard

        throttles = annotated.get("lock_rate") or annotated.get("lock_concurrency", 1) != 1
        cls.__bases__ = (base.ThrottledTask if throttles else base.SingletonTask, *cls.__bases__)
        guard.protect(cls)


def adopt_all(app: Any) -> None:
    """For tasks that were set up before this package was imported."""
    for task in app.tasks.values():
        adopt(type(task))


def _on_worker_init(sender: Any, **_: Any) -> None:
    from celery_dblock.worker import bootstep as startup

    adopt_all(sender.app)
    startup.prepare(sender.app)


def _on_child_init(sender: Any, **_: Any) -> None:
    from celery_dblock.worker import bootstep as startup

    startup.prepare_spawned_child(current_app._get_current_object(), sender)
