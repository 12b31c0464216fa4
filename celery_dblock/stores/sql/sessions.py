"""SQLAlchemy connections that give up at a deadline and are safe across a fork, with each driver."""

import contextlib
import socket
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from celery_dblock.stores.deadlines import call_blocking_with_deadline, call_with_deadline
from celery_dblock.util.sql_errors import is_contention
from celery_dblock.util.threads import native, register_at_fork, watchdog

T = TypeVar("T")


class Batch(NamedTuple):
    """One or more statements in the driver's own SQL, for one round trip. Of several, the last but one writes.

    SQLAlchemy would read only the first result, and takes longer over a long statement than the server does.
    """

    text: str
    positions: Sequence[str] = ()
    """The names of the values, for a driver that takes them by position."""


Statement = sa.Executable | Batch | str
"""Text goes to the driver as it is, with its values by position."""

Values = Mapping[str, Any] | tuple[Any, ...]

Answer = tuple[Sequence[Any], int]
"""A statement's rows, and the number of rows that it changed."""

# These drivers wait inside C code, where gevent cannot switch to another greenlet.
_BLOCKING_DRIVERS = ("mysqldb", "psycopg2", "psycopg2cffi", "mariadbconnector", "pyodbc")


def call_driver(dialect: sa.Dialect, deadline: float, work: Callable[[], T]) -> T:
    call = call_blocking_with_deadline if dialect.driver in _BLOCKING_DRIVERS else call_with_deadline
    return call(deadline, work)


class Session:
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self.translates_schemas = bool(connection.get_execution_options().get("schema_translate_map"))
        """If so, a `Batch` would name another table than other statements do."""

    def execute(self, statement: Statement, values: Values, deadline: float) -> Answer:
        if isinstance(statement, Batch):
            return self._execute_batch(statement, values)
        run: Any = self._connection.exec_driver_sql if isinstance(statement, str) else self._connection.execute
        result = run(statement, values)
        return (result.all(), 0) if result.returns_rows else ((), result.rowcount)

    def _execute_batch(self, batch: Batch, values: Any) -> Answer:
        dialect = self._connection.dialect
        driver_error = dialect.loaded_dbapi.Error
        try:
            with contextlib.closing(self._connection.connection.cursor()) as cursor:
                cursor.execute(batch.text, [values[name] for name in batch.positions] if batch.positions else values)
                written = cursor.rowcount
                for _ in range(batch.text.count(";")):
                    written = cursor.rowcount
                    cursor.nextset()
                return cursor.fetchall() if cursor.description else (), written
        except driver_error as error:
            raise DBAPIError.instance(None, None, error, driver_error, dialect=dialect) from None

    def close(self) -> None:
        with contextlib.suppress(SQLAlchemyError, OSError):
            self._connection.close()


def open_session(engine: sa.Engine) -> Session:
    """Connect, and choose the way to keep to deadlines that this driver allows."""
    if engine.dialect.name == "sqlite":
        return FileSession(engine)
    connection = engine.connect()
    driver: Any = connection.connection.dbapi_connection
    # PyMySQL has no public way to its socket. It can be given one, but then takes a Unix socket for an insecure link.
    owner = getattr(driver, "_sock", None) if engine.dialect.driver == "pymysql" else driver
    if owner is not None and hasattr(owner, "fileno"):
        return SocketSession(connection, owner.fileno())
    return ThreadSession(connection)


class SocketSession(Session):
    """A watchdog shuts the socket at the deadline, since no driver takes a timeout for just one statement."""

    def __init__(self, connection: sa.Connection, descriptor: int) -> None:
        super().__init__(connection)
        # The driver may close its socket at any time, and the number may then be reused. So this keeps a copy, as a
        # bare number: making a socket object of it could switch the driver's socket to non-blocking.
        self._descriptor = socket.dup(descriptor)
        self._close_descriptor = weakref.finalize(self, socket.close, self._descriptor)

    def execute(self, statement: Statement, values: Values, deadline: float) -> Answer:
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
        self._close_descriptor()

    def _cut(self) -> None:
        # Only one of this and `close` gets the descriptor, so neither can use a number that the other has freed.
        if self._close_descriptor.detach():
            with contextlib.suppress(OSError), native("socket", "socket")(fileno=self._descriptor) as copy:
                copy.shutdown(socket.SHUT_RDWR)


class ThreadSession(Session):
    """For a driver that does not show its socket, such as pg8000. Each statement runs on a thread of its own."""

    _running = False

    def execute(self, statement: Statement, values: Values, deadline: float) -> Answer:
        if time.monotonic() >= deadline:
            raise TimeoutError("no answer in time")

        def run() -> Answer:
            try:
                return Session.execute(self, statement, values, deadline)
            finally:
                self._running = False

        self._running = True
        return call_driver(self._connection.dialect, deadline, run)

    def close(self) -> None:
        # A statement that hangs still has the connection. When it ends, the garbage collector closes that.
        if not self._running:
            # Some drivers ask the server something as they close, so do not wait.
            with contextlib.suppress(TimeoutError):
                call_driver(self._connection.dialect, 0, super().close)


class FileSession(Session):
    """SQLite keeps its file locks in process memory, so no connection may be open when the process forks."""

    mutex = native("_thread", "RLock")()
    instances: ClassVar["weakref.WeakSet[FileSession]"] = weakref.WeakSet()

    def __init__(self, engine: sa.Engine) -> None:
        with self.mutex:
            super().__init__(engine.connect())
            self._engine = engine
            self.instances.add(self)
            # If another process is switching to WAL too, this fails at once, whatever the busy timeout.
            with contextlib.suppress(DBAPIError):
                self._connection.exec_driver_sql("PRAGMA journal_mode=WAL").close()
            self.close()

    def execute(self, statement: Statement, values: Values, deadline: float) -> Answer:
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
