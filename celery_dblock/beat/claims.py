"""Follows up a visit: it sends the slots that were claimed, confirms them, and announces what was sent and missed."""

import logging
import time

from celery import uuid

from celery_dblock import signals
from celery_dblock.beat import ledger
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.sender import Sender, Unsendable
from celery_dblock.beat.sources.base import Source
from celery_dblock.beat.visits import Missed, Visit
from celery_dblock.history import recorder
from celery_dblock.stores.base import Record
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.rules import as_rule
from celery_dblock.stores.store import Store
from celery_dblock.telemetry import logs
from celery_dblock.util.units import SECOND, to_datetime


def new_token() -> str:
    """The ledger adds two digits for each claim. That makes each token a whole UUID, which serves as the task id."""
    return uuid()[:-2]


class ClaimSender:
    def __init__(self, store: Store, sender: Sender, source: Source, scheduler: object) -> None:
        self._store, self._sender, self._source, self._scheduler = store, sender, source, scheduler
        self._shared = store_for(source.app)
        """History goes here, even if the ledgers are in a store that is private to this replica."""

    def follow_up(self, entry: Entry, visit: Visit, record: Record) -> tuple[bool, Record]:
        """Return whether any slot must be tried again, and the ledger as it is now."""
        answered = time.monotonic()
        for missed in visit.missed:
            self._announce(entry, missed)
        failed = [claim for claim in visit.claims if not self._send(entry, claim, visit.now, answered)]
        if visit.claims:
            done = [claim for claim in visit.claims if claim not in failed]
            confirm = as_rule(ledger.Ledger, ledger.confirm, done, failed)
            record = self._store.update(ledger.key_of(entry.name), confirm, record)[1]
        if visit.has_ended and not failed:
            self._source.on_ended(entry, visit.one_off_slot, visit.is_paused)
        return bool(failed), record

    def _send(self, entry: Entry, claim: ledger.Claim, now: int, answered: float) -> bool:
        """Returns False if the slot must be tried again."""
        self._source.on_claimed(entry, claim)
        try:
            task_id = self._sender.send(entry, claim.slot, claim.token)
        except Unsendable as error:
            message = f"Entry {entry.name} cannot be sent: {error}"
            logs.log_trouble(f"unsendable {entry.name}", logging.ERROR, "entry_unsendable", message, entry=entry.name)
            self._announce(entry, Missed(claim.slot, 1, "unsendable"))
            return True
        if task_id:
            lateness = (now - claim.slot) / SECOND + time.monotonic() - answered
            takeover = claim.attempt > 1
            reason = "takeover" if takeover else None
            recorder.note(self._shared, "sent", entry=entry.name, slot=claim.slot, task_id=task_id, reason=reason)
            about = {"entry": entry.name, "slot": to_datetime(claim.slot)}
            signals.slot_sent.send(self._scheduler, task_id=task_id, lateness=lateness, takeover=takeover, **about)
        return task_id is not None

    def _announce(self, entry: Entry, missed: Missed) -> None:
        slot, count, reason = missed
        recorder.note(self._shared, "missed", entry=entry.name, slot=slot, count=count, reason=reason)
        signals.slot_missed.send(self._scheduler, entry=entry.name, slot=to_datetime(slot), count=count, reason=reason)
