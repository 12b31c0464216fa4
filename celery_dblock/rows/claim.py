"""A claim is a transaction that holds row locks."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError

from celery_dblock.errors import ConfigurationError
from celery_dblock.rows import locking
from celery_dblock.rows.queries import bracketed, table_of
from celery_dblock.util import jitter
from celery_dblock.util.sql_errors import is_contention

_METHODS = {
    "mysql": locking.on_mysql,
    "mariadb": locking.on_mysql,
    "postgresql": locking.on_postgresql,
    "sqlite": locking.on_sqlite,
}


@dataclass(frozen=True)
class Claim:
    rows: list[sa.Row[Any]]
    """In the query's order. Empty if no matching row is free."""
    connection: sa.Connection
    """Writes to the rows must go through this, since it holds their locks."""


@contextmanager
def claim_rows(engine: sa.Engine, query: sa.Select[Any], limit: int = 1) -> Iterator[Claim]:
    """Hold up to `limit` rows of `query` that no other worker holds.

    Leaving the block commits. An exception or a crash rolls back, and frees the rows at once.
    """
    if not isinstance(engine, sa.Engine) or engine.dialect.name not in _METHODS:
        raise ConfigurationError("claim_rows needs a SQLAlchemy Engine for MySQL, MariaDB, PostgreSQL or SQLite")
    if type(limit) is not int or limit < 1:
        raise ConfigurationError(f"claim_rows: limit={limit!r} is not valid: give a whole number above zero")
    table, query = table_of(query), bracketed(query)
    with engine.connect() as connection:
        _set_isolation(connection)
        for tries in itertools.count():
            try:
                rows = list(_METHODS[engine.dialect.name](connection, query, table, limit))
                break
            except DBAPIError as error:
                if not is_contention(error):
                    raise
                connection.rollback()
                time.sleep(jitter.backoff(tries, 0.005, 0.5))
        yield Claim(rows, connection)
        connection.commit()


def _set_isolation(connection: sa.Connection) -> None:
    """Locks need a transaction, and the check after locking needs a fresh snapshot."""
    dialect = connection.dialect
    # Statement replication refuses READ COMMITTED on MySQL, so that is kept if it is there, but never chosen.
    fit = {"postgresql": ["READ COMMITTED"], "sqlite": ["SERIALIZABLE"]}.get(
        dialect.name, ["REPEATABLE READ", "READ COMMITTED"]
    )
    level = connection.get_execution_options().get("isolation_level", connection.default_isolation_level)
    if level not in fit or dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
        connection.execution_options(isolation_level=fit[0])
