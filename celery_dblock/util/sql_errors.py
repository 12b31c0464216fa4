"""Tells a database's "try again" from its other errors, for each driver."""

from sqlalchemy.exc import DBAPIError

# Changed since the snapshot, lock wait timeout, deadlock; then serialization failure, deadlock.
_MYSQL = (1020, 1205, 1213)
_POSTGRESQL = ("40001", "40P01")


def is_contention(error: DBAPIError) -> bool:
    cause = error.orig
    if cause is None or not cause.args:
        return False
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    return state in _POSTGRESQL or cause.args[0] in _MYSQL or "database is locked" in str(cause)
