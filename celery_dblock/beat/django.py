"""The scheduler for django-celery-beat's tables."""

from django.db import close_old_connections

from celery_dblock.beat.scheduler import Scheduler
from celery_dblock.beat.sources.base import log_complaint
from celery_dblock.beat.sources.django import RowDefinitions

__all__ = ["DatabaseScheduler"]


class DatabaseScheduler(Scheduler):
    """Sends each slot of the enabled ``PeriodicTask`` rows once, however many replicas there are."""

    def setup_schedule(self) -> None:
        """There is nothing to read until the first tick."""

    def sync(self) -> None:
        close_old_connections()

    def _definitions(self) -> RowDefinitions:
        rows = RowDefinitions(self.app, log_complaint)
        rows.copy_beat_schedule()
        return rows
