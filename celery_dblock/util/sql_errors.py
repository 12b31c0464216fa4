"""Recognises, for each driver, the errors by which a database that works asks for a statement to be tried again."""

from sqlalchemy.exc import DBAPIError

_CONTENTION = (
    *(1020, 1205, 1213),  # MySQL: the row changed since the snapshot, a lock wait timed out, and a deadlock.
    *("40001", "40P01"),  # PostgreSQL: a serialization failure, and a deadlock.
)
_TIMEOUTS = (
    *(1969, 3024),  # MariaDB's max_statement_time, and MySQL's max_execution_time.
    *("55P03", "57014"),  # PostgreSQL's lock_timeout and statement_timeout.
)
_UNSUPPORTED = (
    *(1105, 1235),  # A cluster or a proxy lacks a feature.
    *(1060, 1234),  # A subquery has two columns of one name, or an option that only a whole statement may have.
)


def is_contention(error: DBAPIError) -> bool:
    return _code(error) in _CONTENTION or "database is locked" in str(error.orig)


def is_server_timeout(error: DBAPIError) -> bool:
    """Whether the server ended a statement for taking longer than its own settings allow."""
    return _code(error) in _TIMEOUTS


def is_unsupported(error: DBAPIError) -> bool:
    """Whether MySQL has refused a statement for its form, before running any of it."""
    return _code(error) in _UNSUPPORTED


def _code(error: DBAPIError) -> object:
    cause = error.orig
    if cause is None or not cause.args:
        return None
    if isinstance(cause.args[0], dict):
        # pg8000 gives the server's fields as a dict.
        return cause.args[0].get("C")
    if isinstance(cause.args[0], int):
        return cause.args[0]
    return getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
