"""Judges a history against the promises. It imports nothing of the library."""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import datetime

from tests.chaos.app import GAPS, LIMITS, SHARERS, SLOTS, TOKENS_A_SECOND, TTL, WRITER_WEIGHT

LONGEST_IDLE = 10
"""For how many seconds a free lock, or a call that needs none, may be left waiting. It allows for a busy machine."""


@dataclass
class Relay:
    """Some calls that were parked behind a holder, on a worker that had nothing else to do."""

    calls: list
    bystander_waited: float
    """How long a plain task took to start, which was sent behind them."""
    released: float


@dataclass
class History:
    notes: list
    sent: dict = field(default_factory=dict)
    """When each call was sent, by its id."""
    unfinished: list = field(default_factory=list)
    failed: list = field(default_factory=list)
    dropped: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    """When each step of the store's clock was made, and its size in seconds."""
    frozen: list = field(default_factory=list)
    """When a rate was seen to stand still after a step back."""
    exited: list = field(default_factory=list)
    faults: list = field(default_factory=list)
    ordered: list = field(default_factory=list)
    """The ids of the ordered calls, as they were sent."""
    relays: list = field(default_factory=list)
    pauses: list = field(default_factory=list)
    """From when until when a shared limit was sure to be paused."""
    left_behind: list = field(default_factory=list)
    """The keys that still had parked calls at the end."""
    one_offs: list = field(default_factory=list)
    """The names of the entries that were saved for one run."""
    entries_left: list = field(default_factory=list)
    rests: list = field(default_factory=list)
    """For each pause of an entry, the wall-clock times before and after the command, and the same for its end."""
    edits: int = 0
    wall_offset: float = field(default_factory=lambda: time.time() - time.monotonic())

    def of(self, event):
        return [note for note in self.notes if note["event"] == event]

    def may_overlap(self, at):
        """A step forward ends every lease, and a holder learns of that only at its next renewal."""
        return any(size > 0 and made - 0.1 <= at <= made + TTL + 1 for made, size in self.steps)

    def clock_error(self, at):
        """The most by which a lock's time can differ from the true time."""
        return sum(abs(size) for made, size in self.steps if made <= at)

    def error_near(self, wall):
        """The most by which the store's clock can have differed from the wall clock, around some time of that."""
        at = wall - self.wall_offset
        return 0.01 + sum(abs(size) for made, size in self.steps if abs(made - at) < 45)

    def time_between(self, first, second):
        """The longest that the store can have measured between admitting two starts, in seconds.

        Tokens tell that exactly until the clock steps. Afterwards a lock's time may be ahead, and gives up its lead
        whenever the lock is idle, so only the workers' clock can tell.
        """
        if not self.clock_error(second["at"]):
            return (second["token"] - first["token"]) / 1e6
        leaps = sum(size for made, size in self.steps if size > 0 and first["asked"] - 1 <= made <= second["at"])
        return second["at"] - first["asked"] + leaps


def broken_promises(history):
    """The name of each broken promise, with the evidence."""
    found = defaultdict(list)
    held_until = {note["run"]: note["until"] for note in history.of("holding")}
    by_lock = defaultdict(list)
    for start in history.of("start"):
        # The only task that may run without its lock is never called during an outage.
        if start["token"] is None:
            found["ran without its lock"].append(start)
            continue
        if start["task"] not in SHARERS:
            by_lock[start["task"], start["key"]].append(start)
        # Limits are judged by tokens, so each must be a true time of its start. SQLite's clock has milliseconds.
        error = history.clock_error(start["at"])
        if not history.sent[start["id"]] - 0.1 - error <= start["token"] / 1e6 <= start["wall"] + 0.01 + error:
            found["tokens"].append(start)
    for (task, _), starts in by_lock.items():
        concurrency, interval, rate = LIMITS[task]
        holds = sorted(
            (start["at"], held_until[start["run"]], start["token"]) for start in starts if start["run"] in held_until
        )
        crowds = _crowds(holds, concurrency) if concurrency else []
        found["concurrency"] += [at for at in crowds if not history.may_overlap(at)]
        starts.sort(key=lambda start: start["token"])
        found["tokens"] += [a for a, b in itertools.pairwise(starts) if a["token"] == b["token"]]
        in_turn = itertools.pairwise(holds) if concurrency == 1 else ()
        found["tokens"] += [(a, b) for a, b in in_turn if a[2] > b[2] and not history.may_overlap(b[0])]
        pairs = itertools.pairwise(start for start in starts if not start["retries"]) if interval else ()
        found["interval"] += [(a, b) for a, b in pairs if a["id"] != b["id"] and history.time_between(a, b) < interval]
        pairs = zip(starts, starts[rate:], strict=False) if rate else ()
        found["rate"] += [(a, b) for a, b in pairs if history.time_between(a, b) <= 1]

    found |= _broken_by_waiting(history, by_lock) | _broken_by_sharing(history, held_until)

    calls_of = defaultdict(set)
    for note in history.of("slot"):
        calls_of[note["entry"], datetime.fromisoformat(note["slot"])].add(note["id"])
    found["slot doubled"] = [slot for slot, calls in calls_of.items() if len(calls) > 1]
    found["slot lost"], found["entry left in the store"] = lost_slots(history), history.entries_left
    found["paused entry ran"] = [
        slot
        for entry, slot in calls_of
        for _, paused, resumed, _ in (history.rests if entry == "rested" else ())
        if paused + history.error_near(paused) < slot.timestamp() < resumed - history.error_near(resumed)
    ]
    found["call never ended"], found["call failed"] = history.unfinished, history.failed
    found["process exited"], found["rate frozen"] = history.exited, history.frozen
    ended = {note["run"] for note in history.of("end")}
    last_runs = {start["id"]: start["run"] for start in history.of("start")}
    cut_short = {call for call, run in last_runs.items() if run not in ended}
    # A charge that is cut short is rightly dropped, once another has succeeded.
    charges = {start["id"] for start in history.of("start") if start["task"] == "charge"}
    found["started work dropped"] = [call for call in history.dropped if call in cut_short - charges]
    if len(held_until) <= len(history.of("start")) / 2 or not calls_of:
        found["too little evidence"] = [f"{len(held_until)} runs held a lease, and {len(calls_of)} slots ran"]
    return {promise: evidence for promise, evidence in found.items() if evidence}


