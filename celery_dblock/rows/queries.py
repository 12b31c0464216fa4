"""Checks that a query's results are rows of one table, which can be locked by their primary key."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.sql import functions, visitors
from sqlalchemy.sql.selectable import ForUpdateArg

from celery_dblock.errors import ConfigurationError

_CONDITIONS = (sa.ColumnElement, sa.TextClause, sa.LambdaElement)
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
    summarised = any(_is_summary(part) for column in query.selected_columns for part in _parts(column))
    parts = list(query.get_children())
    is_grouped = _conditions(query)[1] or len(list(query.group_by(None).get_children())) < len(parts)
    if summarised or is_grouped or query.compare(query.distinct()):
        raise reject("it has an aggregate, a window, GROUP BY or DISTINCT, so its results are not rows to lock")
    has_for_update = any(isinstance(part, ForUpdateArg) for part in parts)
    if has_for_update or len(list(query.limit(None).offset(None).get_children())) < len(parts):
        raise reject("it has a LIMIT, OFFSET or FOR UPDATE. Remove that, and pass limit= to claim_rows")
    tables: Sequence[object] = list({part for part in parts if not isinstance(part, sa.ColumnElement | sa.TextClause)})
    if len(tables) != 1 or type(tables[0]) is not sa.Table:
        # This compiles the query, so it is only for those that have more in them, as the ORM's do.
        tables = query.get_final_froms()
    if len(tables) != 1 or not isinstance(tables[0], sa.Table):
        raise reject("it must select from exactly one table, with no alias. Reach the others with subqueries")
    if not len(tables[0].primary_key):
        raise reject(f"the table {tables[0].name} has no primary key")
    return tables[0]


def bracketed(query: sa.Select[Any]) -> sa.Select[Any]:
    """SQLAlchemy puts no brackets around text or a lambda, so an OR in one would swallow the next condition."""
    conditions = {id(each) for each in _conditions(query)[0] if not isinstance(each, sa.Column | sa.Function | sa.Cast)}

    def replace(element: Any, **_: object) -> Any:
        if id(element) not in conditions:
            return None if element is query else element
        # A label may be one of the query's columns too, and must keep its name there.
        is_label = isinstance(element, sa.Label)
        return sa.Grouping(element.element).label(element.name) if is_label else sa.Grouping(element)

    return cast("sa.Select[Any]", visitors.replacement_traverse(query, {}, replace))


def _conditions(query: sa.Select[Any]) -> tuple[list[object], list[object]]:
    """Return the conditions of WHERE and of HAVING. SQLAlchemy lists them in that order, so mark where WHERE ends."""
    bare = query.with_only_columns().order_by(None).limit(None).offset(None).where(end := sa.text(""))
    parts: list[object] = [part for part in bare.get_children() if isinstance(part, _CONDITIONS)]
    position = [part is end for part in parts].index(True)
    return parts[:position], parts[position + 1 :]


def _parts(expression: Any) -> Iterator[Any]:
    """Yield an expression and all that is in it, except subqueries, in which aggregates are allowed."""
    if not isinstance(expression, sa.ScalarSelect | sa.Select | sa.FromClause) or isinstance(expression, sa.Function):
        yield expression
        for child in expression.get_children():
            yield from _parts(child)


def _is_summary(part: Any) -> bool:
    return isinstance(part, sa.Over) or (isinstance(part, functions.Function) and part.name.lower() in _AGGREGATES)
