"""Checks that a query's results are rows of one table, which can be locked by their primary key."""

from collections.abc import Iterator
from typing import Any

import sqlalchemy as sa
from sqlalchemy.sql import functions

from celery_dblock.errors import ConfigurationError

_AGGREGATES = frozenset(
    {"aggregate_strings", "array_agg", "avg", "bool_and", "bool_or", "count", "group_concat", "max", "min"}
    | {"json_agg", "json_arrayagg", "jsonb_agg", "stddev", "string_agg", "sum", "total", "variance"}
)


def table_of(query: object) -> sa.Table:
    def reject(problem: str) -> ConfigurationError:
        return ConfigurationError(f"claim_rows cannot serve this query: {problem}")

    if not isinstance(query, sa.Select):
        raise reject(f"it is a {type(query).__name__}. Give a select() on one table")
    summarised = any(_is_summary(part) for column in query.selected_columns for part in _parts(column))
    if summarised or query._group_by_clauses or query._having_criteria or query._distinct:
        raise reject("it has an aggregate, a window, GROUP BY or DISTINCT, so its results are not rows to lock")
    if query._has_row_limiting_clause or query._for_update_arg is not None:
        raise reject("it has a LIMIT, OFFSET or FOR UPDATE. Remove that, and pass limit= to claim_rows")
    tables = query.get_final_froms()
    if len(tables) != 1 or not isinstance(tables[0], sa.Table):
        raise reject("it must select from exactly one table, with no alias. Reach the others with subqueries")
    if not len(tables[0].primary_key):
        raise reject(f"the table {tables[0].name} has no primary key")
    return tables[0]


def bracketed(query: sa.Select[Any]) -> sa.Select[Any]:
    """SQLAlchemy puts no brackets around text, so an OR in it would swallow the condition that is added next."""
    query = query.where()
    query._where_criteria = tuple(map(sa.Grouping, query._where_criteria))
    return query


def _parts(expression: Any) -> Iterator[Any]:
    """An expression and all that is in it, but for subqueries, which may summarise as they like."""
    if not isinstance(expression, sa.ScalarSelect | sa.Select | sa.FromClause) or isinstance(expression, sa.Function):
        yield expression
        for child in expression.get_children():
            yield from _parts(child)


def _is_summary(part: Any) -> bool:
    return isinstance(part, sa.Over) or (isinstance(part, functions.Function) and part.name.lower() in _AGGREGATES)
