"""What a running task can ask about its lock."""

from celery_dblock.errors import LeaseLost
from celery_dblock.locks.renewal import LeaseKeeper


class Lease:
    """A run's right to its lock. A bound task has one as ``self.lease``, and `lock` yields one.

    A run without a lock has a lease too. Its token is None, and it is never lost.

    Example::

        @app.task(base=SingletonTask, bind=True)
        def charge(self, invoice):
            self.lease.check()  # Stop if another run may have taken over.
            return f"charged {invoice} with token {self.lease.token}"
    """

    def __init__(self, keeper: LeaseKeeper | None) -> None:
        self._keeper = keeper

    @property
    def token(self) -> int | None:
        """A fencing token, which only grows for one key. Have what you write to reject a smaller one than it has seen.

        Example::

            with lock("ledger", app=app) as lease:
                print("writing with token", lease.token)
        """
        return self._keeper.holder.token if self._keeper else None

    @property
    def lost(self) -> bool:
        """Whether the lock is someone else's, or may be. If the lease has expired, this first tries to renew it.

        Example::

            with lock("import", app=app) as lease:
                for page in range(3):
                    if lease.lost:
                        break
        """
        return self._keeper is not None and not self._keeper.is_held()

    def check(self) -> None:
        """Raise `LeaseLost` if the lease is lost or released. Call it before a step that must not happen twice.

        Example::

            with lock("payout", app=app) as lease:
                lease.check()
        """
        if self._keeper is not None and self._keeper.is_released:
            raise LeaseLost(f"The lease on {self._keeper.key} has been released: another run may hold the lock")
        if self._keeper is not None and self.lost:
            raise LeaseLost(f"The lease on {self._keeper.key} is lost: another run may hold the lock")
