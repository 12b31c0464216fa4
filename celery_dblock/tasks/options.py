"""Reads and checks a task's ``lock_*`` options."""

import difflib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.needs import parse_limits
from celery_dblock.policy.model import Limits, parse_concurrency
from celery_dblock.settings import checked, one_of, parse_on_store_error, parse_ttl, read_settings, suggestion
from celery_dblock.tasks import Args, CeleryTask, Kwargs
from celery_dblock.tasks.arguments import option_of, positional_names
from celery_dblock.tasks.keys import KeyMaker
from celery_dblock.tasks.needs import NeedsMaker
from celery_dblock.util.units import brief, parse_duration, parse_rate
from celery_dblock.waiting.choice import choose


def _parse_name(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("give the lock a name, as text")
    return value


_PARSERS: dict[str, Callable[[object], object]] = {
    "lock_concurrency": parse_concurrency,
    "lock_interval": parse_duration,
    "lock_rate": parse_rate,
    "lock_key": lambda value: value,
    "lock_name": _parse_name,
    "lock_on_conflict": one_of("drop", "return_none", "defer", "coalesce"),
    "lock_ttl": parse_ttl,
    "lock_on_store_error": parse_on_store_error,
    "lock_unique": one_of(False, True, "raise"),
    "lock_unique_ttl": parse_duration,
    "lock_debounce": parse_duration,
    "lock_debounce_max": parse_duration,
    "lock_ordered": one_of(False, True),
    "lock_limits": parse_limits,
    "lock_done_for": parse_duration,
}
OPTION_NAMES = tuple(_PARSERS)
_REQUIRED = ("lock_key", "lock_on_conflict", "lock_unique", "lock_unique_ttl")

_MAY_BE_FUNCTIONS = ("lock_concurrency", "lock_rate")

NEWER_OPTIONS = ("lock_ordered", "lock_limits", "lock_done_for")
"""The first release lacks these, so a task may have methods of its own with these names, or with ones like them."""

_TYPOS_IN_METHODS = [name for name in _PARSERS if name not in NEWER_OPTIONS]

OPTIONS_OF_OTHER_LIBRARIES = {
    "once": "celery-once: use lock_unique, and lock_key for its keys",
    "unique_on": "celery-singleton: use lock_key",
    "raise_on_duplicate": 'celery-singleton: use lock_unique="raise"',
    "lock_expiry": "celery-singleton: remove it, as leases renew themselves (see lock_ttl and lock_unique_ttl)",
}


@dataclass(frozen=True, slots=True)
class Options:
    limits: Limits
    """What is known without a call. `needs` gives the rest."""
    needs: NeedsMaker
    main_key: Callable[[Args, Kwargs], str]
    on_conflict: str
    """As for `Attempt`. The user's "return_none" is "drop" here, with `returns_none` set."""
    returns_none: bool
    on_store_error: str
    unique: bool | str
    is_ordered: bool


def options_of(task: CeleryTask) -> Options:
    """Return a task's options, which are read once. If one is wrong, every use of the task raises the error again."""
    options: Options | None = task.__dict__.get("_dblock_options")
    return options or task.__dict__.setdefault("_dblock_options", _read_options(task))


def limits_of(task: CeleryTask | None) -> Limits | None:
    """Return None for a task that takes no lock, or does not exist."""
    return options_of(task).limits if task and getattr(task, "_dblock_locking_class", None) else None


def _reject(task: CeleryTask, problem: str) -> NoReturn:
    raise ConfigurationError(f"Task {task.name}: {problem}")


def _read_options(task: CeleryTask) -> Options:
    _check_names(task)
    given = {name: _parsed(task, name) for name in _PARSERS}
    settings = read_settings(task.app)
    if given["lock_ordered"]:
        _check_ordered(task, given)
        given["lock_on_conflict"] = "defer"
    functions = {name[len("lock_") :]: given.pop(name) for name in _MAY_BE_FUNCTIONS if callable(given[name])}
    limits = Limits(
        concurrency=given.get("lock_concurrency"),
        interval=given["lock_interval"],
        rate=given.get("lock_rate"),
        ttl=given["lock_ttl"] or settings.ttl,
        debounce=given["lock_debounce"],
        debounce_max=given["lock_debounce_max"],
        unique_ttl=given["lock_unique_ttl"],
        max_delay=settings.max_delay,
        done_for=given["lock_done_for"],
    )
    own_key, listed = KeyMaker(task, given["lock_name"] or task.name, given["lock_key"]), given["lock_limits"] or ()
    has_own_limits = functions or limits.concurrency or limits.interval or limits.rate
    if not (has_own_limits or limits.debounce or given["lock_unique"] or listed):
        _reject(task, "it limits nothing: set lock_rate, lock_concurrency, lock_interval or lock_limits")
    names_a_key = given["lock_name"] or "lock_key" in _chosen_names(task)
    has_own_key = has_own_limits or limits.debounce or given["lock_unique"] or names_a_key
    needs = NeedsMaker(task, limits, functions, own_key if has_own_key else None, listed)
    on_conflict = given["lock_on_conflict"] if has_own_key else "defer"
    options = Options(
        limits=needs.limits,
        needs=needs,
        main_key=needs.main_key,
        on_conflict=on_conflict.replace("return_none", "drop"),
        returns_none=given["lock_on_conflict"] == "return_none",
        on_store_error=given["lock_on_store_error"] or settings.on_store_error,
        unique=given["lock_unique"],
        is_ordered=bool(given["lock_ordered"]),
    )
    _check_combination(task, options)
    _check_nothing_is_discarded_by_default(task, options, own_key, shares_lock=bool(given["lock_name"]))
    return options


def _parsed(task: CeleryTask, name: str) -> Any:
    value = option_of(task, name)
    if name in NEWER_OPTIONS and inspect.isroutine(value) and is_own_method(task, name):
        return None
    if value is None and name not in _REQUIRED:
        return None
    if name in _MAY_BE_FUNCTIONS and callable(value):
        return value
    return checked(f"Task {task.name}: {name}={brief(value)}", value, _PARSERS[name])


def _check_names(task: CeleryTask) -> None:
    for name in dir(task):
        if name in OPTIONS_OF_OTHER_LIBRARIES:
            _reject(task, f"{name} is an option of {OPTIONS_OF_OTHER_LIBRARIES[name]}")
    for name in unknown_names(task):
        is_function = inspect.isroutine(inspect.getattr_static(task, name))
        # A class may have its own methods, such as lock_table. So a method must be very like an option to be a typo.
        likeness = 0.87 if is_function and is_own_method(task, name) else 0.75
        if not is_function or difflib.get_close_matches(name, _TYPOS_IN_METHODS, cutoff=likeness):
            _reject(task, f"there is no option {name}: {suggestion(name, _PARSERS)}")


def unknown_names(task: CeleryTask) -> list[str]:
    """Return the task's attributes that are named like options, but are none."""
    return [name for name in dir(task) if name.lower().startswith("lock_") and name not in (*_PARSERS, "lock_status")]


def is_own_method(task: CeleryTask, name: str) -> bool:
    """Tell a method of the user's, such as ``def lock_order(self)``, from a function that is meant as an option."""
    value = inspect.getattr_static(task, name)
    function = value.__func__ if isinstance(value, staticmethod) else value
    if getattr(function, "__name__", None) == "<lambda>":
        return False
    if inspect.isfunction(value) and positional_names(inspect.signature(value))[:1] == ["self"]:
        return True
    # ``@app.task`` puts its options in a class that it makes, which has a ``__wrapped__``. People write the others.
    owner = next((kind for kind in type(task).__mro__ if name in vars(kind)), None)
    if owner is None or "__wrapped__" in vars(owner):
        return False
    # A function at the top of a module, with no ``self``, has been assigned to the name as an option would be.
    return not inspect.isfunction(value) or "." in value.__qualname__


def _check_combination(task: CeleryTask, options: Options) -> None:
    limits = options.limits
    if limits.done_for and limits.concurrency != 1:
        _reject(task, "lock_done_for cannot stop calls that run side by side: set lock_concurrency=1")
    if limits.debounce and options.unique:
        _reject(task, "lock_debounce keeps the last call and lock_unique the first: remove one of them")
    if limits.debounce_max and not limits.debounce:
        _reject(task, "lock_debounce_max has no effect alone: set lock_debounce")
    if limits.debounce and limits.debounce_max and limits.debounce_max < limits.debounce:
        _reject(task, "lock_debounce_max is shorter than lock_debounce: raise it")
    if options.unique is True and str(task.app.conf.result_backend).startswith("rpc"):
        remedy = 'use "raise", or another backend'
        _reject(task, f"lock_unique=True shares a result, which the rpc:// backend cannot: {remedy}")


def _check_ordered(task: CeleryTask, given: dict[str, Any]) -> None:
    chosen = _chosen_names(task)
    if "lock_key" not in chosen:
        _reject(task, "lock_ordered must be told which calls keep one order: set lock_key to some arguments, or to []")
    if "lock_on_conflict" in chosen and given["lock_on_conflict"] != "defer":
        _reject(task, 'lock_ordered makes every call wait for its turn: remove lock_on_conflict, or set it to "defer"')
    if given["lock_debounce"]:
        _reject(task, "lock_debounce drops calls and lock_ordered runs them all: remove one of them")
    if not (choice := choose(task.app)).is_store:
        _reject(task, f"lock_ordered needs calls to wait in the store. {choice}")


def _class_with_defaults(task: CeleryTask) -> type:
    return next(kind for kind in type(task).__mro__ if "_gives_defaults" in vars(kind))


def _chosen_names(task: CeleryTask) -> set[str]:
    """Return the attributes that the user has set, and not just inherited from our classes."""
    above = (task, *type(task).__mro__[: type(task).__mro__.index(_class_with_defaults(task))])
    return {name for place in above for name in vars(place)}


def _check_nothing_is_discarded_by_default(
    task: CeleryTask, options: Options, key: KeyMaker, shares_lock: bool
) -> None:
    """Where distinct calls could be dropped or merged, the user must have chosen that, and not just inherited it."""
    defaults, chosen = _class_with_defaults(task), _chosen_names(task)
    if "lock_key" not in chosen:
        remedy = 'set lock_key to "*" for equal arguments, to some of their names, or to [] for any call'
        if options.limits.debounce:
            _reject(task, f"lock_debounce must be told which calls replace each other: {remedy}")
        if vars(defaults)["lock_key"] != "*" and (options.unique or options.on_conflict == "coalesce"):
            option = "lock_unique" if options.unique else 'lock_on_conflict="coalesce"'
            _reject(task, f"{option} must be told which calls are the same: {remedy}")
        if vars(defaults)["lock_key"] != "*" and options.limits.done_for:
            _reject(task, f"lock_done_for must be told which calls are the same: {remedy}")
    decided = "lock_on_conflict" in chosen or options.unique or options.limits.debounce or options.limits.done_for
    if options.on_conflict == "drop" and not decided and (shares_lock or key.merges_distinct_calls):
        cause = "lock_name shares the lock with other tasks" if shares_lock else "lock_key leaves out an argument"
        remedy = 'set lock_on_conflict to "defer", or to "drop" if you mean it'
        _reject(task, f"{cause}, so distinct work would be dropped: {remedy}")
