"""Draws the journal as a timeline, and checks the demo's claims against it."""

import itertools
import math
from datetime import datetime
from typing import NamedTuple

from rich.text import Text

_LABEL_WIDTH = 15
_WIDTH = 64
_MARKS = {
    "#": ("running", "green"),
    ".": ("dropped", "yellow"),
    ">": ("sent", "cyan"),
    "-": ("waiting", "cyan"),
    "|": ("scheduled run", "green"),
    "X": ("killed", "red"),
}


class Call(NamedTuple):
    """A call of summarize. If it has not run, it begins and ends at infinity."""

    sent: float
    began: float
    ended: float


def of(notes, event, task):
    return [note for note in notes if note["event"] == event and note["task"] == task]


def runs(notes, task):
    """When each run began and ended. One that was killed ended then."""
    ends = {note["id"]: note["at"] for note in of(notes, "ended", task) + of(notes, "killed", task)}
    return sorted((note["at"], ends.get(note["id"], notes[-1]["at"])) for note in of(notes, "started", task))


def calls_by_tenant(notes):
    """Each tenant's calls of summarize, with the tenants in the order of their first calls."""
    served = {note["id"]: (note["began"], note["ended"]) for note in of(notes, "served", "summarize")}
    tenants = {}
    for note in of(notes, "sent", "summarize"):
        tenants.setdefault(note["tenant"], []).append(Call(note["at"], *served.get(note["id"], (math.inf, math.inf))))
    return tenants


def timeline(notes):
    start, end = notes[0]["at"], notes[-1]["at"]

    def column(at):
        return round((min(max(at, start), end) - start) / (end - start) * _WIDTH)

    def moments(event, task):
        return [(note["at"], note["at"]) for note in of(notes, event, task)]

    def row(label, layers):
        """Draw each mark over its spans of time. A later mark covers an earlier one."""
        cells = [" "] * _WIDTH
        for mark, spans in layers.items():
            for began, ended in spans:
                first = min(column(began), _WIDTH - 1)
                for index in range(first, max(column(ended), first + 1)):
                    cells[index] = mark
        marks = ((cell, _MARKS[cell][1]) if cell in _MARKS else cell for cell in "".join(cells).rstrip())
        return Text.assemble(f"  {label}".ljust(_LABEL_WIDTH), *marks)

    yield Text(" " * _LABEL_WIDTH + "0 s" + f"{end - start:.0f} s".rjust(_WIDTH - 3))
    yield Text("rebuild_index is a singleton that starts at most once in 3 s", "bold")
    yield row("runs", {"#": runs(notes, "rebuild_index")})
    yield row("other calls", {".": moments("dropped", "rebuild_index")})
    yield Text("export is a singleton whose process is killed", "bold")
    yield row("runs", {"#": runs(notes, "export"), "X": moments("killed", "export")})
    yield row("other calls", {".": moments("dropped", "export")})
    yield Text("summarize runs one call at a time, and the tenants take turns", "bold")
    for tenant, calls in calls_by_tenant(notes).items():
        waits = [(call.sent, call.began) for call in calls]
        served = [(call.began, call.ended) for call in calls if call.began < math.inf]
        yield row(f"{tenant} ({len(calls)})", {"-": waits, "#": served, ">": [(calls[0].sent, calls[0].sent)]})
    yield Text("bill is due every 2 s, and three beats are running", "bold")
    yield row("runs", {"|": moments("billed", "bill")})
    yield row("first beat", {"X": moments("killed", "beat")})
    yield Text()
    yield Text("   ").join(Text.assemble((mark, colour), f" {meaning}") for mark, (meaning, colour) in _MARKS.items())


def promises(notes, triggers):
    """Each promise, with whether it was kept."""
    yield from _promises_of_singletons(notes, triggers)
    yield from _promises_to_tenants(notes)
    slots = sorted(datetime.fromisoformat(note["slot"]).timestamp() for note in of(notes, "billed", "bill"))
    [killed] = of(notes, "killed", "beat")
    even = all(round(later - earlier, 3) == 2 for earlier, later in itertools.pairwise(slots))
    went_on = any(note["at"] > killed["at"] for note in of(notes, "billed", "bill"))
    yield f"bill ran once for each of {len(slots)} due times, though a beat was killed", even and went_on


def _promises_of_singletons(notes, triggers):
    # A fencing token is the store's time at the start of the run, in microseconds.
    tokens = sorted(note["token"] for note in of(notes, "started", "rebuild_index"))
    dropped = len(of(notes, "dropped", "rebuild_index"))
    counts = f"of {triggers} calls of rebuild_index, {len(tokens)} ran and {dropped} were dropped"
    yield counts, len(tokens) + dropped == triggers
    spaced = all(later - earlier >= 3e6 for earlier, later in itertools.pairwise(tokens))
    yield "rebuild_index started at most once in 3 s", spaced and len(tokens) > 1
    yield "neither singleton overlapped itself", all(_apart(runs(notes, task)) for task in ("rebuild_index", "export"))
    [killed] = of(notes, "killed", "export")
    yield "export ran again after its process was killed", runs(notes, "export")[-1][0] > killed["at"]


def _promises_to_tenants(notes):
    served = [(note["began"], note["ended"]) for note in of(notes, "served", "summarize")]
    yield f"summarize ran {len(served)} times, and never twice at once", _apart(served)
    (large, backlog), *small_tenants = calls_by_tenant(notes).items()
    for tenant, calls in small_tenants:
        done = max(call.ended for call in calls)
        passed = sum(call.sent < calls[0].sent and call.began >= done for call in backlog)
        yield f"the {len(calls)} calls of {tenant} finished ahead of {passed} older calls of {large}", passed > 0
    small = [call for _, calls in small_tenants for call in calls]
    first, last = min(call.began for call in small), max(call.began for call in small)
    turns = sum(first < call.began < last for call in backlog)
    yield f"{large} was not shut out: {turns} of its calls ran between theirs", turns > 0


def _apart(spans):
    return all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(sorted(spans)))
