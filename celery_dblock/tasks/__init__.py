"""Fits locks into Celery's tasks. Start with `execution`, which shows a call's whole life."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from celery import Task

if TYPE_CHECKING:
    # Task is generic in Celery's type stubs, but cannot be subscripted in Celery 5.5 itself.
    CeleryTask: TypeAlias = Task[..., object]
else:
    CeleryTask = Task

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
