"""Lets MySQL's workers see which rows the others have, so that they do not all try for the same one.

Trying a row's lock and failing leaves a gap lock, and so costs a rollback. Trying a named lock costs nothing. So a
claim first takes a named lock for each row. These are only advice: the row locks alone decide who has a row.
"""

import functools
from weakref import WeakKeyDictionary

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from celery_dblock.rows.plans import Key, Plan, Query
from celery_dblock.util.sql_errors import is_contention, is_unsupported
from celery_dblock.util.text import digest

_FEW_RIVALS, _LARGEST_PAGE = 16, 2048

_rivals: "WeakKeyDictionary[sa.Table, int]" = WeakKeyDictionary()
"""How many other claims to expect on each table. The server reads a page that has room for them all."""


class NamedLocks:
    """The named locks of one claim. They belong to the connection, and outlast its transaction."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._names: list[str] = []
        self._passed_over: tuple[str, ...] = ()

    def take_first(self, plan: Plan) -> list[Key]:
        """Take the names of the first keys that no other claim has, and return those keys."""
        keys = self._take(plan, rivals := _rivals.get(plan.table, _FEW_RIVALS))
        if len(keys) < plan.limit and rivals * plan.limit < _LARGEST_PAGE:
            self.release()
            if len(keys := self._take(plan, 4 * rivals)) == plan.limit:
                _rivals[plan.table] = 4 * rivals
        return keys

    def _take(self, plan: Plan, rivals: int) -> list[Key]:
        statement = _statement(plan, rivals, self._passed_over)
        try:
            rows = self._connection.execute(statement).all()
        except DBAPIError as error:
            if is_unsupported(error):
                return []  # Galera has no named locks, and some queries cannot be subqueries.
            if not is_contention(error):
                # There is no telling which names the statement has taken. Closing the connection frees them.
                self._connection.invalidate()
            raise
        finally:
            # The snapshot must end here, or the rows would later be checked against it.
            self._connection.rollback()
        self._names += [row[-1] for row in rows]
        return [tuple(row[:-1]) for row in rows]

    def pass_over(self) -> None:
        """Release the names, and do not take them again."""
        self._passed_over += tuple(self._names)
        self.release()

    def release(self) -> None:
        names, self._names = self._names, []
        if names and not (self._connection.invalidated or self._connection.closed):
            try:
                self._connection.exec_driver_sql("DO " + ", ".join(f"RELEASE_LOCK('{name}')" for name in names))
            except SQLAlchemyError:
                self._connection.invalidate()
                raise


@functools.lru_cache(maxsize=64)
def _taking_names(table: sa.Table, limit: int, passed_over: tuple[str, ...]) -> Query:
    """Select the keys whose names could be taken, and those names. A name is a digest in hexadecimal."""
    columns = [sa.column(each.name, each.type) for each in table.primary_key]
    parts = sa.func.database(), sa.literal_column(f"'{digest(table.fullname)}'"), *map(sa.func.hex, columns)
    name = sa.func.sha2(sa.func.concat_ws(sa.literal_column("','"), *parts), sa.literal_column("224"))
    is_taken = sa.func.get_lock(name, sa.literal_column("0")) > sa.literal_column("0")
    if passed_over:
        is_taken = sa.case((name.not_in(passed_over), is_taken))
    return sa.select(*columns, name).where(is_taken).limit(limit)


@functools.lru_cache(maxsize=8)
def _statement(plan: Plan, rivals: int, passed_over: tuple[str, ...]) -> Query:
    page = plan.candidates.limit(min(rivals * plan.limit, _LARGEST_PAGE)).subquery("dblock_page")
    return _taking_names(plan.table, plan.limit, passed_over).select_from(page)
