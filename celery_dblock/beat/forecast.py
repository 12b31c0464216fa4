"""Works out an entry's slots from its definition and its ledger, without writing or sending anything."""

from collections.abc import Iterator
from datetime import timedelta

from celery import schedules

from celery_dblock.beat import cron_text, visits
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.ledger import Ledger
from celery_dblock.beat.slots import Clocked, Interval, RelativeInterval, Solar, UserWritten
from celery_dblock.beat.sources.store import StoredEntry
from celery_dblock.beat.stored.schedules import Edited
from celery_dblock.util.units import LONGEST, MINUTE, spell_duration, to_datetime


def slots_after(entry: Entry, ledger: Ledger, now: int, after: int) -> Iterator[int]:
    """Yield the times after `after` at which the entry's present schedule matches, be they past or to come."""
    timetable = entry.timetable
    cursor = ledger.cursor or (timetable.resume_after(entry.last_run_at, now) if entry.last_run_at else 0)
    if isinstance(timetable, Edited):
        cursor, timetable = timetable.grid, timetable.current
    last = max(after, entry.not_before - 1)
    if isinstance(timetable, Interval) and (grid := max(cursor, entry.not_before)):
        last -= (last - grid) % timetable.period
    elif isinstance(timetable, RelativeInterval) and 0 < cursor < last:
        last = [cursor, *timetable.due(cursor, last)[0]][-1]
    elif isinstance(timetable, Solar):
        last -= 2 * MINUTE  # Its search starts a minute late.
    end = entry.not_after or after + LONGEST
    while (slot := timetable.next_after(last)) is not None and (last := slot) < end:
        if slot > after:
            yield slot


def slots_to_come(entry: Entry, ledger: Ledger, now: int, after: int) -> Iterator[int]:
    """Do as `slots_after` does, but only for the slots that a beat would send."""
    if ledger.is_paused or isinstance(entry.timetable, UserWritten):
        return
    if entry.last_run_at:
        after = max(after, ledger.cursor or entry.timetable.resume_after(entry.last_run_at, now))
    for slot in slots_after(entry, ledger, now, after):
        yield slot
        if entry.one_off:
            return


def earliest_unsent(entry: Entry, ledger: Ledger, now: int) -> int | None:
    """Return the next slot that beats have to send, if a beat has seen the entry with the schedule that it has here."""
    is_known = entry.fingerprint in (ledger.fingerprint, ledger.edit and ledger.edit[0])
    if not (ledger.cursor and is_known) or ledger.is_paused or entry.every_replica:
        return None
    upcoming = None if visits.has_ended(ledger, now, entry) else visits.next_slot(ledger, now, entry)
    # Slots from before the end of a pause are only dealt with at the next visit.
    resumed = max((each["until"] or 0 for each in ledger.pauses), default=0)
    upcoming = upcoming and max(upcoming, resumed)
    return min(filter(None, [upcoming, *(claim.slot for claim in ledger.claims if claim.attempt > 1)]), default=None)


def describe(entry: Entry) -> str:
    """Spell an entry's schedule, if possible as `Schedules.save` takes it."""
    schedule, timetable = entry.message.schedule, entry.timetable
    if isinstance(entry, StoredEntry) and entry.saved.definition.schedule[0] == "cron":
        return str(entry.saved.definition.schedule[1])
    if isinstance(timetable, UserWritten):
        return type(schedule).__name__
    if isinstance(timetable, Clocked):
        return to_datetime(timetable.at).astimezone(entry.zone).isoformat()
    if isinstance(schedule, schedules.crontab):
        return cron_text.spell(schedule)
    if isinstance(schedule, schedules.solar):
        return f"{schedule.event} at {schedule.lat}, {schedule.lon}"
    return spell_duration(schedule.run_every // timedelta(microseconds=1))
