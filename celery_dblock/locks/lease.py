"""What a running task can ask about its lock."""

from celery_dblock.errors import LeaseLost
from celery_dblock.locks import settlement
from celery_dblock.locks.limit import Limit
from celery_dblock.locks.needs import Needs, parse_cost
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.settings import checked
from celery_dblock.util.units import brief


class Lease:
    """A run's right to its lock. A bound task has one as ``self.lease``, and `lock` yields one.

    A run without a lock has a lease too. Its token is None, and it is never lost.

    Example::

        @app.task(base=SingletonTask, bind=True)
        def charge(self, invoice):
            self.lease.check()  # Stop if another run may have taken over.
            return f"charged {invoice} with token {self.lease.token}"
    """

    def __init__(self, keeper: LeaseKeeper | None, needs: Needs | None = None) -> None:
        self._keeper, self._needs = keeper, needs

    @property
    def token(self) -> int | None:
        """A fencing token, which only grows for one key. Have what you write to reject a smaller one than it has seen.

        With shared limits it is that of the task's own key, or else of its first limit.

        Example::

            with lock("ledger", app=app) as lease:
                print("writing with token", lease.token)
        """
        return self._keeper.holder.token if self._keeper else None

    @property
    def lost(self) -> bool:
        """Whether any of the run's locks is someone else's, or may be. This first tries to renew an expired lease.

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
            key = next((other.key for other in self._keeper.others if not other.is_held()), self._keeper.key)
            raise LeaseLost(f"The lease on {key} is lost: another run may hold the lock")

    def settle(self, limit: Limit, cost: int) -> None:
        """Replace the cost that the run was admitted with by its true cost. The difference is refunded or charged.

        If the store is down, that is done in the background. A run that took none of a concurrency cannot add any.

        Args:
            limit: One of the run's limits.
            cost: A whole number from 0.

        Example::

            tokens = Limit("llm-tokens", rate="20000/m", cost=4000)
            with lock(tokens, app=app) as lease:
                lease.settle(tokens, 1250)
        """
        cost = checked(f"settle(cost={brief(cost)})", cost, parse_cost)
        key = self._needs and self._needs.key_of(limit)
        if self._keeper and key:
            settle = settlement.settle_weight if limit.rate is None else settlement.settle_rate
            settle(self._keeper.at(key), cost)
