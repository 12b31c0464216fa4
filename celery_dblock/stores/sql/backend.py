"""MySQL, MariaDB, PostgreSQL and SQLite: each swap is one statement by primary key, in autocommit.

The table has no other index and sees no range writes, because either makes MySQL deadlock.
"""

from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql
from sqlalchemy.exc import DBAPIError, IntegrityError, SQLAlchemyError
from sqlalchemy.schema import CreateTable

from celery_dblock.stores.base import (
    NO_RECORD,
    PAGE,
    PAGE_OF_KEYS,
    Backend,
    Connection,
    Guard,
    GuardFailed,
    Page,
    Reading,
    Record,
)
from celery_dblock.stores.crowding import Crowding, FileLocked, LostRace, SlowAnswer
from celery_dblock.stores.edits import Close, Edit, Edited
from celery_dblock.stores.sql.edits import Form
from celery_dblock.stores.sql.engines import EngineCallback, SessionFactory
from celery_dblock.stores.sql.items import ItemStatements, SqlItems
from celery_dblock.stores.sql.sessions import Answer, Batch, Session, Statement
from celery_dblock.stores.sql.shortcuts import ShortcutStatements
from celery_dblock.stores.urls import redact, secrets_of
from celery_dblock.util.sql_errors import is_contention, is_server_timeout

# Each clock gives microseconds since 1970 in any session time zone, and is safe under statement replication.
_MYSQL_CLOCK = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))"
_CLOCKS = {
    "mysql": _MYSQL_CLOCK,
    "mariadb": _MYSQL_CLOCK,
    "postgresql": "CAST(EXTRACT(EPOCH FROM statement_timestamp()) * 1000000 AS BIGINT)",
    "sqlite": "CAST(ROUND((julianday('now') - 2440587.5) * 86400000) AS INTEGER) * 1000",
}


def _table(qualified_name: str) -> sa.Table:
    schema, _, name = qualified_name.rpartition(".")
    return sa.Table(
        name,
        sa.MetaData(),
        # The name is bytes, because MySQL's collations merge "a", "A" and "a ", and PostgreSQL's text refuses NUL.
        sa.Column("name", sa.LargeBinary().with_variant(sa.VARBINARY(1024), "mysql", "mariadb"), primary_key=True),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("expires", sa.BigInteger, nullable=False),
        sa.Column("body", sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql", "mariadb"), nullable=False),
        schema=schema or None,
    )


class SqlBackend(Backend):
    transient_errors = (SQLAlchemyError,)

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        table: str,
        create_table: bool,
        timeout: float,
        engine_callback: EngineCallback | None = None,
    ) -> None:
        self.label = redact(url)
        self.secrets = secrets_of(url, options)
        self._sessions = SessionFactory(url, options, timeout, engine_callback)
        self._create_table = create_table
        self.table = _table(table)

        columns, param = self.table.c, sa.bindparam
        clock = sa.literal_column(_CLOCKS[self._sessions.dialect.name], sa.BigInteger)
        record = (columns.version, columns.expires, columns.body)
        key = columns.name == param("key")
        unchanged = sa.and_(key, columns.version == param("seen"))
        in_time = clock.between(param("earliest"), param("latest"))
        one_row = sa.select(sa.literal_column("1").label("one")).subquery()
        # The statements are built once, because building one costs as much as running it.
        self.read = sa.select(clock, *record).select_from(one_row.outerjoin(self.table, key))
        other = self.table.alias("guard").c
        self.read_if = self.read.add_columns(
            sa.select(other.version).where(other.name == param("guard")).scalar_subquery()
        )
        new_row = sa.select(*(param(column.name, type_=column.type) for column in columns)).where(in_time)
        # Without this option, SQLAlchemy does not report how many rows an INSERT wrote.
        self.insert = (
            sa.insert(self.table).from_select(list(columns), new_row).execution_options(preserve_rowcount=True)
        )
        self.update = sa.update(self.table).where(unchanged, in_time)
        self.delete = sa.delete(self.table).where(unchanged)
        in_range = (columns.name >= param("first"), columns.name < param("end"))
        self.page = sa.select(clock, columns.name, *record).where(*in_range).order_by(columns.name).limit(PAGE)
        live = sa.select(columns.name).where(*in_range, columns.expires > clock)
        self.keys = live.order_by(columns.name).limit(PAGE_OF_KEYS)
        self.items = ItemStatements(self.table, clock, dialect := self._sessions.dialect)
        self.shortcuts = ShortcutStatements(self.table, clock, dialect)
        has_batches = dialect.driver in ("pymysql", "mysqldb")
        self.swaps_without_reading = self.makes_edits = (
            has_batches if self.shortcuts.is_mysql else dialect.update_returning
        )

    def schema(self) -> str:
        return f"{str(CreateTable(self.table).compile(dialect=self._sessions.dialect)).strip()};"

    def connect(self, deadline: float) -> Connection:
        connection = SqlConnection(self, self._sessions.open(deadline))
        connection.deadline = deadline
        try:
            connection.ensure_table(self._create_table)
            if self.makes_edits and not connection.takes_batches():
                self.swaps_without_reading = self.makes_edits = False
        except BaseException:
            connection.close()
            raise
        return connection

    def describe(self, error: Exception) -> str:
        # SQLAlchemy's own text adds the statement and its parameters.
        cause = error.orig if isinstance(error, DBAPIError) else None
        return super().describe(cause if isinstance(cause, Exception) else error)

    def as_crowding(self, error: Exception) -> Crowding | None:
        if isinstance(error, DBAPIError) and is_contention(error):
            return (FileLocked if self._sessions.dialect.name == "sqlite" else LostRace)(self.describe(error))
        if isinstance(error, DBAPIError) and is_server_timeout(error):
            return SlowAnswer(self.describe(error))
        return super().as_crowding(error)


