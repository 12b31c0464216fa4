"""Gives names to the arguments of a call, and calls a function of them, such as a ``lock_key``.

All of it works on what was sent, so a sender and a worker agree, and no code of the task or its decorators runs.
"""

import contextlib
import inspect
import sys
import typing
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from types import MethodType
from typing import Any

from celery import Task

from celery_dblock.errors import ConfigurationError
from celery_dblock.tasks import Args, CeleryTask, Kwargs
from celery_dblock.tasks.wrappers import Effect, effect_of_wrappers

Named = dict[str, Any]


def positional_names(signature: inspect.Signature) -> list[str]:
    return [name for name, each in signature.parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]


class Signature:
    """Binds calls to parameters, and is faster than ``inspect`` for those with only positional arguments."""

    def __init__(self, signature: inspect.Signature) -> None:
        self.inspected, self.parameters = signature, signature.parameters
        self.positional = positional_names(signature)
        self.defaults = {name: each.default for name, each in self.parameters.items() if each.default is not each.empty}
        is_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in self.parameters.values())
        self._counts = range(len(self.parameters) - len(self.defaults), len(self.parameters) + 1 if is_simple else 0)

    def bind(self, args: Args, kwargs: Kwargs) -> Named:
        """Return the value of every parameter, or raise a TypeError."""
        if not kwargs and len(args) in self._counts:
            return self.defaults | dict(zip(self.positional, args, strict=False))
        bound = self.inspected.bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    def unbind(self, arguments: Named) -> tuple[Args, Kwargs]:
        """Turn the result of `bind` back into a call, with as many arguments by position as can be."""
        bound = inspect.BoundArguments(self.inspected, arguments)
        return bound.args, bound.kwargs


class Parameters:
    """The parameters of a task: those that its function declares, and those that its callers fill."""

    def __init__(self, task: CeleryTask) -> None:
        self.task_name, self._models = task.name, _pydantic_models(task.run)
        self.declared = declared = Signature(inspect.signature(task.run))
        effect = effect_of_wrappers(task, declared.parameters, declared.positional)
        # A ``before_start`` is given the call's kwargs, and can change them.
        self.is_wrapped = effect is not None or type(task).before_start is not Task.before_start
        positional, self.supplied, self._may_move_first = effect or Effect(declared.positional)
        self.are_known = positional is not None
        """Whether it is known which parameters the positional arguments of any call reach."""
        self.skipped = set() if positional is None else set(declared.positional) - set(positional)
        """The parameters that a wrapper always fills, so that a call's positional arguments pass them by."""
        sent = [each for name, each in declared.parameters.items() if name not in self.skipped]
        self.sent = Signature(declared.inspected.replace(parameters=sent))

    def bind(self, args: Args, kwargs: Kwargs) -> Named | None:
        """Bind a call to the parameters that callers fill. None is for a misfit that a wrapper may mend."""
        try:
            return self._with_models(self.sent.bind(args, kwargs))
        except TypeError:
            if self.is_wrapped:
                return None
            raise

    def are_in_place(self, args: Args, kwargs: Kwargs, wanted: Collection[str] = ()) -> bool:
        """Whether it is sure which parameters the positional arguments of a call reach."""
        if self.are_known or not args:
            return True
        if self._may_move_first:
            return False
        # A wrapper might put an argument in front. It cannot if the call leaves no room for one, and it does not if the
        # user wants the first parameter, since only what is sent can be part of a key.
        names = self.sent.positional
        if names and names[0] in wanted:
            return True
        if len(args) < len(names):
            return names[len(args)] in kwargs
        return not any(each.kind is each.VAR_POSITIONAL for each in self.sent.parameters.values())

    def named(self, args: Args, kwargs: Kwargs, wanted: Collection[str]) -> Named:
        """Return the values whose names are sure, including the defaults that will be used."""
        if not self.are_in_place(args, kwargs, wanted):
            return self._with_models(dict(kwargs))
        arguments = self.bind(args, kwargs)
        if arguments is not None and not self.supplied:
            return arguments
        given = {**dict(zip(self.sent.positional, args, strict=False)), **kwargs}
        values = self._with_models(self.sent.defaults | given) if arguments is None else arguments
        return {name: value for name, value in values.items() if name in given or name not in self.supplied}

    def _with_models(self, arguments: Named) -> Named:
        for name, model in self._models.items():
            # The sender has a pydantic model where the worker has a dict. If that is invalid, the task will say so.
            if isinstance(arguments.get(name), dict):
                with contextlib.suppress(ValueError):
                    arguments[name] = _without_random_defaults(model.model_validate(arguments[name]))
        return arguments


