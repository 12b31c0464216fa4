"""The scheduler for django-celery-beat's tables."""

from django.db import close_old_connections

from celery_dblock.beat import entries
from celery_dblock.beat.scheduler import Scheduler
from celery_dblock.beat.sources.base import log_problem
from celery_dblock.beat.sources.django import DjangoSource, RowEntry

__all__ = ["DatabaseScheduler"]


class DatabaseScheduler(Scheduler):
    """A beat scheduler that sends each slot of the enabled ``PeriodicTask`` rows once, however many replicas run it.

    Celery makes it, with the arguments of its own ``Scheduler``. It needs the extra ``django``.

    Example::

        CELERY_BEAT_SCHEDULER = "celery_dblock.beat.django:DatabaseScheduler"
    """

    Entry = RowEntry

    def setup_schedule(self) -> None:
        """There is nothing to read until the first tick."""

    def sync(self) -> None:
        """There is nothing to save. Close the database connections that are past their age."""
        close_old_connections()

    def _make_source(self) -> DjangoSource:
        rows = DjangoSource(self.app, log_problem, self.Entry)
        rows.copy_beat_schedule()
        return rows

    def _show(self, current: list[entries.Entry]) -> None:
        self.schedule = {entry.name: entry.message for entry in current}
