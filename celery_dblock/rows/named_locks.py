"""Lets MySQL's workers see which rows the others have, so that they do not all try for the same one.

Trying a row's lock and failing leaves a gap lock, and so costs a rollback. Trying a named lock costs nothing. So a
claim first takes a named lock for each row. These are only advice: the row locks alone decide who has a row.
"""

import functools
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from celery_dblock.util.sql_errors import is_contention, is_unsupported

_CANDIDATES_FOR_EACH_ROW = 64
_MOST_CANDIDATES = 2048


class NamedLocks:
    """The named locks of one claim. They belong to the connection, and outlast its transaction."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._names: list[str] = []

    def take_first(self, keys: sa.Select[Any], table: sa.Table, limit: int) -> list[tuple[Any, ...]]:
        """Take the names of the first keys that no other claim has, and return those keys."""
        name, outer = _statement_parts(table)
        page = keys.add_columns(name).limit(min(_CANDIDATES_FOR_EACH_ROW * (limit + 1), _MOST_CANDIDATES))
        try:
            rows = self._connection.execute(outer.select_from(page.subquery("dblock_page")).limit(limit)).all()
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

    def release(self) -> None:
        names, self._names = self._names, []
        if names and not (self._connection.invalidated or self._connection.closed):
            try:
                self._connection.exec_driver_sql("DO " + ", ".join(f"RELEASE_LOCK('{name}')" for name in names))
            except SQLAlchemyError:
                self._connection.invalidate()
                raise


@functools.lru_cache(maxsize=64)
def _statement_parts(table: sa.Table) -> tuple[sa.Label[str], sa.Select[Any]]:
    """Return a row's name, which is a digest in hexadecimal, and a select of the keys whose names it can take."""
    parts = [sa.func.database(), sa.literal(table.fullname), *table.primary_key]
    name = sa.func.sha2(sa.func.concat_ws(",", *map(sa.func.hex, parts)), 224).label("dblock_name")
    columns = [*(sa.column(each.name, each.type) for each in table.primary_key), sa.column(name.name)]
    return name, sa.select(*columns).where(sa.func.get_lock(sa.column(name.name), 0) == 1)
