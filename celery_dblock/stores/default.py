"""Chooses the store for an app without ``dblock_backend``: its broker or result backend, with the same options."""

import os
from collections.abc import Mapping
from typing import Any

from celery import Celery

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.urls import kind_of, plain

_REDIS_TRANSPORT_OPTIONS = ("master_name", "sentinel_kwargs", "min_other_sentinels", "global_keyprefix", "client_name")


def default_store(app: Celery) -> tuple[str, dict[str, Any]]:
    """Return the store's URL and options."""
    conf = app.conf
    broker, results = _text(conf.broker_write_url), _text(conf.result_backend)
    if conf.task_always_eager or broker.startswith("memory://"):
        return "memory://", {}
    transport = conf.broker_transport_options or {}
    if kind_of(broker) == "redis":
        login = {"username": conf.broker_user, "password": conf.broker_password}
        login["credential_provider"] = conf.get("broker_credential_provider")
        return broker, _redis_options(transport, conf.broker_use_ssl, login)
    if kind_of(broker) == "sql":
        return broker, {name: value for name, value in transport.items() if name == "connect_args"}
    if kind_of(results) == "redis":
        login = {"username": conf.redis_username, "password": conf.redis_password}
        login["credential_provider"] = conf.get("redis_backend_credential_provider")
        if results.endswith("://"):
            results += f"{conf.redis_host or 'localhost'}:{conf.redis_port or 6379}/{conf.redis_db or 0}"
        return results, _redis_options(conf.result_backend_transport_options or {}, conf.redis_backend_use_ssl, login)
    if kind_of(results) == "sql" and not plain(results).startswith("sqlite"):
        return results, dict(conf.database_engine_options or {})
    if broker.startswith("filesystem://"):
        # A sender's data_folder_out is a worker's data_folder_in, so only the folder above is the same for both.
        folder = os.path.dirname(os.path.abspath(transport.get("data_folder_out", "data_out")))
        return f"sqlite:///{os.path.join(folder, 'celery-dblock.sqlite')}", {}
    raise ConfigurationError(
        "celery-dblock has no store: neither the broker nor the result backend is Redis or a SQL server. "
        "Set dblock_backend to the URL of a MySQL, PostgreSQL or Redis that all workers can reach"
    )


def _text(url: object) -> str:
    return ";".join(url) if isinstance(url, list | tuple) else url if isinstance(url, str) else ""


def _redis_options(transport: Mapping[str, Any], tls: object, login: dict[str, Any]) -> dict[str, Any]:
    options = {name: transport[name] for name in _REDIS_TRANSPORT_OPTIONS if name in transport}
    if isinstance(tls, Mapping) and tls:
        options |= {"ssl": True, **tls}
    return options | {name: value for name, value in login.items() if value}
