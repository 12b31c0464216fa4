"""Gives the ``arguments`` of `lock` to the keys and functions of its limits, as a task gives those of a call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.limit import Limit
from celery_dblock.locks.needs import Needs, OfCall, SharedLimit, needs_of, parse_limits
from celery_dblock.locks.spelling import digest_key, spell, to_plain, worded_key
from celery_dblock.policy.model import Limits
from celery_dblock.settings import checked
from celery_dblock.util.text import shorten
from celery_dblock.util.units import brief

_ABOUT = "lock(): "


def needs_with(limits: object, arguments: Mapping[str, Any] | None, base: Limits) -> Needs:
    """Take a `Limit` or a list of them. `base` has the length of the lease."""
    if not (listed := checked(f"{_ABOUT}the first argument", limits, parse_limits)):
        raise ConfigurationError(f"{_ABOUT}the list is empty: give at least one Limit")
    if not isinstance(arguments := {} if arguments is None else arguments, Mapping):
        raise ConfigurationError(f"{_ABOUT}arguments is not valid: give a dict of values by their names")
    shared = [SharedLimit.checked(_ABOUT, limit, base, _bind, _key_maker) for limit in listed]
    return needs_of(_ABOUT, None, shared, (), arguments)


def _bind(option: str, function: Callable[..., object]) -> OfCall:
    def call(args: Sequence[Any], arguments: Mapping[str, Any]) -> object:
        takes = inspect.signature(function).parameters.values()
        named = [each for each in takes if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        _require(option, [each.name for each in named if each.default is each.empty], arguments)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in takes)
        given = {name: value for name, value in arguments.items() if takes_all or name in [each.name for each in named]}
        positional = [given.pop(each.name, each.default) for each in named if each.kind is each.POSITIONAL_ONLY]
        return function(*positional, **given)

    return call


def _key_maker(option: str, limit: Limit) -> OfCall:
    return partial(_key, option, limit.name, limit.key)


def _key(option: str, name: str, key: object, args: Sequence[Any], arguments: Mapping[str, Any]) -> str:
    if callable(key):
        return worded_key(name, _plain([_bind(option, key)(args, arguments)]))
    if key == "*":
        return digest_key(name, spell(_plain(arguments))) if arguments else shorten(name)
    names = [key] if isinstance(key, str) and key else [] if key == "" else key
    if not isinstance(names, list | tuple) or not all(isinstance(each, str) for each in names):
        remedy = 'give "*", an argument\'s name, a list of names, or a function'
        raise ConfigurationError(f"{_ABOUT}{option}={brief(key)} is not valid: {remedy}")
    _require(option, names, arguments)
    return worded_key(name, _plain([arguments[each] for each in names])) if names else shorten(name)


def _require(option: str, names: Sequence[str], arguments: Mapping[str, Any]) -> None:
    if missing := [name for name in names if name not in arguments]:
        raise ConfigurationError(f"{_ABOUT}{option} needs {missing[0]!r}: give arguments={{{missing[0]!r}: ...}}")


def _plain(value: object) -> Any:
    try:
        return to_plain(value, text_keys=True)
    except (TypeError, RecursionError) as error:
        raise ConfigurationError(f"{_ABOUT}an argument cannot be part of a key ({error}): leave it out") from None
