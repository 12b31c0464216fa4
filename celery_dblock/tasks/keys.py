"""Makes a lock's key from a call's arguments.

A call has the same key whether an argument is given by position, by keyword or by default, and both before and after
the serializer. Keys are stored, so their spelling must never change.
"""

import contextlib
import inspect
import json
import re
import sys
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kombu.utils.json import JSONEncoder

from celery_dblock.errors import ConfigurationError
from celery_dblock.tasks import Args, CeleryTask, Kwargs
from celery_dblock.util.text import digest, shorten

_SCALARS = frozenset({str, int, float, bool, type(None)})
# A word that cannot be mistaken for another JSON value needs no quotes, which keeps keys easy to type.
_BARE = re.compile(r"(?!(?:true|false|null|NaN|Infinity)\Z)[A-Za-z_][\w.@/-]*", re.ASCII)
_spell = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


class KeyMaker:
    """Call it with a task's args and kwargs, to get the key that its ``lock_key`` option asks for."""

    def __init__(self, task: CeleryTask, lock_name: str, lock_key: object) -> None:
        self.lock_name = lock_name
        self._task_name = task.name
        self._signature = inspect.signature(task.run)
        self._models = _pydantic_models(task.run)
        self._text_keys = task.serializer == "json"
        parameters = self._signature.parameters
        self._parameters = tuple(parameters)
        is_simple = all(each.kind is each.POSITIONAL_OR_KEYWORD for each in parameters.values())
        self._defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
        self._positional_counts = range(len(parameters) - len(self._defaults), len(parameters) + 1 if is_simple else 0)
        self._function: Callable[..., object] | None = lock_key if callable(lock_key) else None
        self._names = None if self._function or lock_key == "*" else self._checked_names(lock_key)
        self.merges_distinct_calls = lock_key != "*" and not set(self._parameters) <= set(self._names or ())

    def __call__(self, args: Args, kwargs: Kwargs) -> str:
        if self._names == () or not (self._parameters or self._function):
            return shorten(self.lock_name)
        arguments = self._bind(args, kwargs)
        if self._function:
            values = self._ask_function(self._function, arguments)
        elif self._names:
            values = [arguments[name] for name in self._names]
        else:
            # Use a digest, since arguments can be secret.
            is_plain = _SCALARS.issuperset(map(type, arguments.values()))
            spelled = _spell(arguments if is_plain else self._checked_plain(arguments))
            return shorten(f"{self.lock_name}:#{digest(spelled)}")
        plain = self._checked_plain(values)
        words = (value if isinstance(value, str) and _BARE.fullmatch(value) else _spell(value) for value in plain)
        return shorten(f"{self.lock_name}:{','.join(words)}")

    def _checked_names(self, lock_key: object) -> tuple[str, ...]:
        names = [lock_key] if isinstance(lock_key, str) and lock_key else [] if lock_key == "" else lock_key
        problem = f"Task {self._task_name}: lock_key={lock_key!r} is not valid"
        if not isinstance(names, list | tuple):
            raise ConfigurationError(f'{problem}: give "*", a parameter\'s name, a list of names, or a function')
        for name in names:
            if not isinstance(name, str) or name not in self._parameters:
                known = ", ".join(self._parameters) or "none"
                raise ConfigurationError(f"{problem}: {name!r} is no parameter of the task, which has {known}")
        return tuple(names)

    def _bind(self, args: Args, kwargs: Kwargs) -> dict[str, Any]:
        # Signature.bind is slow, and most calls give only positional arguments.
        if not kwargs and len(args) in self._positional_counts:
            arguments = self._defaults | dict(zip(self._parameters, args, strict=False))
        else:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = bound.arguments
        for name, model in self._models.items():
            # The sender has a pydantic model where the worker has a dict. If that is invalid, the task will say so.
            if isinstance(arguments.get(name), dict):
                with contextlib.suppress(ValueError):
                    arguments[name] = _without_random_defaults(model.model_validate(arguments[name]))
        return arguments

    def _ask_function(self, function: Callable[..., object], arguments: dict[str, Any]) -> Sequence[object]:
        bound = inspect.BoundArguments(self._signature, arguments)
        args, kwargs = bound.args, bound.kwargs
        try:
            inspect.signature(function).bind(*args, **kwargs)
        except TypeError:
            # The function takes arguments by name, as in ``lambda tenant, **rest: tenant``.
            args, kwargs = (), {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        except ValueError:
            pass  # The function is a built-in that has no signature.
        return [function(*args, **kwargs)]

    def _checked_plain(self, value: object) -> Any:
        try:
            return _plain(value, self._text_keys)
        except (TypeError, RecursionError) as error:
            raise ConfigurationError(
                f"Task {self._task_name}: an argument cannot be part of a key ({error}): leave it out with lock_key"
            ) from None


def _plain(value: Any, text_keys: bool) -> Any:
    """Convert a value to plain JSON. A type that JSON lacks becomes a dict such as {"$date": ...}.

    A real dict cannot look like that, because `_dict_key` escapes the "$". With `text_keys`, a dict's keys become text,
    as they do in the JSON serializer.
    """
    if type(value) in _SCALARS:
        return value
    if isinstance(value, dict | Mapping):
        return {_dict_key(key, text_keys): _plain(item, text_keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, text_keys) for item in value]
    if isinstance(value, str | int | float):
        return json.loads(_spell(value))
    if isinstance(value, set | frozenset):
        return {"$set": sorted(_spell(_plain(item, text_keys)) for item in value)}
    if isinstance(value, type) or inspect.isroutine(value):
        return {"$name": f"{value.__module__}.{value.__qualname__}"}
    if hasattr(value, "model_dump"):
        # Not model_dump(), which makes all secrets look equal, and lists a set in any order.
        return _plain(dict(value), text_keys)
    if hasattr(value, "get_secret_value"):
        return {"$secret": digest(_spell(_plain(value.get_secret_value(), text_keys)))}
    try:
        encoded = JSONEncoder().default(value)
    except TypeError:
        # Only pickle can send this value, so tell it from others by what pickle would keep.
        recipe = value.__reduce_ex__(4)
        parts = recipe if isinstance(recipe, str) else [*recipe[:3], *(list(rest or ()) for rest in recipe[3:5])]
        return {"$object": _plain(parts, text_keys=False)}
    if isinstance(encoded, dict) and encoded.keys() == {"__type__", "__value__"}:
        return {f"${encoded['__type__']}": _plain(encoded["__value__"], text_keys)}
    return _plain(encoded, text_keys)


def _dict_key(key: object, text_keys: bool) -> str:
    plain = key if type(key) is str else _plain(key, text_keys)
    if isinstance(plain, str):
        return f"${plain}" if plain.startswith("$") else plain
    return _spell(plain) if text_keys else f"$key:{_spell(plain)}"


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
