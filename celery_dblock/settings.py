"""The ``dblock_*`` settings of one app, checked."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from celery import Celery

from celery_dblock.errors import ConfigurationError
from celery_dblock.util.units import SECOND, parse_duration

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    """Durations are in microseconds."""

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


def read_settings(app: Celery) -> Settings:
    conf = app.conf
    _reject_unknown(conf)

    def setting(name: str, default: object, parse: Callable[[Any], T]) -> T:
        value = conf.get(f"dblock_{name}")
        # The first two may hold passwords.
        shown = f"dblock_{name}" if name.startswith("backend") else f"dblock_{name}={value!r}"
        return checked(shown, default if value is None else value, parse)

    return Settings(
        backend=os.environ.get("CELERY_DBLOCK_BACKEND") or setting("backend", "", _of_type(str, "a URL")) or None,
        backend_options=setting("backend_options", {}, _of_type(dict, "a dict")),
        namespace=setting("namespace", "", _matching(r"[^\n]{0,64}", "text of at most 64 characters")),
        table=setting("table", "celery_dblock", _matching(r"(\w{1,63}\.)?\w{1,63}", "a plain name, or schema.name")),
        create_table=setting("create_table", True, _of_type(bool, "True or False")),
        ttl=setting("ttl", 60, parse_ttl),
        timeout=setting("timeout", 5, parse_duration),
        on_store_error=setting("on_store_error", "defer", parse_on_store_error),
        max_delay=min(setting("max_delay", 300, parse_duration), _visibility_timeout(conf) // 2),
        catchup=setting("catchup", "latest", parse_catchup),
    )


def checked(shown: str, value: object, parse: Callable[[Any], T]) -> T:
    """Parse a value, and turn the parser's remedy into an error that names what is wrong."""
    try:
        return parse(value)
    except ValueError as error:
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


def _of_type(kind: type[T], wanted: str) -> Callable[[object], T]:
    def parse(value: object) -> T:
        if not isinstance(value, kind):
            raise ValueError(f"give {wanted}")
        return value

    return parse


def _matching(pattern: str, wanted: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value):
            raise ValueError(f"give {wanted}")
        return value

    return parse


def _reject_unknown(conf: Any) -> None:
    known = [f"dblock_{field.name}" for field in fields(Settings)]
    prefix = (conf.prefix or "").lower()
    for key in conf:
        name = str(key).lower().removeprefix(prefix)
        if name.startswith("dblock_") and name not in known:
            raise ConfigurationError(f"There is no setting {key}: {suggestion(name, known)}")


def _visibility_timeout(conf: Any) -> int:
    """How long the broker lets a worker keep a message before it takes it back."""
    seconds = (conf.broker_transport_options or {}).get("visibility_timeout")
    # Half an hour is the default of SQS, and of RabbitMQ's consumer timeout. Redis has an hour.
    default = 3600 if str(conf.broker_write_url).startswith(("redis", "sentinel", "valkey")) else 1800
    return round(float(seconds or default) * SECOND)
