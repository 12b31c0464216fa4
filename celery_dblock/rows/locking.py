"""Locks the first free rows of a query, in the way that works on each database.

Each function leaves a transaction open that holds the rows it returns, and checks them against the query after it
has locked them: until then, another worker could still commit a change to them, or to what a subquery reads.
"""

import functools

import sqlalchemy as sa

from celery_dblock.rows.named_locks import NamedLocks
from celery_dblock.rows.plans import Key, Plan, Query, Rows

_PROBE_SIZE = 64
_TRIES_BY_NAME = 3


def on_postgresql(connection: sa.Connection, plan: Plan) -> Rows:
    # PostgreSQL sorts first, and so locks only the rows that it returns.
    while keys := plan.keys(connection, plan.first_free):
        if rows := plan.recheck(connection, keys):
            return rows
        connection.rollback()
    return []


def on_sqlite(connection: sa.Connection, plan: Plan) -> Rows:
    # Any write takes the file's one lock, however the driver is set up to begin transactions.
    connection.execute(sa.delete(plan.table).where(sa.false()))
    return connection.execute(plan.query.limit(plan.limit)).all()


def on_mysql(names: NamedLocks, connection: sa.Connection, plan: Plan) -> Rows:
    """MySQL locks all that it reads, so candidates are read with no lock, and then locked by key."""
    for _ in range(_TRIES_BY_NAME):
        if len(keys := names.take_first(plan)) < plan.limit:
            break
        if rows := _take(connection, plan, keys, accept_fewer=False):
            return rows
        # A row has just been finished, or is held by something that takes no named lock.
        names.pass_over()
    names.release()
    return _search(connection, plan)


def _search(connection: sa.Connection, plan: Plan) -> Rows:
    """Go by the row locks alone. That is slower, but finds a free row behind any number of held ones."""
    tried: set[Key] = set()
    size = max(_PROBE_SIZE, 2 * plan.limit)
    while True:
        page = plan.keys(connection, plan.candidates.limit(size))
        connection.rollback()
        candidates = [key for key in page if key not in tried]
        # With few workers the first candidates are free, and there is no need to search.
        if not tried and (rows := _take(connection, plan, candidates[: plan.limit], accept_fewer=False)):
            return rows
        while free := _find_free(connection, plan, candidates):
            if rows := _take(connection, plan, free, accept_fewer=True):
                return rows
            candidates = candidates[candidates.index(free[-1]) + 1 :]
        if len(page) < size:
            return []
        tried.update(page)
        size *= 2


def _take(connection: sa.Connection, plan: Plan, keys: list[Key], accept_fewer: bool) -> Rows:
    """Lock these keys, and return those of their rows that still match the query."""
    while keys:
        if len(keys) == 1:
            locked = plan.lock_one(connection, keys[0])
        else:
            locked = [key for some in _in_lists(keys) for key in _lock_listed(connection, _probe(plan.table), some)]
        # This is the transaction's first plain read, so its snapshot is newer than the locks.
        if len(locked) == len(keys) and (rows := plan.recheck(connection, keys)):
            return rows
        # A key that we did not get may be deleted. Then we have locked a gap, on which an insert could deadlock.
        connection.rollback()
        keys = locked if accept_fewer and len(locked) < len(keys) else []
    return []


def _find_free(connection: sa.Connection, plan: Plan, keys: list[Key]) -> list[Key]:
    """Return the first of the keys that nobody holds and that still match the query."""
    # Built on the query itself, so that its condition keeps the values that were given to params().
    probe, limit = _as_probe(plan.query.order_by(None), plan.table), plan.limit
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


def _as_probe(query: Query, table: sa.Table) -> Query:
    """Make a query lock a list of keys one by one, and select their positions. With IN, MySQL locks neighbours too."""
    position, joined = _candidates(table)
    probe = query.with_only_columns(position).select_from(joined).prefix_with("STRAIGHT_JOIN")
    return probe.with_hint(table, "FORCE INDEX (PRIMARY)").with_for_update(skip_locked=True)


@functools.lru_cache(maxsize=64)
def _probe(table: sa.Table) -> Query:
    return _as_probe(sa.select(), table)


@functools.lru_cache(maxsize=64)
def _candidates(table: sa.Table) -> tuple[sa.ColumnElement[int], sa.Join]:
    """Join the table to a numbered list of bound keys. Returns the list's position column, and the join."""
    columns = list(table.primary_key)
    # The union's first select has no rows. It gives the list the key's types and collations, or no index is used.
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
    return listed.c.dblock_position, joined
