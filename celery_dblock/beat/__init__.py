"""Which slot is due, and who sends it."""

from celery_dblock.beat.scheduler import Scheduler

__all__ = ["Scheduler"]
