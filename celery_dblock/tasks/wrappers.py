"""Finds out what a task's decorators and base classes do to the arguments on their way to its function.

``inspect.signature`` looks straight through ``functools.wraps``. So behind a decorator that supplies the first
parameter of ``(session, tenant, page)``, it would take the page for the tenant. Only a wrapper's source tells such a
decorator from one that passes everything on.
"""

import functools
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from celery import Task

from celery_dblock.tasks import CeleryTask
from celery_dblock.tasks.wrapper_source import ANY_KEYWORD, Passing, Route, WrapperSource

Declared = Mapping[str, inspect.Parameter]

_PASS_ALL_ON = ("celery", "pydantic", "asgiref", "functools")
"""The packages whose wrappers are known to leave each argument in its place."""


class Effect(NamedTuple):
    """What all of a task's wrappers do to a call."""

    positional: list[str] | None
    """The parameters that the positional arguments of a call reach, in order, or None if that is unknown."""
    supplied: frozenset[str] = frozenset()
    """The parameters that they may fill in. If a call leaves one out, the function's default is not its value."""
    may_move_first: bool = False
    """Whether one of them may keep the first argument for itself, or pass it on in another place."""


def effect_of_wrappers(task: CeleryTask, declared: Declared, positional: list[str]) -> Effect | None:
    """Take the parameters of the task's function. Returns None for a task that has no wrappers."""
    passings = [*_base_classes(task), *_decorators(task.run, declared)]
    if not passings:
        return None
    reached: list[str] | None = positional
    for passing in reversed(passings):
        reached = None if reached is None or passing.route is None else _reached_through(passing.route, reached)
    keywords = {name for passing in passings for name in passing.keywords}
    supplied = frozenset(name for name in declared if name in keywords or ANY_KEYWORD in keywords)
    return Effect(reached, supplied, any(passing.may_move_first for passing in passings))


def decorators_return_result(task: CeleryTask) -> bool:
    """Whether it is sure that a task's decorators return what its function does."""
    return all(passing.returns_result for passing in _decorators(task.run, {}))


def _reached_through(route: Route, inner: list[str]) -> list[str] | None:
    """Return the parameters that a wrapper's arguments reach, given those that its own call reaches."""
    if route.places == tuple(range(route.rest_at)):
        return inner
    if route.rest_at > len(inner) or any(isinstance(place, str) and place not in inner for place in route.places):
        return None
    places = [inner.index(place) if isinstance(place, str) else place for place in route.places]
    if places != sorted(set(places)):
        return None
    return [*(inner[place] for place in places), *inner[max([route.rest_at, *(place + 1 for place in places)]) :]]


def _base_classes(task: CeleryTask) -> Iterator[Passing]:
    for kind in type(task).__mro__[: type(task).__mro__.index(Task)]:
        method = vars(kind).get("__call__")
        if not (method := getattr(method, "_dblock_wraps", method)):
            continue
        yield from _decorators(method, {}, is_bound=True)
        if not isinstance(method := inspect.unwrap(method), FunctionType):
            yield Passing(None)
            continue
        source = WrapperSource(method, skipped=1)
        yield _call_method(source)
        if source.uses("run") and not source.uses("__call__"):
            return


def _call_method(source: WrapperSource) -> Passing:
    task = next(iter(source.selves), None)
    return source.passing(lambda name: name == f"{task}.run" or name.endswith(".__call__"), task)


def _decorators(wrapper: Any, declared: Declared, is_bound: bool = False) -> Iterator[Passing]:
    while (inner := getattr(wrapper, "__wrapped__", None)) is not None:
        # ``wraps`` copies a signature outwards. One that differs from the inner one was stated for this wrapper.
        if getattr(wrapper, "__signature__", None) is not getattr(inner, "__signature__", None):
            yield Passing()
            return
        is_bound = is_bound or inspect.ismethod(wrapper)
        yield _decorator(getattr(wrapper, "__func__", wrapper), inner, declared, is_bound)
        wrapper = inner


def _decorator(wrapper: Any, inner: object, declared: Declared, is_bound: bool) -> Passing:
    # Not ``isinstance``, which believes a proxy that poses as the function inside it.
    is_object = type(wrapper) is not FunctionType
    module = type(wrapper).__module__ if is_object else wrapper.__globals__.get("__name__", "")
    if module.partition(".")[0] in _PASS_ALL_ON and not isinstance(wrapper, functools.partial):
        return Passing()
    function = type(wrapper).__call__ if is_object else wrapper
    if not isinstance(function, FunctionType):
        return Passing(None)
    source = WrapperSource(function, skipped=is_object + is_bound)
    variables = dict(source.closure)
    if is_object and source.selves:
        variables |= {f"{source.selves[0]}.{name}": value for name, value in vars(wrapper).items()}
    passing = source.passing(lambda name: variables.get(name) is inner, next(iter(source.selves[is_object:]), None))
    return passing._replace(keywords=passing.keywords | _other_defaults(function, declared))


def _other_defaults(wrapper: FunctionType, declared: Declared) -> set[str]:
    """Return the parameters for which a wrapper has a default that is not the function's."""
    own = inspect.signature(wrapper, follow_wrapped=False).parameters
    defaults = {name: each.default for name, each in own.items() if name in declared and each.default is not each.empty}
    return {name for name, default in defaults.items() if default != declared[name].default}
