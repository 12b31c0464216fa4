"""Chooses the store for an app without ``dblock_backend``: its broker or result backend, with the same options."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from celery import Celery
from celery.app.utils import Settings as CelerySettings
from celery.utils.imports import symbol_by_name

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.urls import kind_of, plain, split_list

_REDIS_TRANSPORT_OPTIONS = ("master_name", "sentinel_kwargs", "min_other_sentinels", "global_keyprefix", "client_name")
# Of the options that kombu gives to `create_engine`, these say how to connect.
_SQL_TRANSPORT_OPTIONS = ("connect_args", "creator", "module", "plugins")

_ADDRESS = re.compile(r"(?P<start>\w+://(?:[^/?#]*@)?)(?P<host>\[.*?\]|[^:/?#]*)(?P<port>:\d+)?(?P<end>[/?].*)?")


class Choice(NamedTuple):
    url: str
    options: dict[str, Any]
    engine_callback: Callable[[Any], object] | None = None
    """Is called with each SQLAlchemy engine before it connects."""


def default_store(app: Celery, own_options: Mapping[str, Any]) -> Choice:
    """Choose the store. `own_options` is ``dblock_backend_options``, which the caller lays over the result."""
    conf = app.conf
    broker, results = _text(conf.broker_write_url), _text(conf.result_backend)
    if conf.task_always_eager or broker.startswith("memory://"):
        return Choice("memory://", {})
    transport = conf.broker_transport_options or {}
    if kind_of(broker) == "redis":
        return _redis_broker(conf, broker, own_options)
    if kind_of(broker) == "sql":
        return Choice(broker, {name: transport[name] for name in _SQL_TRANSPORT_OPTIONS if name in transport})
    if choice := _result_backend(conf, results):
        return choice
    if broker.startswith("filesystem://"):
        # A sender's data_folder_out is a worker's data_folder_in, so only the folder above is the same for both.
        folder = os.path.dirname(os.path.abspath(transport.get("data_folder_out", "data_out")))
        return Choice(f"sqlite:///{os.path.join(folder, 'celery-dblock.sqlite')}", {})
    # Celery also takes a result backend's bare name, with the address in other settings.
    by_name = {"redis": "redis://", "db": _text(conf.database_url), "database": _text(conf.database_url)}
    if choice := _result_backend(conf, by_name.get(results, "")):
        return choice
    raise ConfigurationError(
        "celery-dblock has no store: neither the broker nor the result backend has the URL of Redis or a SQL server. "
        "Set dblock_backend to the URL of a MySQL, PostgreSQL or Redis that all workers can reach"
    )


def broker_as_store(app: Celery) -> tuple[str, dict[str, Any]] | None:
    """Return the URL and the options of the app's broker, if that is Redis."""
    broker = _text(app.conf.broker_write_url)
    return _redis_broker(app.conf, broker, {})[:2] if kind_of(broker) == "redis" else None


def _redis_broker(conf: CelerySettings, url: str, own_options: Mapping[str, Any]) -> Choice:
    settings = {"credential_provider": conf.get("broker_credential_provider")}
    if not url.startswith("redis+socket"):
        settings |= {"username": conf.broker_user, "password": conf.broker_password}
    # kombu ignores broker_use_ssl if the URL has any TLS parameter.
    tls_in_url = any(name.startswith("ssl_") for name in _parameters(url))
    tls = None if tls_in_url else conf.broker_use_ssl
    if url.startswith("rediss://") and not (tls or tls_in_url or any(name.startswith("ssl_") for name in own_options)):
        # With no TLS setting at all, kombu accepts any certificate, and logs a warning about that.
        tls = {"ssl_cert_reqs": "none", "ssl_check_hostname": False}
    if len(split_list(url)) == 1:
        url = _completed(url, None, conf.broker_port)
    return _redis(url, conf.broker_transport_options or {}, tls, settings)


def _result_backend(conf: CelerySettings, url: str) -> Choice | None:
    if kind_of(url) == "redis":
        settings = {
            "username": conf.redis_username,
            "password": conf.redis_password,
            "credential_provider": conf.get("redis_backend_credential_provider"),
        }
        if url.endswith("://"):
            url += f"{conf.redis_host or 'localhost'}:{conf.redis_port or 6379}/{conf.redis_db or 0}"
        url = ";".join(_completed(part, conf.redis_host, conf.redis_port) for part in split_list(url))
        return _redis(url, conf.result_backend_transport_options or {}, conf.redis_backend_use_ssl, settings)
    if kind_of(url) == "sql" and not plain(url).startswith("sqlite"):
        callback = symbol_by_name(conf.get("database_engine_callback"))
        return Choice(url, dict(conf.database_engine_options or {}), callback)
    return None


def _redis(url: str, transport: Mapping[str, Any], tls: object, settings: Mapping[str, Any]) -> Choice:
    inherited = {name: value for name, value in settings.items() if value}
    if isinstance(tls, Mapping) and tls:
        inherited |= {"ssl": True, **tls}
    # As in Celery, the URL's own parameters win over these settings.
    options = {name: value for name, value in inherited.items() if name not in _parameters(url)}
    return Choice(url, options | {name: transport[name] for name in _REDIS_TRANSPORT_OPTIONS if name in transport})


def _completed(url: str, host: str | None, port: object) -> str:
    """Put the host and the port into a URL that has none of its own."""
    parts = _ADDRESS.fullmatch(url)
    if parts is None or url.startswith("socket"):
        return url
    address = (parts["host"] or host or "") + (parts["port"] or (f":{port}" if port else ""))
    return parts["start"] + address + (parts["end"] or "")


def _parameters(url: str) -> list[str]:
    return re.findall(r"[?&](\w+)=[^&]", url)


def _text(url: object) -> str:
    return ";".join(url) if isinstance(url, list | tuple) else url if isinstance(url, str) else ""
