"""The statements that save round trips: edits, and swaps that need no read before them.

Each has a second form that also checks a `Guard`. MySQL cannot read a table in the statement that writes it, nor return
rows from one, so it is sent several statements at once.
"""

import functools
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql, postgresql, sqlite

from celery_dblock.stores.edits import Close
from celery_dblock.stores.sql.edits import EditBuilder, Form
from celery_dblock.stores.sql.sessions import Batch, Statement

_ZERO = sa.literal_column("0", sa.BigInteger)


class ShortcutStatements:
    """Builds each statement only once, when it is first needed."""

    def __init__(self, table: sa.Table, clock: sa.ColumnElement[int], dialect: sa.Dialect) -> None:
        self._table, self._clock, self._dialect = table, clock, dialect
        self.is_mysql = dialect.name in ("mysql", "mariadb")
        self.swap = functools.cache(self._swap)
        self.edit = functools.cache(self._edit)
        guard = table.alias("guard").c
        self._read_guard = sa.select(sa.func.coalesce(sa.func.max(guard.version), _ZERO))
        self._read_guard = self._read_guard.where(guard.name == sa.bindparam("guard"))
        self._guard: sa.ColumnElement[Any] = (
            sa.literal_column("@dblock_guard") if self.is_mysql else self._read_guard.scalar_subquery()
        )

    def _swap(self, is_new: bool, is_guarded: bool, reads: bool) -> Statement:
        """A new record may take the place of an expired one.

        With `reads`, a server returns one row: the clock, the guard's version, and the record. PostgreSQL gives the
        record as it was before, and adds the number of rows written. MySQL gives it as it is afterwards.
        """
        table, columns = self._table, self._table.c
        in_time = self._clock.between(sa.bindparam("earliest"), sa.bindparam("latest"))
        may_write = sa.and_(in_time, *self._guarding(is_guarded))
        key = sa.bindparam("key", type_=columns.name.type)
        new = {each.name: sa.bindparam(f"new_{each.name}", type_=each.type) for each in columns if not each.primary_key}
        has_expired = columns.expires < new["version"]
        write: Any
        if not is_new:
            write = sa.update(table).where(columns.name == key, columns.version == sa.bindparam("seen"), may_write)
            write = write.values(new)
        elif self.is_mysql:
            # The server refuses a NULL version. An INSERT from a SELECT would be unsafe under statement replication.
            write = mysql.insert(table).values({**new, "name": key, "version": sa.case((may_write, new["version"]))})
            # The expiry comes last, since each assignment sees those before it.
            order = ("version", "body", "expires")
            write = write.on_duplicate_key_update(
                [(name, sa.case((has_expired, new[name]), else_=columns[name])) for name in order]
            )
        else:
            # Without this check, PostgreSQL would lock and so write the row of a call that is only dropped.
            live = table.alias("live").c
            is_free = ~sa.exists().where(live.name == key, live.expires >= new["version"])
            insert = postgresql.insert if self._dialect.name == "postgresql" else sqlite.insert
            write = insert(table).from_select(["name", *new], sa.select(key, *new.values()).where(may_write, is_free))
            write = write.on_conflict_do_update(index_elements=[columns.name], set_=new, where=has_expired)
        if not reads or self._dialect.name == "sqlite":
            return self._batch(is_guarded, write)
        one_row = sa.select(sa.literal_column("1").label("one")).subquery()
        read = sa.select(self._clock, self._guard if is_guarded else _ZERO, *(columns[name] for name in new))
        read = read.select_from(one_row.outerjoin(table, columns.name == key))
        if self.is_mysql:
            return self._batch(is_guarded, write, read)
        written = write.returning(columns.version).cte("written")
        count = sa.select(sa.func.count()).select_from(written).scalar_subquery()
        return self._batch(is_guarded, read.add_columns(count))

    def _edit(self, form: Form, is_guarded: bool) -> Statement:
        edit = EditBuilder(self._table, self._clock, self._dialect.name, form).statement()
        edit = edit.where(*self._guarding(is_guarded))
        # A connection that takes no batches must still be able to close a record, or others' edits would starve it.
        if form.kind is Close:
            return edit
        return self._batch(is_guarded, edit, *[sa.select(sa.func.last_insert_id())] * self.is_mysql)

    def _guarding(self, is_guarded: bool) -> list[sa.ColumnElement[bool]]:
        return [self._guard == sa.bindparam("guard_version", type_=sa.BigInteger)] if is_guarded else []

    def _batch(self, is_guarded: bool, *statements: Any) -> Batch:
        compiled = [each.compile(dialect=self._dialect) for each in statements]
        texts = [*map(str, compiled)]
        if is_guarded and self.is_mysql:
            compiled.insert(0, self._read_guard.compile(dialect=self._dialect))
            texts.insert(0, f"{compiled[0]} INTO @dblock_guard")
        return Batch("; ".join(texts), [name for each in compiled for name in each.positiontup or ()])
