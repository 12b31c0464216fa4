"""Visits the stored entries whose reminders are due. When nothing is, that costs one small query a second."""

import logging
import time
from collections import deque

from celery import beat

from celery_dblock.beat import gaps, ledger, visits
from celery_dblock.beat.claims import ClaimSender, new_token
from celery_dblock.beat.ledger import CLAIM_TIME, Ledger
from celery_dblock.beat.sender import Sender
from celery_dblock.beat.sources.store import StoredEntry, StoreSource
from celery_dblock.beat.stored import reminders
from celery_dblock.beat.stored.catalog import LONGEST_SAVE, time_of
from celery_dblock.beat.stored.reminders import Reminder
from celery_dblock.errors import StoreUnavailable
from celery_dblock.stores.items import CollectionsDenied, Item, Range
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.telemetry import logs
from celery_dblock.util import jitter
from celery_dblock.util.units import MILLISECOND, SECOND

_PAGE = 100
_POLL_EVERY = 1.0
_AFTER_TROUBLE = 0.5
_AFTER_DENIAL = 30.0
_WHILE_SAVING = SECOND // 4
_WHILE_UNREADABLE = 20 * SECOND

NAME_IS_TAKEN = "beat_schedule or django-celery-beat has an entry of that name too: delete the stored one"


class StoredAgenda:
    """Replicas share the work: each puts a reminder off for a moment before it visits, so that the others pass it."""

    def __init__(self, store: Store, sender: Sender, source: StoreSource, scheduler: beat.Scheduler) -> None:
        self._store, self._sender, self._source, self._scheduler = store, sender, source, scheduler
        self._claims = ClaimSender(store, sender, source, scheduler)
        self._due: deque[Item] = deque()
        self._poll_at = 0.0
        self._clock_offset: int | None = None
        self._to_patrol: Range | None = None

    def work(self, until: float) -> float:
        """Visit the entries that are due, stopping at `until`. Returns the time at which there is more to do."""
        try:
            while self._poll_at <= time.monotonic() < until:
                if not self._due:
                    self._poll()
                elif self._sender.is_ready():
                    self._answer(self._due.popleft())
                else:
                    self._rest(_AFTER_TROUBLE)
        except StoreUnavailable:
            self._rest(_AFTER_TROUBLE)
        except CollectionsDenied as denial:
            if self._clock_offset is not None:
                logs.log_trouble("rights to entries", logging.WARNING, "store_failed", str(denial))
            self._rest(_AFTER_DENIAL)
        return self._poll_at

    def _rest(self, seconds: float) -> None:
        self._due.clear()
        self._poll_at = time.monotonic() + jitter.around(seconds)

    def _poll(self) -> None:
        estimate = self._store.clock()
        horizon = estimate + round(2 * _POLL_EVERY * SECOND) if estimate else None
        [items], now = self._store.collections.read(reminders.earliest(self._store, _PAGE, horizon))
        times = [reminder.due if (reminder := self._read(item)) else None for item in items]
        self._due += (item for item, due in zip(items, times, strict=True) if due is not None and due <= now)
        wait = min([_POLL_EVERY, *((due - now) / SECOND for due in times if due is not None)])
        self._follow_clock_back(now)
        self._poll_at = time.monotonic() + (0 if self._to_patrol else wait)

    def _read(self, item: Item) -> Reminder | None:
        try:
            return Reminder.of(item)
        except (TypeError, ValueError):
            problem = f"The reminder {item.position} is damaged, and is removed: delete its entry, and save it again"
            logs.log(logging.ERROR, "entry_invalid", problem)
            self._store.collections.remove([item])
            return None

    def _follow_clock_back(self, now: int) -> None:
        """A reminder that was set while the store's clock was ahead would leave out the slots that were skipped.

        So look through them all after a step back, and at the start, since there may have been one before it.
        """
        before, self._clock_offset = self._clock_offset, now - round(time.monotonic() * SECOND)
        if before is None or self._clock_offset < before - gaps.SMALL_STEP:
            self._to_patrol = reminders.earliest(self._store, 10 * _PAGE)
        if within := self._to_patrol:
            [items], now = self._store.collections.read(within)
            for item in items:
                if (reminder := self._read(item)) and reminder.set_at > now:
                    self._store.collections.replace(item, reminder._replace(due=now, set_at=now).item(self._store))
            self._to_patrol = within.after(items[-1].position) if len(items) == within.limit else None

    def _answer(self, item: Item) -> None:
        reminder = Reminder.of(item)
        now = max(self._store.clock(), reminder.due)
        # The random part keeps it apart from any other reminder of the entry, whose position it could not take.
        mine = reminder.put_off(now + CLAIM_TIME + round(jitter.around(MILLISECOND)), now).item(self._store)
        if self._store.collections.replace(item, mine):
            reminders.move(self._store, mine, self._next_after(reminder))

    def _next_after(self, reminder: Reminder) -> Reminder | None:
        """Deal with a reminder, and return the one that is to follow it."""
        item, now = self._source.catalog.find(name := reminder.name)
        is_taken = name in self._scheduler.schedule
        try:
            if item is None:
                if not is_taken:
                    self._source.catalog.retire(name, now)
                return None
            if is_taken:
                raise ValueError(NAME_IS_TAKEN)
            if entry := self._source.load(item, now):
                return self._visit_if_settled(entry, reminder, now)
        except StoreUnavailable:
            raise
        except Exception as error:
            self._source.report(name, error)
        return reminder.put_off(now + _WHILE_UNREADABLE, now)

    def _visit_if_settled(self, entry: StoredEntry, reminder: Reminder, now: int) -> Reminder | None:
        if reminder.revision > entry.saved.revision and now < time_of(reminder.revision) + LONGEST_SAVE:
            return reminder._replace(due=now + _WHILE_SAVING)
        if entry.saved.since > now + gaps.SMALL_STEP:
            self._source.catalog.begin_now(entry.item, entry.saved, now)
            return reminder._replace(due=now, set_at=now)
        return self._visit(entry, reminder)

    def _visit(self, entry: StoredEntry, reminder: Reminder) -> Reminder | None:
        entry.begins_after = max(entry.begins_after, reminder.cursor)
        rule = as_rule(Ledger, visits.visit, entry, new_token(), True)
        visit, record = self._store.update(ledger.key_of(entry.name), rule)
        reminder = reminder._replace(revision=entry.saved.revision, cursor=visit.last)
        if self._claims.follow_up(entry, visit, record)[0]:
            return reminder.put_off(visit.now + SECOND, visit.now)
        # After its one run an entry needs another look, since it is not removed if it has just been saved again.
        due = visit.now if visit.has_ended and not visit.is_paused else visit.next_visit
        late_since = reminder.late_since if visit.has_open_claims else 0
        return None if due is None else reminder._replace(due=due, set_at=visit.now, late_since=late_since)
