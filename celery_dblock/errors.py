"""The errors that users see."""

from celery.exceptions import TaskRevokedError


class DblockError(Exception):
    """The base of every error in this package."""


class ConfigurationError(DblockError):
    """An option, a setting or a query is wrong. The message names the remedy."""


class StoreUnavailable(DblockError):
    """The store gave no answer within ``dblock_timeout``."""


class Contended(StoreUnavailable):
    """The store works, but this writer lost every race. That is no outage, and no reason to run without a lock."""


class LeaseLost(DblockError):
    """The lock may now be someone else's."""


class _Refused(DblockError):
    def __init__(
        self,
        message: str = "",
        key: str | None = None,
        reason: str | None = None,
        holder: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        # Pickle and Celery's result backends rebuild an error from its args alone.
        super().__init__(message, key, reason, holder, retry_after)
        self.key = key
        self.reason = reason
        self.holder = holder
        self.retry_after = retry_after

    def __str__(self) -> str:
        return str(self.args[0])


class LockBusy(_Refused):
    """The lock could not be had. ``retry_after`` is in seconds, and ``holder`` is a task id, if there is one."""


class TaskDropped(_Refused, TaskRevokedError):
    """The call was refused and will not run. It has the attributes of `LockBusy`."""
