"""Turns a SQL URL and its options into sessions, and explains the settings that a driver refuses."""

import importlib.util
import math
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import ArgumentError, NoSuchModuleError, ProgrammingError, SQLAlchemyError

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.remedies import BAD_ARGUMENT, as_outage, refused_settings
from celery_dblock.stores.sql import mysql
from celery_dblock.stores.sql.sessions import Session, call_driver, open_session
from celery_dblock.stores.urls import redact, secrets_of, split_list

EngineCallback = Callable[[sa.Engine], object]

# The drivers to try for a URL that names none, best first. Each has its name in SQLAlchemy, and its module.
_MYSQL_DRIVERS = {"pymysql": "pymysql", "mysqldb": "MySQLdb"}
_DRIVERS = {
    "mysql": _MYSQL_DRIVERS,
    "mariadb": _MYSQL_DRIVERS,
    "postgresql": {"psycopg": "psycopg", "psycopg2": "psycopg2"},
    "sqlite": {"pysqlite": "sqlite3"},
}


class SessionFactory:
    """Checks the URL and the options at once, as far as that can be done without connecting."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float, callback: EngineCallback | None) -> None:
        self._url = _with_driver(url)
        self._secrets = secrets_of(url, options)
        self._timeout = timeout
        self._callback = callback
        self._options = {name: options[name] for name in options if not name.startswith(("pool", "max_overflow"))}
        self._connect_args = self._options.pop("connect_args", None) or {}
        try:
            self.dialect = self._engine().dialect
        except (ImportError, NoSuchModuleError):
            remedy = 'pip install "celery-dblock[postgres]", or ' if self._url.drivername.startswith("postgres") else ""
            raise ConfigurationError(
                f"The driver {self._url.drivername} is not installed: {remedy}name one that is in dblock_backend"
            ) from None
        except (*BAD_ARGUMENT, ArgumentError, OSError) as error:
            raise self._refused(error) from None
        if self.dialect.is_async:
            raise ConfigurationError(f"The driver {self._url.drivername} needs asyncio: name another in dblock_backend")

    def open(self, deadline: float) -> Session:
        return call_driver(self.dialect, deadline, self._open)

    def _open(self) -> Session:
        try:
            # Each session has its own engine, so that none inherits a pool, or waits on another's hung connection.
            engine = self._engine()
            if self._callback:
                self._callback(engine)
            # The options or the callback may have chosen a level, and then no lock would ever be committed.
            if "isolation_level" in engine.get_execution_options():
                engine.update_execution_options(isolation_level="AUTOCOMMIT")
            return open_session(engine)
        except ProgrammingError as error:
            # This is how psycopg and psycopg2 report a parameter that libpq does not know.
            if "invalid connection option" in str(error.orig):
                raise self._refused(error.orig) from None
            raise
        except (OSError, SQLAlchemyError, ConfigurationError):
            raise
        except BAD_ARGUMENT as error:
            raise self._refused(error) from None
        except Exception as error:
            raise as_outage(error) from None

    def _engine(self) -> sa.Engine:
        url, arguments = self._url, _own_timeouts(self._url, self._timeout) | dict(self._connect_args)
        options = self._options | {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True}
        if url.get_backend_name() == "sqlite":
            # SQLite's own wait knows no deadline, and would hold up every thread. `FileSession` does the waiting.
            arguments["timeout"] = 0.01
        create = mysql.create_engine if url.get_driver_name() in _MYSQL_DRIVERS else sa.create_engine
        return create(url, connect_args=arguments, poolclass=sa.NullPool, **options)

    def _refused(self, error: object) -> Exception:
        names = {*self._url.query, *self._options, *self._connect_args}
        return refused_settings(self._url.drivername, error, names, self._secrets)


def _with_driver(text: str) -> sa.URL:
    if len(split_list(text)) > 1:
        raise ConfigurationError("Separate databases cannot share locks: set dblock_backend to one of them")
    try:
        url = sa.make_url(text)
    except (SQLAlchemyError, ValueError):
        url = None
    if url is None or "@" in (url.host or ""):
        raise ConfigurationError(f"{redact(text)} is not a valid URL: percent-encode any of @ : / ? # in the password")
    dialect, _, driver = url.drivername.partition("+")
    dialect = "postgresql" if dialect == "postgres" else dialect
    if dialect == "sqlite" and url.database in (None, "", ":memory:"):
        raise ConfigurationError(
            "An SQLite store needs a file, as in sqlite:////var/lib/app/locks.db; or use memory://"
        )
    known = _DRIVERS[dialect]
    driver = driver or next((name for name in known if importlib.util.find_spec(known[name])), next(iter(known)))
    return url.set(drivername=f"{dialect}+{driver}")


def _own_timeouts(url: sa.URL, timeout: float) -> dict[str, Any]:
    """Set the driver's own timeouts, which end an attempt to connect that the store has stopped waiting for."""
    seconds = math.ceil(timeout)
    for_mysql = {"connect_timeout": seconds, "read_timeout": seconds, "write_timeout": seconds}
    by_driver: dict[str, dict[str, Any]] = {
        "pymysql": for_mysql,
        "mysqldb": for_mysql,
        # PgBouncer in transaction mode loses prepared statements.
        "psycopg": {"connect_timeout": seconds, "prepare_threshold": None},
        "psycopg2": {"connect_timeout": seconds},
        "pg8000": {"timeout": seconds},
        "mysqlconnector": {"connection_timeout": seconds},
        "pysqlite": {"check_same_thread": False},
    }
    return by_driver.get(url.get_driver_name(), {})
