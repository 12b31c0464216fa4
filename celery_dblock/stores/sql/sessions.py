"""SQLAlchemy connections that give up at a deadline and are safe across a fork, with each driver."""

import contextlib
import importlib.util
import math
import os
import socket
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, NoSuchModuleError, SQLAlchemyError

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.urls import redact
from celery_dblock.util.sql_errors import is_contention
from celery_dblock.util.threads import native, register_at_fork, watchdog

Answer = tuple[Sequence[Any], int]
"""A statement's rows, and the number of rows that it changed."""

# The drivers to try for a URL that names none, best first. Each has its name in SQLAlchemy, and its module.
_MYSQL_DRIVERS = {"pymysql": "pymysql", "mysqldb": "MySQLdb"}
_DRIVERS = {
    "mysql": _MYSQL_DRIVERS,
    "mariadb": _MYSQL_DRIVERS,
    "postgresql": {"psycopg": "psycopg", "psycopg2": "psycopg2"},
    "sqlite": {"pysqlite": "sqlite3"},
}


class Session:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine
        self._connection = engine.connect()

    def execute(self, statement: sa.Executable, values: Mapping[str, Any], deadline: float) -> Answer:
        result = self._connection.execute(statement, values)
        return (result.all(), 0) if result.returns_rows else ((), result.rowcount)

    def close(self) -> None:
        with contextlib.suppress(SQLAlchemyError, OSError):
            self._connection.close()


class ServerSession(Session):
    """A watchdog shuts the socket at the deadline, since no driver takes a timeout for just one statement."""

    def __init__(self, engine: sa.Engine) -> None:
        super().__init__(engine)
        driver: Any = self._connection.connection.dbapi_connection
        # PyMySQL alone has no public way to its socket.
        owner = getattr(driver, "_sock", driver)
        self._socket = _duplicate(owner.fileno()) if hasattr(owner, "fileno") else None

    def execute(self, statement: sa.Executable, values: Mapping[str, Any], deadline: float) -> Answer:
        if time.monotonic() >= deadline:
            raise TimeoutError("no answer in time")
        watchdog.schedule(self._cut, deadline)
        try:
            return super().execute(statement, values, deadline)
        except DBAPIError:
            if time.monotonic() >= deadline:
                raise TimeoutError("no answer in time") from None
            raise
        finally:
            watchdog.cancel(self._cut)

    def close(self) -> None:
        super().close()
        if self._socket is not None:
            self._socket.close()

    def _cut(self) -> None:
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)


def _duplicate(descriptor: int) -> Any:
    """Copy the driver's socket, because the driver may close it at any time, and its number may then be reused."""
    blocking = os.get_blocking(descriptor)
    duplicate = native("socket", "socket")(fileno=os.dup(descriptor))
    # The copy shares this flag with the original, and socket.setdefaulttimeout() may just have changed it.
    os.set_blocking(descriptor, blocking)
    return duplicate


class FileSession(Session):
    """SQLite keeps its file locks in process memory, so no connection may be open when the process forks."""

    mutex = native("_thread", "RLock")()
    instances: ClassVar["weakref.WeakSet[FileSession]"] = weakref.WeakSet()

    def __init__(self, engine: sa.Engine) -> None:
        with self.mutex:
            super().__init__(engine)
            self.instances.add(self)
            # If another process is switching to WAL too, this fails at once, whatever the busy timeout.
            with contextlib.suppress(DBAPIError):
                self._connection.exec_driver_sql("PRAGMA journal_mode=WAL").close()
            self.close()

    def execute(self, statement: sa.Executable, values: Mapping[str, Any], deadline: float) -> Answer:
        while True:
            with self.mutex:
                if self._connection.closed:
                    self._connection = self._engine.connect()
                try:
                    self._skip_disk_syncs()
                    return super().execute(statement, values, deadline)
                except DBAPIError as error:
                    if not is_contention(error) or time.monotonic() >= deadline:
                        raise
            time.sleep(0.001)

    def _skip_disk_syncs(self) -> None:
        # In WAL mode, only a crash of the host can then lose a write, and that ends every holder too.
        if not self._connection.info.get("skips_syncs"):
            self._connection.exec_driver_sql("PRAGMA synchronous=NORMAL")
            self._connection.info["skips_syncs"] = True

    def close(self) -> None:
        with self.mutex:
            super().close()

    @classmethod
    def before_fork(cls) -> None:
        cls.mutex.acquire()
        for session in cls.instances:
            session.close()


register_at_fork(before=FileSession.before_fork)
register_at_fork(after_in_parent=FileSession.mutex.release, after_in_child=FileSession.mutex.release)


class SessionFactory:
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self._url = _with_driver(url)
        self._options = {name: options[name] for name in options if not name.startswith(("pool", "max_overflow"))}
        self._options |= {"isolation_level": "AUTOCOMMIT", "skip_autocommit_rollback": True, "poolclass": sa.NullPool}
        self._options["connect_args"] = _connect_args(self._url, timeout) | dict(options.get("connect_args", {}))
        if self._url.get_backend_name() == "sqlite":
            # SQLite's own wait knows no deadline, and would hold up every thread. `FileSession` does the waiting.
            self._options["connect_args"]["timeout"] = 0.01
        try:
            self.dialect = self._engine().dialect
        except (ImportError, NoSuchModuleError):
            remedy = 'pip install "celery-dblock[postgres]", or ' if self._url.drivername.startswith("postgres") else ""
            raise ConfigurationError(
                f"The driver {self._url.drivername} is not installed: {remedy}name one that is in dblock_backend"
            ) from None
        except TypeError as error:
            raise ConfigurationError(f"dblock_backend_options is not valid: {error}") from None
        if self.dialect.is_async:
            raise ConfigurationError(f"The driver {self._url.drivername} needs asyncio: name another in dblock_backend")
        self._kind: Callable[[sa.Engine], Session] = FileSession if self.dialect.name == "sqlite" else ServerSession

    def open(self) -> Session:
        # Each session has its own engine, so that none inherits a pool, or waits on another's hung first connection.
        return self._kind(self._engine())

    def _engine(self) -> sa.Engine:
        return sa.create_engine(self._url, **self._options)


def _with_driver(text: str) -> sa.URL:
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


def _connect_args(url: sa.URL, timeout: float) -> dict[str, Any]:
    """Set the driver's own timeouts, which end an attempt to connect that the store has stopped waiting for."""
    seconds = math.ceil(timeout)
    mysql = {"connect_timeout": seconds, "read_timeout": seconds, "write_timeout": seconds}
    by_driver: dict[str, dict[str, Any]] = {
        "pymysql": mysql,
        "mysqldb": mysql,
        # PgBouncer in transaction mode loses prepared statements.
        "psycopg": {"connect_timeout": seconds, "prepare_threshold": None},
        "psycopg2": {"connect_timeout": seconds},
        "pysqlite": {"check_same_thread": False},
    }
    return by_driver.get(url.get_driver_name(), {})
