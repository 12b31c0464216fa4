"""Visits the entries that a beat has loaded, each only when something may be due, so that idling costs little."""

import contextlib
import heapq
import itertools
import logging
import math
import time
from collections.abc import Iterable

from celery import uuid

from celery_dblock.beat import asking, ledger, pauses, visits
from celery_dblock.beat.claims import ClaimSender, new_token
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.questioner import Questioner
from celery_dblock.beat.sender import Sender
from celery_dblock.beat.slots import UserWritten
from celery_dblock.beat.sources.base import Source
from celery_dblock.errors import StoreUnavailable
from celery_dblock.stores.base import Record
from celery_dblock.stores.retrying import within
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.telemetry import logs
from celery_dblock.util import jitter
from celery_dblock.util.units import SECOND

_LONGEST_SLEEP = 600.0
"""An entry is looked at this often in any case, since this host's clock and the store's drift apart."""

_AFTER_TROUBLE = 1.0
_TIME_TO_READ_A_PAUSE = 0.5


class Agenda:
    """Keeps the entries in order of their next visit. A visit claims the due slots, sends them, and confirms them.

    If `store` is private to this replica, `shared` is the one that has the entries' pauses.
    """

    def __init__(
        self, store: Store, sender: Sender, source: Source, scheduler: object, shared: Store | None = None
    ) -> None:
        self._store, self._shared = store, shared
        self._claims = ClaimSender(store, sender, source, scheduler)
        self._sender = sender
        self._source = source
        self._scheduler = scheduler
        self._entries: dict[str, Entry] = {}
        self._loaded: dict[str, float] = {}
        self._records: dict[str, Record] = {}
        self._questioners: dict[str, Questioner] = {}
        self._replica = uuid()
        self._heap: list[tuple[float, int, Entry]] = []
        self._order = itertools.count()
        self._paused_until = 0.0
        self._is_first_load = True

    def load(self, current: Iterable[Entry]) -> None:
        """Replace the entries. An unchanged entry must be the same object as before."""
        now, gone = time.monotonic(), dict(self._entries)
        for entry in current:
            if (old := gone.pop(entry.name, None)) is entry:
                continue
            has_same_slots = old and (old.fingerprint, old.not_before) == (entry.fingerprint, entry.not_before)
            if old and has_same_slots and not old.is_removed:
                entry.loaded_at, entry.is_new, entry.last_seen = old.loaded_at, old.is_new, old.last_seen
            else:
                entry.is_new = not self._is_first_load and entry.last_run_at is None
                self._loaded[entry.name] = now
            if not isinstance(entry.timetable, UserWritten):
                self._questioners.pop(entry.name, None)
            elif not (old and entry.name in self._questioners and old.settings == entry.settings):
                self._questioners[entry.name] = Questioner(self._scheduler, self._replica)
            self._entries[entry.name] = entry
            self._plan(entry, now)
        for entry in gone.values():
            entry.is_removed = True
        self._is_first_load = False

    def work(self, until: float) -> float:
        """Visit the entries that are due, stopping at `until`. Returns the time at which there is more to do."""
        while self._heap and max(self._heap[0][0], self._paused_until) <= time.monotonic() < until:
            entry = heapq.heappop(self._heap)[2]
            if self._entries.get(entry.name) is not entry:
                continue
            try:
                self._visit(entry)
            except StoreUnavailable:
                self._pause(entry)
            except Exception as error:
                self._source.report(entry.name, error)
                self._plan(entry, time.monotonic() + 5 * _AFTER_TROUBLE)
        return max(self._heap[0][0], self._paused_until) if self._heap else math.inf

    def _plan(self, entry: Entry, due: float) -> None:
        heapq.heappush(self._heap, (due, next(self._order), entry))

    def _pause(self, entry: Entry) -> None:
        """Hold off all entries for a moment, because the store or the broker is down."""
        self._paused_until = time.monotonic() + jitter.around(_AFTER_TROUBLE) / 2
        self._plan(entry, time.monotonic())

    def _visit(self, entry: Entry) -> None:
        key, can_send = ledger.key_of(entry.name), self._sender.is_ready()
        if not can_send and entry.last_seen:
            self._pause(entry)
            return
        if not entry.loaded_at:
            now = self._store.clock() or self._store.read(key)[1]
            entry.loaded_at = now - round((time.monotonic() - self._loaded[entry.name]) * SECOND)
        if self._shared:
            self._copy_pauses(key, self._shared)
        visit, question, record = self._claim(entry, can_send)
        answered = time.monotonic()
        _learn(entry, visit)
        _warn_if_shared(entry, visit)
        failed, self._records[entry.name] = self._claims.follow_up(entry, visit, record)

        wait = math.inf if visit.next_visit is None else (visit.next_visit - visit.now) / SECOND
        if failed:
            wait = 0
        elif question:
            questioner = self._questioners[entry.name]
            questioner.ask_if_time(entry, question, answered)
            wait = 0 if questioner.yes else min(wait, questioner.asks_at - answered)
        if entry.is_removed and wait == math.inf:
            del self._entries[entry.name], self._records[entry.name], self._loaded[entry.name]
            self._questioners.pop(entry.name, None)
        else:
            self._plan(entry, answered + min(wait, jitter.around(_LONGEST_SLEEP)))

    def _copy_pauses(self, key: str, shared: Store) -> None:
        """Such an entry must not depend on the store, so in an outage it stays as it was."""
        with contextlib.suppress(StoreUnavailable), within(_TIME_TO_READ_A_PAUSE):
            self._store.update(key, as_rule(ledger.Ledger, pauses.copy, ledger.Ledger(*shared.read(key)).pauses))

    def _claim(self, entry: Entry, can_send: bool) -> tuple[visits.Visit, asking.Question | None, Record]:
        key, known, token = ledger.key_of(entry.name), self._records.pop(entry.name, None), new_token()
        if (questioner := self._questioners.get(entry.name)) is None:
            visit, record = self._store.update(key, as_rule(ledger.Ledger, visits.visit, entry, token, can_send), known)
            return visit, None, record
        rule = as_rule(ledger.Ledger, asking.visit, entry, token, can_send, questioner.replica())
        (visit, question), record = self._store.update(key, rule, known)
        # Until here, an outage leaves the yes for the next visit. The class might not say it again.
        questioner.yes = None
        return visit, question, record


def _learn(entry: Entry, visit: visits.Visit) -> None:
    entry.last_seen = visit.last
    # It was loaded in the future only if the store's clock has since gone back.
    entry.loaded_at = min(entry.loaded_at, visit.now)
    # What holds only until the first run must not come back into force if the store loses the record.
    if visit.sent:
        entry.last_run_at, entry.has_never_run = None, entry.is_overdue(visit.sent)


def _warn_if_shared(entry: Entry, visit: visits.Visit) -> None:
    if visit.other_queue:
        message = (
            f"Entry {entry.name} was last sent to the queue {visit.other_queue}, not {entry.queue}. "
            "If another app shares this store, give each its own dblock_namespace"
        )
        logs.log_trouble(f"queue {entry.name}", logging.WARNING, "entry_shared", message, entry=entry.name)
