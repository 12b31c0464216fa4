"""Finds locks and entries a page at a time, by any part of their names and in any letter case."""

import heapq
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from celery import Celery

from celery_dblock.control.entries import Entries, Outlook
from celery_dblock.control.explaining import Summary, summarize
from celery_dblock.locks import steering
from celery_dblock.locks.records import PREFIX, Snapshot
from celery_dblock.policy.steering import EVERY_KEY
from celery_dblock.stores.base import PAGE
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.census import Tally
from celery_dblock.waiting.model import spelled

T = TypeVar("T")

_ESCAPES = re.compile(r"(\\u[0-9a-f]{4})+")


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: list[T]
    has_more: bool
    """The next page starts after the name of the last row."""
    problems: list[str] = field(default_factory=list)
    """What is wrong with those that are left out."""


def locks(app: Celery, text: str, after: str, size: int) -> Page[Summary]:
    """Unlike `Locks.list`, this also has the keys that are in use but would let a call start."""
    store, wanted = store_for(app), (text[:-1] if text.endswith(EVERY_KEY) else text).casefold()
    waiting = census.tally_by_key(census.of_prefix(Calls(store), ""))
    rules, now = steering.read(store)
    steered = {key for key in [*rules.live_pauses(now), *rules.overrides] if not key.endswith(EVERY_KEY)}
    everything = itertools.chain(store.keys(PREFIX), waiting, steered)
    found = (key for key in everything if wanted in key.casefold() or ('"' in key and wanted in _unquoted(key)))
    heapq.heapify(keys := [key for key in (found if wanted else everything) if key > after])
    in_order = (key for key, _ in itertools.groupby(heapq.heappop(keys) for _ in range(len(keys))))
    rows = list(itertools.islice(_in_use(store, in_order, size + 1, waiting, steered), size + 1))
    return Page(rows[:size], len(rows) > size)


def _unquoted(key: str) -> str:
    """In a key, a value that is no plain word is JSON text. People search for the value itself."""
    decoded = _ESCAPES.sub(lambda found: json.loads(f'"{found[0]}"'), key) if "\\u" in key else key
    return decoded.replace('"', "").casefold()


def _in_use(
    store: Store, keys: Iterator[str], expected: int, waiting: dict[str, Tally], steered: set[str]
) -> Iterator[Summary]:
    """If the first keys are not enough, many records have just expired. So read more at a time from then on."""
    while some := list(itertools.islice(keys, expected)):
        expected = PAGE
        for key, (data, clock) in zip(some, store.read_all([PREFIX + key for key in some]), strict=True):
            if data or key in waiting or key in steered:
                yield summarize(store, key, Snapshot.of(data, clock), waiting.get(key))


def entries(app: Celery, text: str, after: str, size: int) -> Page[Outlook]:
    found, wanted = Entries(app), text.casefold()
    own = {entry.name: (found.own, entry) for entry in found.own.each()}
    own_rows = [own[name] for name in sorted(own, key=spelled) if spelled(name) > spelled(after)]
    stored = found.stored.containing(text, after, size + 1)
    merged = heapq.merge(
        (each for each in own_rows if wanted in each[1].name.casefold()),
        ((found.stored, entry) for entry in stored if entry.name not in own),
        key=lambda each: spelled(each[1].name),
    )
    rows = list(itertools.islice(found.outlooks(merged, None, 1), size + 1))
    return Page(rows[:size], len(rows) > size, list(found.problems.values()))
