"""Reads and checks an app's ``dblock_*`` settings."""

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from celery import Celery
from celery.app.utils import Settings as CelerySettings

from celery_dblock.errors import ConfigurationError
from celery_dblock.util.units import DAY, LONGEST, SECOND, brief, parse_duration, to_float

T = TypeVar("T")

_TABLE_NAME = r"(\w{1,63}\.)?\w{1,63}"
_LONGEST_SHOWN = 500


@dataclass(frozen=True)
class Settings:
    """Each field is a setting without its prefix. Durations are in microseconds."""

    backend: str | None
    backend_options: Mapping[str, Any]
    namespace: str
    table: str
    create_table: bool
    ttl: int
    timeout: int
    on_store_error: str
    max_delay: int
    catchup: str
    wait_in: str
    broker_name: str | None
    heartbeat_file: str | None
    history: int
    """Zero if none is kept."""


def read_settings(app: Celery) -> Settings:
    conf = app.conf
    _reject_unknown(conf)

    def setting(name: str, default: object, parse: Callable[[object], T]) -> T:
        value = conf.get(f"dblock_{name}")
        # URLs and their options may hold passwords, so an error must not show them.
        shown = f"dblock_{name}" if name.startswith(("backend", "broker")) else f"dblock_{name}={brief(value)}"
        return checked(shown, default if value is None else value, parse)

    return Settings(
        backend=os.environ.get("CELERY_DBLOCK_BACKEND") or setting("backend", "", _of_type(str, "a URL")) or None,
        backend_options=setting("backend_options", {}, _of_type(dict, "a dict")),
        namespace=setting("namespace", "", _of_type(str, "text of at most 64 characters", r"[^\n]{0,64}")),
        table=setting("table", "celery_dblock", _of_type(str, "a plain name, or schema.name", _TABLE_NAME)),
        create_table=setting("create_table", True, _of_type(bool, "True or False")),
        ttl=setting("ttl", 60, parse_ttl),
        timeout=setting("timeout", 5, _parse_timeout),
        on_store_error=setting("on_store_error", "defer", parse_on_store_error),
        max_delay=min(setting("max_delay", 300, parse_duration), _visibility_timeout(conf) // 2),
        catchup=setting("catchup", "latest", parse_catchup),
        wait_in=setting("wait_in", "auto", one_of("auto", "store", "broker")),
        broker_name=setting("broker_name", "", _of_type(str, "a name, as text")).strip() or None,
        heartbeat_file=setting("heartbeat_file", "", _parse_path) or None,
        history=setting("history", True, _parse_history),
    )


def longest_countdown(app: Celery, max_delay: int) -> int:
    """Shorten ``dblock_max_delay`` for a broker whose queues have a timeout of their own, which is short by default.

    kombu sets that of SQS only on a queue that it creates, so its option proves nothing.
    """
    url, options = str(app.conf.broker_write_url).lower(), app.conf.broker_transport_options or {}
    if url.startswith("azureservicebus"):
        return min(max_delay, round(min(to_float(options.get("peek_lock_seconds", 60)), 300) * SECOND) // 2)
    return min(max_delay, 15 * SECOND) if url.startswith(("sqs", "azurestoragequeues")) else max_delay


def checked(shown: str, value: object, parse: Callable[[object], T]) -> T:
    """Parse a value. If that raises a ValueError, raise a `ConfigurationError` that starts with `shown` instead."""
    try:
        return parse(value)
    except ValueError as error:
        shown = shown if len(shown) <= _LONGEST_SHOWN else f"{shown[:_LONGEST_SHOWN]}..."
        raise ConfigurationError(f"{shown} is not valid: {error}") from None


def one_of(*choices: T) -> Callable[[object], T]:
    def parse(value: object) -> T:
        spelled = value.strip().lower() if isinstance(value, str) else value
        for choice in choices:
            if type(spelled) is type(choice) and spelled == choice:
                return choice
        raise ValueError(f"give one of {', '.join(map(repr, choices))}")

    return parse


def suggestion(name: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}"


def parse_ttl(value: object) -> int:
    return parse_duration(value, least=SECOND)


parse_on_store_error = one_of("defer", "run", "fail")
parse_catchup = one_of("latest", "all", "none")


def _parse_timeout(value: object) -> int:
    # Sockets and database drivers count a timeout's milliseconds in 31 bits.
    if (timeout := parse_duration(value)) > 24 * DAY:
        raise ValueError("give at most 24 days")
    return timeout


def _parse_history(value: object) -> int:
    spelled = value.strip().lower() if isinstance(value, str) else value
    if spelled is True or spelled == "true":
        return 3 * DAY
    try:
        return 0 if spelled in (False, "false", "0") else parse_duration(value, least=SECOND)
    except ValueError as error:
        raise ValueError(f"{error}, or False for no history") from None


def _parse_path(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise ValueError("give the path of a file")
    return os.path.expanduser(str(value))


def _parse_visibility_timeout(value: object) -> int:
    """This is kombu's option, so it takes only seconds. People give it a very large number to mean never."""
    if not 0 < (seconds := to_float(value)) < math.inf:
        raise ValueError("give a number of seconds above zero")
    return round(min(seconds * SECOND, LONGEST))


def _of_type(kind: type[T], wanted: str, pattern: str | None = None) -> Callable[[object], T]:
    def parse(value: object) -> T:
        if not isinstance(value, kind) or (pattern and not re.fullmatch(pattern, str(value))):
            raise ValueError(f"give {wanted}")
        return value

    return parse


def _reject_unknown(conf: CelerySettings) -> None:
    known = [f"dblock_{field.name}" for field in fields(Settings)]
    prefix = (conf.prefix or "").lower()
    for key in conf:
        name = str(key).lower().removeprefix(prefix)
        if name.startswith("dblock_") and name not in known:
            raise ConfigurationError(f"There is no setting {key}: {suggestion(name, known)}")


def _visibility_timeout(conf: CelerySettings) -> int:
    """Return how long a worker may keep a message before the broker delivers it again."""
    seconds = (conf.broker_transport_options or {}).get("visibility_timeout")
    # Half an hour is the default of SQS, and of RabbitMQ's consumer timeout. Redis has an hour.
    default = 3600 if str(conf.broker_write_url).startswith(("redis", "sentinel", "valkey")) else 1800
    shown = f"visibility_timeout={brief(seconds)} in broker_transport_options"
    return checked(shown, seconds or default, _parse_visibility_timeout)
