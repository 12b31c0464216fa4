"""Singleton tasks, cluster-wide rate limits and replicated beat for Celery, on the database you already have."""

import importlib
from typing import TYPE_CHECKING

from celery_dblock.errors import ConfigurationError, DblockError, LeaseLost, LockBusy, StoreUnavailable, TaskDropped
from celery_dblock.worker import patches

if TYPE_CHECKING:
    from celery_dblock.control.locks import Locks
    from celery_dblock.control.schedules import Schedules
    from celery_dblock.locks.lease import Lease
    from celery_dblock.locks.limit import Limit
    from celery_dblock.locks.named import lock
    from celery_dblock.locks.status import LockStatus
    from celery_dblock.rows import claim_rows
    from celery_dblock.tasks.base import SingletonTask, ThrottledTask

__all__ = [
    "ConfigurationError",
    "DblockError",
    "Lease",
    "LeaseLost",
    "Limit",
    "LockBusy",
    "LockStatus",
    "Locks",
    "Schedules",
    "SingletonTask",
    "StoreUnavailable",
    "TaskDropped",
    "ThrottledTask",
    "claim_rows",
    "lock",
]

# Every celery command imports this package, and most need none of these. So each is imported on first use.
_LAZY = {
    "Lease": "locks.lease",
    "Limit": "locks.limit",
    "LockStatus": "locks.status",
    "Locks": "control.locks",
    "Schedules": "control.schedules",
    "SingletonTask": "tasks.base",
    "ThrottledTask": "tasks.base",
    "claim_rows": "rows",
    "lock": "locks.named",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # History hears of lost leases by a signal, since the layers that know of them do not import it.
        importlib.import_module(f"{__name__}.history.recorder")
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
        return globals()[name]


patches.install()
