"""Checks that a query's results are rows of one table, which can be locked by their primary key."""

from collections.abc import Iterator
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.sql import functions, visitors
from sqlalchemy.sql.selectable import ForUpdateArg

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
    # SQLAlchemy has no accessors for most clauses, so see whether removing or adding one changes the query.
    unlimited = query.limit(None).offset(None)
    summarised = any(_is_summary(part) for column in query.selected_columns for part in _parts(column))
    if summarised or _is_grouped(unlimited) or query.compare(query.distinct()):
        raise reject("it has an aggregate, a window, GROUP BY or DISTINCT, so its results are not rows to lock")
    if not query.compare(unlimited) or any(isinstance(part, ForUpdateArg) for part in query.get_children()):
        raise reject("it has a LIMIT, OFFSET or FOR UPDATE. Remove that, and pass limit= to claim_rows")
    tables = query.get_final_froms()
    if len(tables) != 1 or not isinstance(tables[0], sa.Table):
        raise reject("it must select from exactly one table, with no alias. Reach the others with subqueries")
    if not len(tables[0].primary_key):
        raise reject(f"the table {tables[0].name} has no primary key")
    return tables[0]


def bracketed(query: sa.Select[Any]) -> sa.Select[Any]:
    """SQLAlchemy puts no brackets around text, so an OR in it would swallow the condition that is added next."""
    conditions = {id(each) for each in _conditions(query) if not isinstance(each, sa.Column | sa.Label)}

    def replace(element: Any, **_: object) -> Any:
        return None if element is query else sa.Grouping(element) if id(element) in conditions else element

    return cast("sa.Select[Any]", visitors.replacement_traverse(query, {}, replace))


def _conditions(query: sa.Select[Any]) -> list[Any]:
    """List what the query's WHERE, HAVING and GROUP BY clauses are made of."""
    parts = query.order_by(None).with_only_columns().get_children()
    return [part for part in parts if isinstance(part, sa.ColumnElement | sa.TextClause)]


def _is_grouped(query: sa.Select[Any]) -> bool:
    rebuilt, where = sa.select().where(*_conditions(query)).whereclause, query.whereclause
    return rebuilt is not None and (where is None or not rebuilt.compare(where))


def _parts(expression: Any) -> Iterator[Any]:
    """Yield an expression and all that is in it, except subqueries, in which aggregates are allowed."""
    if not isinstance(expression, sa.ScalarSelect | sa.Select | sa.FromClause) or isinstance(expression, sa.Function):
        yield expression
        for child in expression.get_children():
            yield from _parts(child)


def _is_summary(part: Any) -> bool:
    return isinstance(part, sa.Over) or (isinstance(part, functions.Function) and part.name.lower() in _AGGREGATES)
