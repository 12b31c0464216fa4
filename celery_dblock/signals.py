"""Celery signals for what happens to locks, calls and slots. A receiver must take ``**kwargs``.

For locks and calls the sender is the task, or None for `lock`. For slots it is the scheduler.

Example::

    @signals.task_dropped.connect
    def count_drop(sender, key, reason, **kwargs):
        print(sender.name, "was dropped on", key, "because of", reason)
"""

from celery.utils.dispatch import Signal

__all__ = [
    "lock_acquired",
    "lock_lost",
    "lock_released",
    "slot_missed",
    "slot_sent",
    "store_failed",
    "task_deferred",
    "task_dropped",
]

lock_acquired = Signal(name="lock_acquired", providing_args=["key", "task_id", "token"])
"""A run has the lock on `key`, with the fencing `token`. `task_id` is None for a direct call and for `lock`."""

lock_released = Signal(name="lock_released", providing_args=["key", "task_id", "token", "held"])
"""A run has given its lock back, after `held` seconds."""

lock_lost = Signal(name="lock_lost", providing_args=["key", "task_id", "token"])
"""A run has lost its lease, so another may overlap it. This may be sent from a background thread."""

task_dropped = Signal(name="task_dropped", providing_args=["key", "task_id", "reason", "holder"])
"""A call will not run. `reason` and `holder` are as for `LockBusy`."""

task_deferred = Signal(name="task_deferred", providing_args=["key", "task_id", "reason", "holder", "delay"])
"""A call must wait for about `delay` seconds. This comes once if it is parked, or for each trip to the broker."""

slot_sent = Signal(name="slot_sent", providing_args=["entry", "slot", "task_id", "lateness", "takeover"])
"""A beat has sent `entry` for the time `slot`, `lateness` seconds after it. With `takeover`, another had claimed it."""

slot_missed = Signal(name="slot_missed", providing_args=["entry", "slot", "count", "reason"])
"""A beat has skipped `count` slots up to `slot`. `reason` is "catchup", "late", "paused", "unsendable" or
"forgotten"."""

store_failed = Signal(name="store_failed", providing_args=["store", "error"])
"""An operation on the store was given up with `error`. `store` is its URL without secrets, and the sender is None."""

# These two are only for this package's logs and metrics.
store_answered = Signal(name="store_answered", providing_args=["seconds"])
store_recovered = Signal(name="store_recovered", providing_args=["store"])

# This one is only for its history. The sender is the store, and `action` is "lost" or "killed".
lease_ended = Signal(name="lease_ended", providing_args=["action", "key", "task_id", "reason", "holder"])
