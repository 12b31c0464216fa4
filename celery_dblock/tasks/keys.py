"""Makes a lock's key from a call's arguments.

A call has the same key whether an argument is given by position, by keyword or by default, and both before and after
the serializer. Keys are stored, so their spelling must never change.
"""

import contextlib
from typing import Any

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.spelling import SCALARS, digest_key, spell, to_plain, worded_key
from celery_dblock.tasks import Args, CeleryTask, Kwargs
from celery_dblock.tasks.arguments import ArgumentFunction, Named, Parameters
from celery_dblock.util.text import shorten
from celery_dblock.util.units import brief


class KeyMaker:
    """Call it with a task's args and kwargs, to get the key that its ``lock_key`` option asks for.

    `option` is what errors call that. It is another for the key of a shared limit.
    """

    def __init__(self, task: CeleryTask, lock_name: str, lock_key: object, option: str = "lock_key") -> None:
        self.lock_name, self._option = lock_name, option
        self._task_name = task.name
        self._parameters = parameters = Parameters(task)
        self._text_keys = task.serializer == "json"
        self._function = ArgumentFunction(parameters, option, lock_key) if callable(lock_key) else None
        self._names = None if self._function or lock_key == "*" else self._checked_names(lock_key)
        self.merges_distinct_calls = lock_key != "*" and not set(parameters.sent.parameters) <= set(self._names or ())

    def __call__(self, args: Args, kwargs: Kwargs) -> str:
        if self._function:
            values = [self._function(args, kwargs)]
        elif self._names:
            values = self._values_of(self._names, args, kwargs)
        elif self._names == () or not (self._parameters.declared.parameters or args or kwargs):
            return shorten(self.lock_name)
        else:
            return digest_key(self.lock_name, self._spell(self._identify(args, kwargs)))
        return worded_key(self.lock_name, self._checked_plain(values))

    def _checked_names(self, lock_key: object) -> tuple[str, ...]:
        names = [lock_key] if isinstance(lock_key, str) and lock_key else [] if lock_key == "" else lock_key
        problem = f"Task {self._task_name}: {self._option}={brief(lock_key)} is not valid"
        if not isinstance(names, list | tuple):
            raise ConfigurationError(f'{problem}: give "*", a parameter\'s name, a list of names, or a function')
        for name in names:
            if not isinstance(name, str) or name not in self._parameters.sent.parameters:
                known = ", ".join(self._parameters.sent.parameters) or "none"
                raise ConfigurationError(
                    f"{problem}: {brief(name)} is no parameter of the task, which has {known}. If a decorator hides "
                    f"them, give it functools.wraps, or make {self._option} a function"
                )
        return tuple(names)

    def _values_of(self, names: tuple[str, ...], args: Args, kwargs: Kwargs) -> list[Any]:
        named = self._parameters.named(args, kwargs, names)
        try:
            return [named[name] for name in names]
        except KeyError as missing:
            raise ConfigurationError(
                f"Task {self._task_name}: {self._option} names {missing}, but it cannot be told which argument of "
                "this call that is, since a decorator or a base class may supply or move it: send it by keyword, or "
                f"make {self._option} a function of the arguments as they are sent"
            ) from None

    def _identify(self, args: Args, kwargs: Kwargs) -> Named | list[object]:
        """Describe a call by the function's parameters if that tells it from all others, and else as it was sent."""
        parameters = self._parameters
        arguments = parameters.bind(args, kwargs)
        if arguments is None or self._hides_a_value(args, kwargs):
            is_sure = parameters.are_in_place(args, kwargs) and len(args) <= len(parameters.sent.positional)
            return [[], parameters.named(args, kwargs, ())] if is_sure else [args, kwargs]
        # Earlier releases knew of no skipped parameters. Wrong names do no harm to a digest, so keep their keys.
        if parameters.skipped and parameters.skipped <= parameters.declared.defaults.keys():
            return parameters.declared.defaults | arguments
        if parameters.skipped:
            with contextlib.suppress(TypeError):
                return parameters.declared.bind(*parameters.sent.unbind(arguments))
        return arguments

    def _hides_a_value(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether binding could make a call look like another, by taking a value that was sent for a default."""
        parameters = self._parameters
        if parameters.are_known and not parameters.supplied:
            return False
        by_position, defaults = dict(zip(parameters.sent.positional, args, strict=False)), parameters.sent.defaults
        is_sure, given = parameters.are_in_place(args, kwargs), {**by_position, **kwargs}
        if not is_sure and kwargs.keys() & parameters.sent.positional:
            return True
        unsure = (parameters.supplied | (set() if is_sure else by_position.keys())) & given.keys() & defaults.keys()
        return any(self._spell([given[name]]) == self._spell([defaults[name]]) for name in unsure)

    def _spell(self, value: object) -> str:
        is_plain = type(value) is dict and SCALARS.issuperset(map(type, value.values()))
        return spell(value if is_plain else self._checked_plain(value))

    def _checked_plain(self, value: object) -> Any:
        try:
            return to_plain(value, self._text_keys)
        except (TypeError, RecursionError) as error:
            problem = f"Task {self._task_name}: an argument cannot be part of a key ({error})"
            raise ConfigurationError(f"{problem}: leave it out with {self._option}") from None
