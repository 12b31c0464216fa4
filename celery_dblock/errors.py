"""The errors that users see. Stored results name them by this module, so none may move or be renamed."""

from celery.exceptions import TaskRevokedError


class DblockError(Exception):
    """The base of every error in this package.

    Example::

        try:
            sync("acme")
        except DblockError as error:
            print("sync did not run:", error)
    """


class ConfigurationError(DblockError):
    """An option, a setting or a query is wrong. The message names the remedy.

    Example::

        try:
            with lock("report", app=app, interval="soon"):
                ...
        except ConfigurationError as error:
            print(error)
    """


class StoreUnavailable(DblockError):
    """The store gave no answer within ``dblock_timeout``.

    Example::

        try:
            status = sync.lock_status("acme")
        except StoreUnavailable:
            status = None
    """


class Contended(StoreUnavailable):
    """The store works, but is crowded. That is not an outage, so no call runs without its lock."""


class LeaseLost(DblockError):
    """The lease is lost, so another run may hold the lock. Only `Lease.check` raises this.

    Example::

        with lock("payout", app=app) as lease:
            try:
                lease.check()
            except LeaseLost:
                print("leaving the payout to whoever took over")
    """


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
        self.key, self.reason, self.holder, self.retry_after = key, reason, holder, retry_after

    def __str__(self) -> str:
        return str(self.args[0])


class LockBusy(_Refused):
    """A caller could not have the lock. `lock`, direct calls and ``lock_unique="raise"`` raise this.

    Attributes:
        key: The lock's key.
        reason: What was in the way, such as "held", "interval" or "rate".
        holder: The id of the task that was in the way, or None.
        retry_after: For how many seconds that will last, unless a lease is renewed.

    Example::

        try:
            with lock("report", app=app, interval="1h"):
                ...
        except LockBusy as busy:
            print("try again in", busy.retry_after, "seconds")
    """


class TaskDropped(_Refused, TaskRevokedError):
    """A call was refused and will not run. Its result's ``get()`` raises this. It has the attributes of `LockBusy`.

    Example::

        try:
            sync.delay("acme").get()
        except TaskDropped as dropped:
            print("dropped because of", dropped.reason)
    """
