"""A schedule entry, with its timetable and its options checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

from celery import Celery

from celery_dblock.beat.slots import Crontab, Timetable, UserWritten, overrides, timetable_of, zone_of
from celery_dblock.settings import checked, one_of, parse_catchup, suggestion
from celery_dblock.util.text import digest
from celery_dblock.util.times import parse_zone
from celery_dblock.util.units import MINUTE, SECOND, brief, to_moment

OPTIONS = ("dblock_catchup", "dblock_every_replica", "dblock_timezone")


@dataclass(eq=False)
class Entry:
    name: str
    message: Any
    """Celery's own entry, which has the task, its arguments and its options."""
    timetable: Timetable
    catchup: str = "latest"
    every_replica: bool = False
    max_lateness: int | None = None
    last_run_at: int | None = None
    """The last run that the user has given. It counts only when the store first sees the entry."""
    zone: tzinfo = timezone.utc
    one_off: str | None = None
    """For a one-off, this changes each time that the user sets it up to fire. Each value fires once."""

    # Only django-celery-beat's rows have these.
    not_before: int = 0
    not_after: int | None = None
    has_never_run: bool = False

    # Only stored entries have these.
    begins_after: int = 0
    """Where its slots start if the store has no ledger for it yet."""
    read_at: int = 0
    """When it was read. It may have changed since, so it says nothing about later slots."""

    # The rest is this replica's own knowledge of the entry.
    loaded_at: int = 0
    """When this replica first loaded this definition, by the store's clock."""
    is_new: bool = False
    """It was added or enabled while this replica ran, so it has nothing to catch up on."""
    last_seen: int = 0
    """The ledger's cursor at the last visit. If the store loses the record, the slots go on from here."""
    is_removed: bool = False
    """It is no longer scheduled, but is still visited until its open claims are dealt with."""
    fingerprint: str = field(init=False)
    """Equal on replicas that have the same schedule for this entry."""
    _attributes: str = field(init=False, default="")

    def __post_init__(self) -> None:
        self.fingerprint = digest(self.timetable.definition)[:16]
        if isinstance(self.timetable, UserWritten):
            # Take these before the class is first asked, as it may keep state. An address differs between processes.
            texts = (f"{name}={value}" for name, value in getattr(self.message.schedule, "__dict__", {}).items())
            self._attributes = " ".join(sorted(text for text in texts if " at 0x" not in text))

    @property
    def settings(self) -> str:
        """Changes when a user-written schedule is given other arguments, which its fingerprint does not."""
        return digest(f"{self.fingerprint} {self.one_off} {self._attributes}")[:16]

    def is_overdue(self, sent: int | None) -> bool:
        """Return whether this is a row with a start time that still awaits its first run, given its latest slot."""
        return self.has_never_run and (sent or 0) < self.not_before

    @property
    def queue(self) -> str:
        app = self.message.app
        return str(self.message.options.get("queue") or app.conf.task_default_queue)


def entry_of(
    app: Celery, message: Any, default_catchup: str, last_run_at: object = None, is_always_asked: bool = False
) -> Entry:
    """`is_always_asked` says that the scheduler has an ``is_due`` of its own, which then decides for every entry."""
    own_zone = zone_in(message.options)
    zone = own_zone or zone_of(message.schedule, app.timezone)
    timetable = timetable_of(message.schedule, app.timezone, zone)
    if isinstance(timetable, Crontab):
        # A crontab that can never match raises here, so that it is reported once and not at every visit.
        timetable.next_after(to_moment(app.now()))
    if is_always_asked or overrides(message, "is_due"):
        timetable = UserWritten(timetable.definition)
    if own_zone and isinstance(timetable, UserWritten):
        raise ValueError("dblock_timezone has no effect where your own code says when an entry is due: remove it")
    entry = with_options(Entry(str(message.name), message, timetable, zone=zone), default_catchup)
    entry.last_run_at = None if last_run_at is None else checked("last_run_at", last_run_at, _parse_time)
    return entry


def with_options(entry: Entry, default_catchup: str) -> Entry:
    """Check the options of an entry's message, and set the fields that they decide."""
    options = entry.message.options
    if unknown := [name for name in options if name.startswith("dblock_") and name not in OPTIONS]:
        raise ValueError(f"there is no option {unknown[0]}: {suggestion(unknown[0], OPTIONS)}")
    entry.catchup = checked("dblock_catchup", options.get("dblock_catchup", default_catchup), parse_catchup)
    every_replica = options.get("dblock_every_replica", False)
    entry.every_replica = checked("dblock_every_replica", every_replica, one_of(True, False))
    bounds = [MINUTE] if entry.catchup == "none" else []
    if (deadline := entry.message.app.conf.beat_cron_starting_deadline) is not None:
        bounds.append(max(round(deadline * SECOND), SECOND))
    entry.max_lateness = min(bounds, default=None)
    return entry


def zone_in(options: Mapping[str, Any]) -> ZoneInfo | None:
    given = options.get("dblock_timezone")
    return None if given is None else checked(f"dblock_timezone={brief(given)}", given, parse_zone)


def _parse_time(value: object) -> int:
    if not isinstance(value, datetime):
        raise ValueError("give a datetime")
    # Celery takes a time with no zone for UTC. The ledger's times start after 1970.
    return max(to_moment(value if value.tzinfo else value.replace(tzinfo=timezone.utc)), 1)
