"""`claim_rows`. A claim is an open transaction that holds row locks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from celery_dblock.errors import ConfigurationError
from celery_dblock.rows import locking
from celery_dblock.rows.named_locks import NamedLocks
from celery_dblock.rows.plans import Plan, Rows, plan_for
from celery_dblock.util import jitter
from celery_dblock.util.sql_errors import is_contention

_DIALECTS = ("mysql", "mariadb", "postgresql", "sqlite")


@dataclass(frozen=True)
class Claim:
    """What `claim_rows` yields.

    Attributes:
        rows: The claimed rows, in the query's order. It is empty if no matching row is free.
        connection: Write to the rows through this, since it holds their locks. Do not commit it yourself.

    Example::

        with claim_rows(engine, select(outbox)) as claim:
            print(len(claim.rows), "claimed")
    """

    rows: list[sa.Row[Any]]
    connection: sa.Connection


@contextmanager
def claim_rows(engine: sa.Engine, query: sa.Select[Any], limit: int = 1) -> Iterator[Claim]:
    """Hold rows that no other worker holds, for the length of a ``with`` block, and yield them as a `Claim`.

    Leaving the block commits. An exception or a crash rolls back, and frees the rows at once.

    Args:
        engine: The engine of your own MySQL, MariaDB, PostgreSQL or SQLite database.
        query: A select on one table that has a primary key, with any condition and order.
        limit: The most rows to claim.

    Example::

        with claim_rows(engine, select(outbox).order_by(outbox.c.id), limit=10) as claim:
            for row in claim.rows:
                claim.connection.execute(outbox.delete().where(outbox.c.id == row.id))
    """
    if not isinstance(engine, sa.Engine) or engine.dialect.name not in _DIALECTS:
        raise ConfigurationError("claim_rows needs a SQLAlchemy Engine for MySQL, MariaDB, PostgreSQL or SQLite")
    if type(limit) is not int or limit < 1:
        raise ConfigurationError(f"claim_rows: limit={limit!r} is not valid: give a whole number above zero")
    plan = plan_for(query, limit)
    with engine.connect() as connection:
        _set_isolation(connection)
        names = NamedLocks(connection)
        try:
            yield Claim(list(_lock_rows(names, connection, plan)), connection)
            connection.commit()
        finally:
            # The claim may have been committed, so it must not seem to have failed.
            with suppress(SQLAlchemyError):
                names.release()


def _lock_rows(names: NamedLocks, connection: sa.Connection, plan: Plan) -> Rows:
    methods = {"postgresql": locking.on_postgresql, "sqlite": locking.on_sqlite}
    method, tries = methods.get(connection.dialect.name) or partial(locking.on_mysql, names), 0
    while True:
        try:
            return method(connection, plan)
        except DBAPIError as error:
            if not is_contention(error):
                raise
            connection.rollback()
            names.release()
            time.sleep(jitter.backoff(tries, 0.005, 0.5))
            tries += 1


def _set_isolation(connection: sa.Connection) -> None:
    """Switch to a level at which there is a transaction to hold locks, and the recheck sees a fresh snapshot."""
    dialect = connection.dialect
    # MySQL refuses READ COMMITTED under statement replication. So accept that level there, but never switch to it.
    on_mysql = ["REPEATABLE READ", "READ COMMITTED"]
    fit = {"postgresql": ["READ COMMITTED"], "sqlite": ["SERIALIZABLE"]}.get(dialect.name, on_mysql)
    level = connection.get_execution_options().get("isolation_level", connection.default_isolation_level)
    if level not in fit or dialect.detect_autocommit_setting(connection.connection.dbapi_connection):  # type: ignore[arg-type]
        connection.execution_options(isolation_level=fit[0])