class SqlConnection(SqlItems, Connection):
    def __init__(self, backend: SqlBackend, session: Session) -> None:
        super().__init__(backend.items, session)
        self._sql = backend

    def ensure_table(self, create: bool) -> None:
        """Create the table only if reading it fails, so that a user who may not create tables can use one."""
        try:
            self.read(b"")
        except DBAPIError as error:
            if not create or error.connection_invalidated or self._sql.as_crowding(error):
                raise
            # If two processes race to create it, the loser's error makes the store reconnect and find the table.
            self._session.execute(CreateTable(self._sql.table, if_not_exists=True), {}, self.deadline)

    def takes_batches(self) -> bool:
        """In MySQL a proxy may refuse them, and so does a connection that the user's own function has made."""
        if self._session.translates_schemas or not self._sql.shortcuts.is_mysql:
            return not self._session.translates_schemas
        try:
            return bool(self._session.execute(Batch("SELECT 1; SELECT 1"), {}, self.deadline)[0])
        except (sa.exc.ProgrammingError, sa.exc.NotSupportedError):
            return False

    def read(self, key: bytes) -> Reading:
        [(now, *record)], _ = self._session.execute(self._sql.read, {"key": key}, self.deadline)
        return Reading(NO_RECORD if record[0] is None else Record(*record), now)

    def read_if(self, guard: Guard, key: bytes) -> Reading:
        values = {"key": key, "guard": guard.key}
        [(now, *record, version)], _ = self._session.execute(self._sql.read_if, values, self.deadline)
        if (version or 0) != guard.version:
            raise GuardFailed
        return Reading(NO_RECORD if record[0] is None else Record(*record), now)

    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | None:
        if version and self._sql.swaps_without_reading:
            statement, values = (
                self._sql.shortcuts.swap(False, False, False),
                _swapping(key, version, new, earliest, latest),
            )
            return 0 if self._write(statement, **values) else None
        values = {"earliest": earliest, "latest": latest, **new._asdict()}
        if version:
            return 0 if self._write(self._sql.update, key=key, seen=version, **values) else None
        return 0 if self._write(self._sql.insert, name=key, **values) else None

    def swap_if(
        self, guard: Guard | None, key: bytes, version: int, new: Record, earliest: int, latest: int
    ) -> int | Reading | None:
        if not self._sql.swaps_without_reading:
            return super().swap_if(guard, key, version, new, earliest, latest)
        values = _swapping(key, version, new, earliest, latest) | _guarding(guard)
        rows, written = self._try_write(self._sql.shortcuts.swap(not version, guard is not None, True), values)
        if not rows:
            return 0 if written else None
        [(now, guard_version, *record)] = rows
        if not self._sql.shortcuts.is_mysql:
            written = record.pop()
        elif written == 1 and not version:
            # MySQL gives this count both for a row that it has inserted, and for one that it has left alone.
            written = tuple(record) == new
        if written:
            return int(now)
        if guard and guard_version != guard.version:
            raise GuardFailed
        return Reading(NO_RECORD if record[0] is None else Record(*record), now)

    def edit(self, guard: Guard | None, key: bytes, edit: Edit, latest: int) -> Edited | None:
        if not (self._sql.makes_edits or isinstance(edit, Close)):
            return None
        values = {"key": key, "latest": latest, **edit._asdict(), **_guarding(guard)}
        rows, written = self._try_write(self._sql.shortcuts.edit(Form.of(edit), guard is not None), values)
        return Edited.of(rows[0][0]) if rows and (written or not self._sql.shortcuts.is_mysql) else None

    def page(self, prefix: bytes, cursor: Any) -> Page:
        rows, _ = self._session.execute(self._sql.page, _bounds(prefix, cursor), self.deadline)
        records = [(bytes(key), Record(*record)) for _, key, *record in rows]
        return Page(records, rows[0][0] if rows else 0, records[-1][0] + b"\0" if len(rows) == PAGE else None)

    def keys(self, prefix: bytes, cursor: Any) -> tuple[list[bytes], Any]:
        rows, _ = self._session.execute(self._sql.keys, _bounds(prefix, cursor), self.deadline)
        keys = [bytes(row[0]) for row in rows]
        return keys, keys[-1] + b"\0" if len(keys) == PAGE_OF_KEYS else None

    def delete(self, records: list[tuple[bytes, Record]]) -> int:
        return sum(self._write(self._sql.delete, key=key, seen=record.version) for key, record in records)

    def close(self) -> None:
        self._session.close()

    def _write(self, statement: Statement, **values: Any) -> bool:
        return self._try_write(statement, values)[1] != 0

    def _try_write(self, statement: Statement, values: dict[str, Any]) -> Answer:
        try:
            return self._session.execute(statement, values, self.deadline)
        except DBAPIError as error:
            if isinstance(error, IntegrityError) or isinstance(self._sql.as_crowding(error), LostRace):
                return (), 0
            raise


def _swapping(key: bytes, version: int, new: Record, earliest: int, latest: int) -> dict[str, Any]:
    values = {"key": key, "seen": version, "earliest": earliest, "latest": latest}
    return {**values, "new_version": new.version, "new_expires": new.expires, "new_body": new.body}


def _guarding(guard: Guard | None) -> dict[str, Any]:
    return {"guard": guard.key, "guard_version": guard.version} if guard else {}


def _bounds(prefix: bytes, cursor: bytes | None) -> dict[str, bytes]:
    """UTF-8 never has the byte 0xff, so this range ends after the last key with the prefix."""
    return {"first": cursor or prefix, "end": prefix + b"\xff"}