def _broken_by_waiting(history, by_lock):
    found = defaultdict(list, {"calls left in the store": history.left_behind})
    first_starts = {start["id"]: start for start in reversed(history.of("start"))}
    ends = {note["run"]: note["at"] for note in history.of("end")}
    for relay in history.relays:
        if relay.bystander_waited > LONGEST_IDLE:
            found["a parked call held up another"].append(relay)
        starts = sorted((first_starts[call] for call in relay.calls if call in first_starts), key=lambda s: s["at"])
        frees = [relay.released, *(ends.get(start["run"], start["at"]) for start in starts)]
        if any(start["at"] - free > LONGEST_IDLE for free, start in zip(frees, starts, strict=False)):
            found["a lock stood idle"].append(relay)
        if [start["id"] for start in starts] != [call for call in relay.calls if call in first_starts]:
            found["a parked call was passed"].append(relay)
    place_of = {call: place for place, call in enumerate(history.ordered)}
    for starts in (starts for (task, _), starts in by_lock.items() if task == "ordered"):
        # A run that outlives its lease may overlap others, and so may its repeat. First starts always keep the order.
        firsts = [start for start in starts if start is first_starts[start["id"]] and start["id"] in place_of]
        found["order"] += [(a, b) for a, b in itertools.pairwise(firsts) if place_of[a["id"]] > place_of[b["id"]]]
    return found


def _broken_by_sharing(history, held_until):
    found, starts = {}, [start for start in history.of("start") if start["task"] in SHARERS and start["token"]]
    holds = [((start["at"], held_until[start["run"]], 0), start) for start in starts if start["run"] in held_until]
    weighted = [hold for hold, start in holds for _ in range(WRITER_WEIGHT if start["task"] == "writer" else 1)]
    crowds = _crowds(weighted, SLOTS)
    for key in {start["key"] for start in starts}:
        crowds += _crowds([hold for hold, start in holds if start["key"] == key], 1)
    found["shared concurrency"] = [at for at in crowds if not history.may_overlap(at)]

    charged = sorted((start | {"token": start["charged_at"]} for start in starts), key=lambda start: start["token"])
    found["shared rate"] = []
    for index, last in enumerate(charged):
        recent = [each for each in charged[max(index - 2 * TOKENS_A_SECOND, 0) : index] if each["asked"] < last["at"]]
        cost = last["cost"] + sum(each["cost"] for each in recent if history.time_between(each, last) <= 1)
        found["shared rate"] += [last] if cost > TOKENS_A_SECOND else []

    def began_in(start, since, until):
        return since < start["asked"] and start["at"] < until

    found["pause ignored"] = [start for start in starts if any(began_in(start, *pause) for pause in history.pauses)]

    # A kill or an outage can come between a run's success and the store, so this counts from when the store had it.
    done_at = {note["key"]: note["at"] for note in reversed(history.of("done"))}
    charges = (start for start in history.of("start") if start["task"] == "charge" and start["key"] in done_at)
    found["charged twice"] = [start for start in charges if start["asked"] > done_at[start["key"]]]
    return found


def lost_slots(history):
    def is_in_a_rest(earlier, later):
        first, last = earlier.timestamp() + 1, later.timestamp() - 1
        return any(
            since - history.error_near(since) <= first and last <= until + history.error_near(until)
            for since, _, _, until in history.rests
        )

    slots_of = defaultdict(set)
    for note in history.of("slot"):
        slots_of[note["entry"]].add(datetime.fromisoformat(note["slot"]))
    lost = [name for name in history.one_offs if not slots_of[name]]
    for entry, allowed in GAPS.items():
        gaps = [
            (a, b) for a, b in itertools.pairwise(sorted(slots_of[entry])) if (b - a).total_seconds() not in allowed
        ]
        lost += [(entry, *gap) for gap in gaps if not (entry == "rested" and is_in_a_rest(*gap))]
    # An entry that has stopped for good leaves no gap.
    last = {entry: max((slot.timestamp() for slot in slots_of[entry]), default=0) for entry in GAPS}
    return lost + [entry for entry in GAPS if history.edits and last[entry] < last["tick"] - LONGEST_IDLE]


def _crowds(holds, limit):
    """The times at which more than `limit` runs had begun, and were yet to see their leases alive."""
    changes = sorted([(begin, 1) for begin, _, _ in holds] + [(end, -1) for _, end, _ in holds])
    counts = itertools.accumulate(change for _, change in changes)
    return [at for (at, _), count in zip(changes, counts, strict=True) if count > limit]
