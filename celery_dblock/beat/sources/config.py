"""Entries from the app's configuration."""

from celery import beat

from celery_dblock.beat.entries import Entry
from celery_dblock.beat.sources.base import ReportProblem, Source


class ConfigSource(Source):
    """The entries that Celery's scheduler has read from ``beat_schedule``, and any that were added to it since."""

    def __init__(self, scheduler: beat.Scheduler, report_problem: ReportProblem) -> None:
        super().__init__(scheduler.app, report_problem)
        self._scheduler = scheduler
        self._known: dict[int, tuple[beat.ScheduleEntry, Entry | None]] = {}

    def changed_entries(self) -> list[Entry] | None:
        messages = self._scheduler.schedule.values()
        if list(map(id, messages)) == list(self._known) and self._known:
            return None
        self._known = {id(each): self._known.get(id(each)) or (each, self._entry(each)) for each in messages}
        return [entry for _, entry in self._known.values() if entry]
