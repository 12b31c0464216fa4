"""Finds out what a task's decorators and base classes do to the arguments on their way to its function.

``inspect.signature`` looks straight through ``functools.wraps``. So behind a decorator that supplies the first
parameter of ``(session, tenant, page)``, it would take the page for the tenant. Only a wrapper's source tells such a
decorator from one that passes everything on. This understands the plain call ``function(extra, *args, **kwargs)``, and
reports anything else as unknown.
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

from celery import Task

from celery_dblock.tasks import CeleryTask

Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Effect(NamedTuple):
    """What one or more wrappers do to a call."""

    shift: int | None = 0
    """How many arguments they put before those that were sent. It is negative if they keep some, or None if unknown."""
    supplied: frozenset[str] = frozenset()
    """The keywords that they may fill in. If a call leaves one out, the function's default is not its value."""
    may_consume: bool = False
    """Whether one of them may keep the first argument for itself."""


def effect_of_wrappers(task: CeleryTask) -> Effect | None:
    """Return None for a task that has no wrappers."""
    effects = [*_effects_of_base_classes(task), *_effects_of_decorators(task.run)]
    if not effects:
        return None
    shifts = [effect.shift for effect in effects]
    return Effect(
        None if None in shifts else sum(filter(None, shifts)),
        frozenset(name for effect in effects for name in effect.supplied),
        any(effect.may_consume for effect in effects),
    )


def _effects_of_base_classes(task: CeleryTask) -> Iterator[Effect]:
    for kind in type(task).__mro__[: type(task).__mro__.index(Task)]:
        method = vars(kind).get("__call__")
        if not (method := getattr(method, "_dblock_wraps", method)):
            continue
        yield from _effects_of_decorators(method)
        definition = _definition(inspect.unwrap(method))
        calls = [call for call in _calls(definition) if getattr(call.func, "attr", None) in ("run", "__call__")]
        yield _effect(definition, [_without_self(call) for call in calls], own_from=1)
        if calls and all(ast.unparse(call.func).endswith(".run") for call in calls):
            return


def _effects_of_decorators(wrapper: Any) -> Iterator[Effect]:
    while (inner := getattr(wrapper, "__wrapped__", None)) is not None:
        # ``wraps`` copies a signature outwards. One that differs from the inner one was stated for this wrapper.
        if getattr(wrapper, "__signature__", None) is not getattr(inner, "__signature__", None):
            yield Effect()
            return
        yield _effect_of_decorator(getattr(wrapper, "__func__", wrapper), inner)
        wrapper = inner


def _effect_of_decorator(wrapper: object, inner: object) -> Effect:
    if not isinstance(wrapper, FunctionType):
        return Effect(None)
    if wrapper.__globals__.get("__name__", "").startswith("celery."):
        # These are for autoretry_for and pydantic.
        return Effect()
    names = {name for name, value in inspect.getclosurevars(wrapper).nonlocals.items() if value is inner}
    calls = _calls(definition := _definition(wrapper))
    if direct := [call for call in calls if ast.unparse(call.func) in names]:
        return _effect(definition, direct)
    # Another function may call it, as in ``executor.submit(function, *args)``. An extra argument may be its own.
    handed = [
        ast.Call(part, call.args[index + 1 :], call.keywords)
        for call in calls
        for index, part in enumerate(call.args)
        if ast.unparse(part) in names
    ]
    effect = _effect(definition, handed)
    return effect._replace(shift=None) if effect.shift else effect


def _effect(definition: Definition | None, calls: list[ast.Call], own_from: int = 0) -> Effect:
    """Judge a wrapper by its calls of the next function. Its parameters from `own_from` on take what was sent."""
    if definition is None:
        return Effect(None)
    parameters = definition.args
    own = [each.arg for each in (*parameters.posonlyargs, *parameters.args)][own_from:]
    rest = parameters.vararg.arg if parameters.vararg else None
    shifts = {_shift(call, own, rest) for call in calls}
    uses = [node for node in ast.walk(definition) if isinstance(node, ast.Name) and node.id == rest]
    is_rebuilt = any(isinstance(use.ctx, ast.Store) for use in uses)
    shift = shifts.pop() if len(shifts) == 1 and not is_rebuilt else None
    takes_first = bool(set(own) - {"self"}) or any(_takes_from(node, rest) for node in ast.walk(definition))
    keywords = {each.arg for call in calls for each in call.keywords if each.arg and each.arg not in own}
    return Effect(shift, frozenset({*keywords, *_keywords_set(definition)}), takes_first)


def _shift(call: ast.Call, own: list[str], rest: str | None) -> int | None:
    passed = [ast.unparse(argument) for argument in call.args]
    if rest:
        if f"*{rest}" not in passed:
            return None
        passed = passed[: passed.index(f"*{rest}")]
    # Each of the wrapper's own parameters that goes on as it is must have moved by as much as the rest.
    shifts = {passed.index(name) - index for index, name in enumerate(own) if name in passed and (index or not rest)}
    shifts |= {len(passed) - len(own)} if rest or not shifts else set()
    return shifts.pop() if len(shifts) == 1 and not any(each.startswith("*") for each in passed) else None


def _takes_from(node: ast.AST, rest: str | None) -> bool:
    """Whether this is ``args[1:]``, ``first, *others = args`` or ``args.pop(0)``."""
    match node:
        case ast.Subscript(ast.Name(name), ast.Slice()) | ast.Assign([ast.Tuple()], ast.Name(name)):
            return name == rest
        case ast.Call(ast.Attribute(_, "pop"), [ast.Constant(0)]):
            return True
    return False


def _keywords_set(definition: Definition) -> Iterator[str]:
    for node in ast.walk(definition):
        match node:
            case ast.Subscript(_, ast.Constant(str(name)), ast.Store()):
                yield name
            case ast.Call(ast.Attribute(_, "setdefault"), [ast.Constant(str(name)), *_]):
                yield name
            case ast.Call(ast.Attribute(_, "update"), _, keywords):
                yield from (each.arg for each in keywords if each.arg)
            case ast.keyword(None, ast.Dict(keys)):
                yield from (str(key.value) for key in keys if isinstance(key, ast.Constant))


def _without_self(call: ast.Call) -> ast.Call:
    """``Task.__call__(self, *args)`` names the task, and ``super().__call__(*args)`` does not."""
    is_unbound = ast.unparse(call.func).endswith(".__call__") and not ast.unparse(call.func).startswith("super(")
    return ast.Call(call.func, call.args[is_unbound:], call.keywords)


def _calls(definition: Definition | None) -> list[ast.Call]:
    lines = definition.body if definition else []
    return [node for line in lines for node in ast.walk(line) if isinstance(node, ast.Call)]


def _definition(function: Any) -> Definition | None:
    try:
        # Not the function itself, for which ``inspect`` would give the source of what it wraps.
        node = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body[0]
    except (AttributeError, OSError, SyntaxError):
        return None
    return node if isinstance(node, Definition) else None