class ArgumentFunction:
    """An option that is a function of the task's arguments. Call it with a call's args and kwargs."""

    def __init__(self, parameters: Parameters, option: str, function: Callable[..., object]) -> None:
        self._parameters, self._option, self._function = parameters, option, function
        try:
            self._signature = inspect.signature(function)
        except ValueError:
            # The function is a built-in that has no signature.
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        self._takes = lru_cache(maxsize=32)(self._binds)
        takes = self._signature.parameters.values()
        self._takes_any_position = any(each.kind is each.VAR_POSITIONAL for each in takes)
        self._takes_any_keyword = any(each.kind is each.VAR_KEYWORD for each in takes)
        self._asked = {each.name for each in takes if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}

    def __call__(self, args: Args, kwargs: Kwargs) -> object:
        some_args, some_kwargs = self._fit(args, kwargs)
        return self._function(*some_args, **some_kwargs)

    def check(self) -> None:
        """Raise now if it fits no call. That is only sure for a task with plain parameters, which get what is sent."""
        declared = self._parameters.declared
        if not self._parameters.is_wrapped and len(declared.positional) == len(declared.parameters):
            self._fit([None] * len(declared.positional), {})

    def _fit(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        for some_args, some_kwargs in self._ways_to_call(args, kwargs):
            if self._takes(len(some_args), tuple(some_kwargs)):
                return some_args, some_kwargs
        raise ConfigurationError(
            f"Task {self._parameters.task_name}: {self._option} takes ({', '.join(self._signature.parameters)}), which "
            f"does not fit a call with {len(args)} positional argument(s) and the keywords {sorted(kwargs)}: let it "
            "take the arguments as they are sent, and none that a decorator or a base class supplies"
        )

    def _binds(self, positional: int, keywords: tuple[str, ...]) -> bool:
        try:
            self._signature.bind(*[None] * positional, **dict.fromkeys(keywords))
        except TypeError:
            return False
        return True

    def _ways_to_call(self, args: Args, kwargs: Kwargs) -> Iterator[tuple[Args, Kwargs]]:
        parameters, takes = self._parameters, self._signature.parameters
        if (takes.keys() & parameters.declared.parameters.keys()) - parameters.sent.parameters.keys():
            return
        are_in_place = parameters.are_in_place(args, kwargs, takes)
        if are_in_place and (arguments := parameters.bind(args, kwargs)) is not None:
            by_position, by_keyword = parameters.sent.unbind(arguments)
            yield by_position, by_keyword
            # The function takes arguments by name, as in ``lambda tenant, **rest: tenant``.
            yield (), {**dict(zip(parameters.sent.parameters, by_position, strict=False)), **by_keyword}
            if by_position and self._takes_any_position:
                yield by_position, {}
        else:
            yield args, kwargs
        # It may take only some of them. But if it were given none that it asks for, all calls would get one answer.
        named, asked = parameters.named(args, kwargs, takes), self._asked
        is_served = bool(asked & named.keys()) and (are_in_place or asked <= named.keys())
        if self._takes_any_keyword and (is_served or are_in_place):
            yield (), named
        elif not takes or (is_served and not self._takes_any_position):
            yield (), {name: value for name, value in named.items() if name in asked}


def option_of(task: CeleryTask, name: str) -> Any:
    """Return an option's value. A function is bound to the task only if it is written as a method."""
    # Plain getattr would bind every function, since ``@app.task`` makes its options attributes of a class.
    value = inspect.getattr_static(task, name)
    if isinstance(value, partial):
        return value
    if not inspect.isfunction(value):
        return getattr(task, name)
    return MethodType(value, task) if _is_method(value, task) else value


def _is_method(function: Callable[..., object], task: CeleryTask) -> bool:
    """A function in a class's body may also leave out ``self``, so its first parameter decides."""
    own, declared = positional_names(inspect.signature(function)), list(inspect.signature(task.run).parameters)
    if not own or own[0] in declared:
        return False
    is_in_class = function.__qualname__.rpartition(".")[0] in {kind.__qualname__ for kind in type(task).__mro__}
    return own[0] == "self" or (is_in_class and (own[0] == "task" or (own[1:] != [] and own[1:2] == declared[:1])))


def _without_random_defaults(model: Any) -> Any:
    """Blank the defaults that are new each time, such as a UUID. They would give one call many keys."""
    random: dict[str, None] = {}
    for name, field in type(model).model_fields.items():
        with contextlib.suppress(TypeError):
            if name not in model.model_fields_set and field.default_factory() != getattr(model, name):
                random[name] = None
    return model.model_copy(update=random)


def _pydantic_models(run: Callable[..., object]) -> dict[str, Any]:
    if (pydantic := sys.modules.get("pydantic")) is None:
        return {}
    try:
        hints = typing.get_type_hints(inspect.unwrap(run))
    except (NameError, TypeError):
        hints = getattr(inspect.unwrap(run), "__annotations__", {})
    return {
        name: kind
        for name, hint in hints.items()
        for kind in (hint, *typing.get_args(hint))
        if hasattr(kind, "model_validate") and isinstance(kind, type) and issubclass(kind, pydantic.BaseModel)
        if kind is hint or type(None) in typing.get_args(hint)
    }
