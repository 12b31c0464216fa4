"""Reads Redis URLs in the forms that Celery accepts. redis-py's own parser rejects several of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from celery.utils.imports import symbol_by_name
from redis.connection import URL_QUERY_ARGUMENT_PARSERS

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.urls import redact, split_list

# These options tune redis-py's pool and retries, which the store does not use.
_NOT_USED = ("max_connections", "retry_on_timeout", "health_check_interval", "timeout")
# A broker's URL may have these. They are for kombu, which does not pass them to redis-py either.
_FOR_KOMBU = ("connect_timeout", "heartbeat", "insist", "login_method")


@dataclass(frozen=True)
class Target:
    kind: str
    """One of "server", "sentinel" and "cluster"."""
    hosts: list[tuple[str, int]]
    """Empty for a Unix socket."""
    tls: bool
    arguments: dict[str, Any]
    master_name: str | None
    sentinel_arguments: dict[str, Any]
    min_other_sentinels: int

    @property
    def server(self) -> object:
        """This is equal for two URLs of one server, whatever their logins and databases."""
        hosts = {("localhost" if host in ("127.0.0.1", "::1") else host, port) for host, port in self.hosts}
        return hosts, self.arguments.get("path"), self.master_name


def parse_redis_url(url: str, options: Mapping[str, Any]) -> Target:
    try:
        return _parse(url, options)
    except ValueError:
        # The parser's own message may quote part of the password.
        raise ConfigurationError(
            f"{redact(url)} is not a valid URL: the port and the database must be numbers, "
            "and any of @ : / ? # ; in the password must be percent-encoded"
        ) from None


def _parse(url: str, options: Mapping[str, Any]) -> Target:
    parts = [urlsplit(part) for part in split_list(url)]
    first = parts[0]
    if "@" in first.path + first.query + first.fragment and first.netloc and "@" not in first.netloc:
        raise ValueError
    arguments: dict[str, Any] = {}
    for name, text in (pair for part in parts for pair in parse_qsl(part.query)):
        parse: Any = URL_QUERY_ARGUMENT_PARSERS.get(name, str)
        try:
            arguments[name] = parse(text)
        except ValueError:
            raise ConfigurationError(f"The parameter {name} of {redact(url)} is not valid: give a number") from None
    arguments |= options
    arguments |= {name: unquote(text) for name in ("username", "password") if (text := getattr(first, name))}

    kind = next((kind for kind in ("sentinel", "cluster") if kind in first.scheme), "server")
    database = arguments.pop("virtual_host", None)
    if first.scheme.endswith(("socket", "unix")):
        hosts, arguments["path"] = [], unquote(first.path)
    else:
        hosts = [(part.hostname or "localhost", part.port or (26379 if kind == "sentinel" else 6379)) for part in parts]
        database = next((part.path.strip("/") for part in parts if part.path.strip("/")), database)
    if kind != "cluster":
        arguments["db"] = int(str(database or arguments.get("db", 0)).strip("/") or 0)
    if kind == "server" and len(hosts) > 1:
        raise ConfigurationError("Separate Redis servers cannot share locks: set dblock_backend to one of them")
    if kind == "sentinel" and not arguments.get("master_name"):
        raise ConfigurationError('A Sentinel store needs dblock_backend_options = {"master_name": ...}')

    if isinstance(required := arguments.get("ssl_cert_reqs"), str):
        arguments["ssl_cert_reqs"] = required.lower().removeprefix("cert_")
    if provider := arguments.get("credential_provider"):
        arguments["credential_provider"] = _load_provider(provider) if isinstance(provider, str) else provider
        # redis-py refuses to have both, and Celery lets the provider win.
        arguments.pop("username", None)
        arguments.pop("password", None)
    for name in (*_NOT_USED, *_FOR_KOMBU):
        arguments.pop(name, None)
    tls = arguments.pop("ssl", False) or first.scheme.startswith(("rediss", "valkeys"))
    return Target(
        kind=kind,
        hosts=hosts,
        tls=bool(tls) or any(name.startswith("ssl_") for name in arguments),
        master_name=arguments.pop("master_name", None),
        sentinel_arguments=dict(arguments.pop("sentinel_kwargs", None) or {}),
        min_other_sentinels=int(arguments.pop("min_other_sentinels", 0)),
        arguments=arguments,
    )


def _load_provider(name: str) -> object:
    try:
        return symbol_by_name(name)()
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise ConfigurationError(
            f"The credential_provider {name} cannot be loaded: {error}. Name a class that takes no arguments"
        ) from None
