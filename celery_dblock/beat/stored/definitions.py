"""What a user says of a stored entry. It is checked in full before anything is written."""

import inspect
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from celery import Celery, Task, schedules
from celery.beat import ScheduleEntry

from celery_dblock.beat.entries import Entry, with_options, zone_in
from celery_dblock.beat.slots import Interval, zone_of
from celery_dblock.beat.stored import schedules as stored_schedules
from celery_dblock.errors import ConfigurationError
from celery_dblock.settings import checked
from celery_dblock.util.text import to_bytes
from celery_dblock.util.times import parse_zone
from celery_dblock.util.units import brief

LONGEST_NAME = 200
LARGEST = 64 * 1024
"""Both are in bytes."""

_DEEPEST = 50
_OPTION_TYPES: dict[Any, tuple[str, str]] = {
    str: ("text", "queue exchange routing_key serializer compression task_id shadow"),
    int | float: ("a number", "countdown priority time_limit soft_time_limit"),
    dict: ("a dict", "headers retry_policy"),
}


class Definition(NamedTuple):
    task: str
    schedule: stored_schedules.Stored
    timezone: str
    args: list[Any]
    kwargs: dict[str, Any]
    options: dict[str, Any]

    def is_same_as(self, other: "Definition") -> bool:
        """Python takes 1 and True for equal, which a task may not."""
        return json.dumps(self, sort_keys=True) == json.dumps(other, sort_keys=True)


def parse_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip():
        raise ValueError("give text that is not empty" if isinstance(name, str) else "give it as text")
    if len(to_bytes(name[: LONGEST_NAME + 1])) > LONGEST_NAME:
        raise ValueError(f"give at most {LONGEST_NAME} bytes")
    if re.search("[\0\ud800-\udfff]", name):
        raise ValueError("give text without a NUL or a lone surrogate")
    return name


def define(
    app: Celery, name: str, task: Any, schedule: object, args: Any, kwargs: Any, options: Any, timezone: object
) -> Definition:
    """Check the arguments of `Schedules.save`. No error shows the task's arguments, which may be secret."""
    try:
        args, kwargs, options = _parse_json(() if args is None else args, _or_empty(kwargs), _or_empty(options))
        when, zone = parse_when(app, schedule, timezone, options)
        options.pop("dblock_timezone", None)
        task_name = _parse_task(app, task, args, kwargs)
        _check_options(options)
        if with_options(Entry(name, ScheduleEntry(options=options, app=app), Interval(1)), "latest").every_replica:
            raise ValueError("dblock_every_replica is for entries that need no store: put this one in beat_schedule")
        definition = Definition(task_name, when, zone, args, kwargs, options)
        if (size := len(to_bytes(json.dumps(definition, ensure_ascii=False)))) > LARGEST:
            raise ValueError(f"it has {size:,} bytes of JSON, and the most is {LARGEST:,}: pass an id instead of data")
    except (ConfigurationError, ValueError) as error:
        raise ConfigurationError(f"Entry {name} is not saved: {error}") from None
    return definition


def parse_when(
    app: Celery, schedule: object, timezone: object, options: Mapping[str, Any]
) -> tuple[stored_schedules.Stored, str]:
    """Return a schedule as it is stored, and the name of its zone."""
    zone, is_given = _parse_zone(app, schedule, timezone, options)
    shown = f"the schedule {brief(schedule)}"
    return checked(shown, schedule, lambda each: stored_schedules.parse(each, zone, is_given)), zone.key


def _parse_task(app: Celery, task: Any, args: list[Any], kwargs: dict[str, Any]) -> str:
    if not isinstance(task, str | Task):
        raise ValueError(f"the task is {_kind_of(task)}: give a task or its name, and its arguments as args and kwargs")
    name = checked(f"the task {brief(task)}", task if isinstance(task, str) else task.name, parse_name).strip()
    # Reading the tasks of an app that is not finalized would finalize it.
    if (known := app.tasks.get(name) if app.finalized else None) and known.typing:  # type: ignore[attr-defined]
        try:
            inspect.signature(known.run, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as error:
            raise ValueError(f"the arguments do not fit the task {name}: {error}") from None
    return name


def _check_options(options: Mapping[str, Any]) -> None:
    """Beats could never send an entry that has one of these wrong."""
    if reserved := options.keys() & {"name", "args", "kwargs", "producer", "connection"}:
        raise ValueError(f"{min(reserved)} is not an option: leave it out of options")
    for kind, (wanted, names) in _OPTION_TYPES.items():
        for name in names.split():
            if options.get(name) is not None and not isinstance(options[name], kind):
                raise ValueError(f"the option {name} is {_kind_of(options[name])}: give {wanted}")


def _parse_zone(app: Celery, schedule: object, timezone: object, options: Mapping[str, Any]) -> tuple[Any, bool]:
    """The zone is fixed when an entry is saved, so that all replicas agree on its slots whatever their settings."""
    given = None if timezone is None else checked(f"timezone={brief(timezone)}", timezone, parse_zone)
    option = zone_in(options)
    if given and option and given != option:
        raise ValueError(f"its timezone is {given}, but its option dblock_timezone is {option}: give only one")
    if given or option:
        return given or option, True
    own = zone_of(schedule, app.timezone) if isinstance(schedule, schedules.BaseSchedule) else app.timezone
    return checked("the app's timezone, which is the default,", own, parse_zone), False


def _parse_json(args: object, kwargs: object, options: object) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    if not isinstance(args, list | tuple):
        raise ValueError(f"args is {_kind_of(args)}: give a list, such as [42]")
    for label, value in {"kwargs": kwargs, "options": options}.items():
        if not isinstance(value, Mapping):
            raise ValueError(f'{label} is {_kind_of(value)}: give a dict, such as {{"name": "value"}}')
    budget = [LARGEST]
    return _plain(args, "args", budget), _plain(kwargs, "kwargs", budget), _plain(options, "options", budget)


def _plain(value: object, path: str, budget: list[int], depth: int = 0) -> Any:
    """Copy a value that JSON keeps as it is. `budget` counts its size down, so that a huge one fails quickly."""
    budget[0] -= 1 + (len(value) if isinstance(value, str) else 0)
    if budget[0] < 0 or depth > _DEEPEST:
        raise ValueError(
            f"it has over {LARGEST:,} bytes of JSON, or over {_DEEPEST} levels: pass an id instead of data"
        )
    if isinstance(value, list | tuple):
        return [_plain(each, f"{path}[{index}]", budget, depth + 1) for index, each in enumerate(value)]
    if isinstance(value, Mapping):
        if not all(isinstance(key, str) for key in value):
            raise ValueError(f"{path} is not JSON, whose keys are text: convert them")
        return {key: _plain(each, f"{path}[{brief(key)}]", budget, depth + 1) for key, each in value.items()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    what = "not a finite number" if isinstance(value, float) else _kind_of(value)
    raise ValueError(f"{path} is {what}, which is not JSON: convert it to text or a number")


def _or_empty(mapping: object) -> object:
    return {} if mapping is None else mapping


def _kind_of(value: object) -> str:
    return f"of the type {type(value).__name__}"
