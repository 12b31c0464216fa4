"""Recognises, for each driver, the errors by which a database asks for a statement to be tried again."""

from sqlalchemy.exc import DBAPIError

_MYSQL = (1020, 1205, 1213)  # The row changed since the snapshot, a lock wait timed out, and a deadlock.
_POSTGRESQL = ("40001", "40P01")  # A serialization failure, and a deadlock.


def is_contention(error: DBAPIError) -> bool:
    cause = error.orig
    if cause is None or not cause.args:
        return False
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    if isinstance(cause.args[0], dict):
        # pg8000 gives the server's fields as a dict.
        state = cause.args[0].get("C")
    return state in _POSTGRESQL or cause.args[0] in _MYSQL or "database is locked" in str(cause)
