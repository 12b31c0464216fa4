"""Locks the first free rows of a query, in the way that works on each database.

Each function leaves a transaction open that holds the rows it returns, and checks them against the query after it
has locked them: until then, another worker could still commit a change to them, or to what a subquery reads.
"""

import functools
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

Key = tuple[Any, ...]
Rows = Sequence[sa.Row[Any]]
Query = sa.Select[Any]

_PROBE_SIZE = 64


def on_postgresql(connection: sa.Connection, query: Query, table: sa.Table, limit: int) -> Rows:
    # PostgreSQL locks after it has sorted, so only the rows that it returns.
    lock = _keys_of(query, table).limit(limit).with_for_update(skip_locked=True, of=table)
    while keys := _keys(connection, table, lock):
        if rows := connection.execute(query.where(_among(table, keys))).all():
            return rows
        connection.rollback()
    return []


def on_sqlite(connection: sa.Connection, query: Query, table: sa.Table, limit: int) -> Rows:
    # Any write takes the file's one lock, however the driver is set up to begin transactions.
    connection.execute(sa.delete(table).where(sa.false()))
    return connection.execute(query.limit(limit)).all()


def on_mysql(connection: sa.Connection, query: Query, table: sa.Table, limit: int) -> Rows:
    """MySQL locks all that it reads, so candidates are read with no lock, and then locked by key."""
    tried: set[Key] = set()
    size = max(_PROBE_SIZE, 2 * limit)
    while True:
        page = _keys(connection, table, _keys_of(query, table).limit(size))
        connection.rollback()
        candidates = [key for key in page if key not in tried]
        # With few workers the first are free, and there is no need to search.
        if not tried and (rows := _take(connection, query, table, candidates[:limit], or_some=False)):
            return rows
        while free := _find_free(connection, query, table, candidates, limit):
            if rows := _take(connection, query, table, free, or_some=True):
                return rows
            candidates = candidates[candidates.index(free[-1]) + 1 :]
        if len(page) < size:
            return []
        tried.update(page)
        size *= 2


def _take(connection: sa.Connection, query: Query, table: sa.Table, keys: list[Key], or_some: bool) -> Rows:
    while keys:
        if len(keys) == 1:
            locked = _keys(
                connection,
                table,
                sa.select(*table.primary_key).where(_among(table, keys)).with_for_update(skip_locked=True),
            )
        else:
            locked = [key for some in _in_lists(keys) for key in _lock_listed(connection, _probe(table), some)]
        # This is the transaction's first plain read, so its snapshot is newer than the locks.
        if len(locked) == len(keys) and (rows := connection.execute(query.where(_among(table, keys))).all()):
            return rows
        # A key that was missed may have been deleted. That locks a gap, and a block that inserts would deadlock on it.
        connection.rollback()
        keys = locked if or_some and len(locked) < len(keys) else []
    return []


def _find_free(connection: sa.Connection, query: Query, table: sa.Table, keys: list[Key], limit: int) -> list[Key]:
    """The first of the keys that nobody holds and that still match."""
    probe = _probe(table) if query.whereclause is None else _probe(table).where(query.whereclause)
    # From SQLAlchemy 2.1, what was given to params() stays on the statement.
    if given := getattr(query, "_params", None):
        probe = probe.params(given)
    free: list[Key] = []
    for some in _in_lists(keys):
        free += _lock_listed(connection, probe.limit(limit - len(free)), some)
        connection.rollback()
        if len(free) == limit:
            break
    return free


def _in_lists(keys: list[Key]) -> list[list[Key]]:
    return [keys[first : first + _PROBE_SIZE] for first in range(0, len(keys), _PROBE_SIZE)]


def _lock_listed(connection: sa.Connection, probe: Query, keys: list[Key]) -> list[Key]:
    # The list has a fixed length, so that the statement is compiled once. NULL joins nothing.
    padded = keys + [(None,) * len(keys[0])] * (_PROBE_SIZE - len(keys))
    values = {f"dblock_{row}_{column}": value for row, key in enumerate(padded) for column, value in enumerate(key)}
    return [keys[position] for position in connection.scalars(probe, values)]


@functools.lru_cache(maxsize=64)
def _probe(table: sa.Table) -> Query:
    """Locks a list of keys one by one and in order, up to a limit. With IN, MySQL may lock their neighbours too."""
    columns = list(table.primary_key)
    # The first member is empty. It gives the list the key's own types and collations, or no index would be used.
    typed = sa.select(
        sa.literal_column("0").label("dblock_position"), *(c.label(f"dblock_key_{n}") for n, c in enumerate(columns))
    )
    members = [
        sa.select(
            sa.literal_column(str(row)),
            *(sa.bindparam(f"dblock_{row}_{n}", type_=c.type) for n, c in enumerate(columns)),
        )
        for row in range(_PROBE_SIZE)
    ]
    listed = sa.union_all(typed.where(sa.false()).correlate(None), *members).subquery("dblock_candidates")
    joined = listed.join(table, sa.and_(*(column == listed.c[f"dblock_key_{n}"] for n, column in enumerate(columns))))
    probe = sa.select(listed.c.dblock_position).select_from(joined).prefix_with("STRAIGHT_JOIN")
    return probe.with_hint(table, "FORCE INDEX (PRIMARY)").with_for_update(skip_locked=True)


def _keys_of(query: Query, table: sa.Table) -> Query:
    # The order may refer to a label by its name.
    labels = [column for column in query.selected_columns if isinstance(column, sa.Label)]
    return query.with_only_columns(*table.primary_key, *labels, maintain_column_froms=True)


def _keys(connection: sa.Connection, table: sa.Table, select: Query) -> list[Key]:
    return [tuple(row[: len(table.primary_key)]) for row in connection.execute(select)]


def _among(table: sa.Table, keys: list[Key]) -> sa.ColumnElement[bool]:
    first, *more = table.primary_key
    if not more:
        return first.in_([key[0] for key in keys])
    # MariaDB uses no index for a list of tuples.
    return sa.or_(*(sa.and_(*(c == value for c, value in zip(table.primary_key, key, strict=True))) for key in keys))
