"""Celery signals for what happens to locks, calls and slots. docs/reference.md describes the arguments."""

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

lock_acquired = Signal(name="lock_acquired", providing_args={"key", "task_id", "token"})
lock_released = Signal(name="lock_released", providing_args={"key", "task_id", "token", "held"})
lock_lost = Signal(name="lock_lost", providing_args={"key", "task_id", "token"})
task_dropped = Signal(name="task_dropped", providing_args={"key", "task_id", "reason", "holder"})
task_deferred = Signal(name="task_deferred", providing_args={"key", "task_id", "reason", "holder", "delay"})
slot_sent = Signal(name="slot_sent", providing_args={"entry", "slot", "task_id", "lateness", "takeover"})
slot_missed = Signal(name="slot_missed", providing_args={"entry", "slot", "count", "reason"})
store_failed = Signal(name="store_failed", providing_args={"store", "error"})

# For this package's logs and metrics only.
store_answered = Signal(name="store_answered", providing_args={"seconds"})
store_recovered = Signal(name="store_recovered", providing_args={"store"})
