"""The statements that claim a query's rows. Checking a query and building them costs more than running them does."""

import functools
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from celery_dblock.rows.queries import bracketed, table_of

Key = tuple[Any, ...]
Query = sa.Select[Any]
Rows = Sequence[sa.Row[Any]]


class Plan:
    """Builds each statement when it is first needed."""

    def __init__(self, query: Query, limit: int) -> None:
        self.table, self.query, self.limit = table_of(query), bracketed(query), limit
        # The order may refer to a label by its name.
        labels = [column for column in self.query.selected_columns if isinstance(column, sa.Label)]
        self.candidates = self.query.with_only_columns(*self.table.primary_key, *labels, maintain_column_froms=True)
        """Selects the keys of the query's rows, in its order."""

    @functools.cached_property
    def first_free(self) -> Query:
        return self.candidates.limit(self.limit).with_for_update(skip_locked=True, of=self.table)

    def keys(self, connection: sa.Connection, select: Query) -> list[Key]:
        return [tuple(row[: len(self.table.primary_key)]) for row in connection.execute(select).all()]

    def lock_one(self, connection: sa.Connection, key: Key) -> list[Key]:
        return [key] if connection.execute(_lock_one(self.table), _values(key)).all() else []

    def recheck(self, connection: sa.Connection, keys: list[Key]) -> Rows:
        """Return the rows of those keys that still match the query."""
        if len(keys) == 1:
            return connection.execute(self._recheck_one, _values(keys[0])).all()
        return connection.execute(self.query.where(_among(self.table, keys))).all()

    @functools.cached_property
    def _recheck_one(self) -> Query:
        return self.query.where(_has_key(self.table))


def plan_for(query: Query, limit: int) -> Plan:
    """Only a query that is the same object as a recent one has its plan already."""
    return _recent_plan(query, limit) if isinstance(query, sa.Select) else Plan(query, limit)


_recent_plan = functools.lru_cache(maxsize=16)(Plan)


def _among(table: sa.Table, keys: list[Key]) -> sa.ColumnElement[bool]:
    first, *more = table.primary_key
    if not more:
        return first.in_([key[0] for key in keys])
    # MariaDB uses no index for a list of tuples.
    return sa.or_(*(sa.and_(*(c == value for c, value in zip(table.primary_key, key, strict=True))) for key in keys))


@functools.lru_cache(maxsize=64)
def _has_key(table: sa.Table) -> sa.ColumnElement[bool]:
    return sa.and_(*(column == sa.bindparam(f"dblock_key_{n}") for n, column in enumerate(table.primary_key)))


@functools.lru_cache(maxsize=64)
def _lock_one(table: sa.Table) -> Query:
    return sa.select(sa.literal_column("1")).where(_has_key(table)).with_for_update(skip_locked=True)


def _values(key: Key) -> dict[str, Any]:
    return {f"dblock_key_{n}": value for n, value in enumerate(key)}
