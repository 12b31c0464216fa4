"""Stands in for a beat under the test fixture. It claims slots as a real one does, and sends none."""

from celery import Celery

from celery_dblock.beat import ledger, visits
from celery_dblock.beat.claims import new_token
from celery_dblock.control.entries import Entries
from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.rules import as_rule


def run_beat(app: Celery, began: int) -> list[str]:
    """Return an entry's name for each slot that a beat would have sent since the last call, or else since `began`."""
    entries, sent = Entries(app), []
    for source, entry in list(entries.each()):
        # A beat that had been running all the time would never have had to catch up.
        entry.catchup, entry.max_lateness, entry.begins_after = "all", None, began
        entry.loaded_at = entry.read_at = entries.ledger_of(entry.name)[1]
        key = ledger.key_of(entry.name)
        while True:
            visit, _ = entries.store.update(key, as_rule(ledger.Ledger, visits.visit, entry, new_token(), True))
            entries.store.update(key, as_rule(ledger.Ledger, ledger.confirm, visit.claims, []))
            sent += [(claim.slot, entry.name) for claim in visit.claims]
            if not (visit.claims or visit.missed):
                break
        if visit.has_ended and source is entries.stored:
            source.on_ended(entry, visit.one_off_slot, visit.is_paused)
    if entries.problems:
        raise ConfigurationError(". ".join(entries.problems.values()))
    return [name for _, name in sorted(sent) if name != "celery.backend_cleanup"]
