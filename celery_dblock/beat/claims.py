"""Follows up a visit: it sends the slots that were claimed, confirms them, and announces what was sent and missed."""

import logging
import time

from celery import uuid

from celery_dblock import signals
from celery_dblock.beat import ledger
from celery_dblock.beat.entries import Entry
from celery_dblock.beat.sender import Sender, Unsendable
from celery_dblock.beat.sources.base import Source
from celery_dblock.beat.visits import Visit
from celery_dblock.stores.base import Record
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

    def follow_up(self, entry: Entry, visit: Visit, record: Record) -> tuple[bool, Record]:
        """Return whether any slot must be tried again, and the ledger as it is now."""
        answered = time.monotonic()
        for slot, count, reason in visit.missed:
            about = {"entry": entry.name, "slot": to_datetime(slot)}
            signals.slot_missed.send(self._scheduler, count=count, reason=reason, **about)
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
        about = {"entry": entry.name, "slot": to_datetime(claim.slot)}
        try:
            task_id = self._sender.send(entry, claim.slot, claim.token)
        except Unsendable as error:
            message = f"Entry {entry.name} cannot be sent: {error}"
            logs.log_trouble(f"unsendable {entry.name}", logging.ERROR, "entry_unsendable", message, entry=entry.name)
            signals.slot_missed.send(self._scheduler, count=1, reason="unsendable", **about)
            return True
        if task_id:
            lateness = (now - claim.slot) / SECOND + time.monotonic() - answered
            takeover = claim.attempt > 1
            signals.slot_sent.send(self._scheduler, task_id=task_id, lateness=lateness, takeover=takeover, **about)
        return task_id is not None
