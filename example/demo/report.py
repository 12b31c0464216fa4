"""Draws the journal as a timeline, and judges it."""

import itertools
from datetime import datetime

from rich.text import Text

WIDTH = 60
_STYLES = {"#": "bold green", "|": "bold green", ".": "yellow", "X": "bold red"}


def of(notes, event, task):
    return [note for note in notes if note["event"] == event and note["task"] == task]


def runs(notes, task):
    """When each run began and ended. One that was killed ended then."""
    ends = {note["id"]: note["at"] for note in of(notes, "ended", task) + of(notes, "killed", task)}
    return sorted((note["at"], ends.get(note["id"], notes[-1]["at"])) for note in of(notes, "started", task))


def timeline(notes):
    began, length = notes[0]["at"], notes[-1]["at"] - notes[0]["at"]

    def column(at):
        return min(max(int((at - began) / length * WIDTH), 0), WIDTH - 1)

    def row(label, task, *layers):
        cells = [" "] * WIDTH
        for mark, event in layers:
            spans = runs(notes, task) if event == "ran" else [(note["at"],) * 2 for note in of(notes, event, task)]
            for first, last in spans:
                for index in range(column(first), column(last) + 1):
                    cells[index] = mark
        return Text.assemble(f"{label:<16}", *((cell, _STYLES.get(cell, "")) for cell in cells))

    yield Text(f"{'':<16}{'0 s':<{WIDTH - 4}}{length:>2.0f} s", "dim")
    yield row("rebuild_index", "rebuild_index", ("#", "ran"))
    yield row("  dropped", "rebuild_index", (".", "dropped"))
    yield row("export", "export", ("#", "ran"), ("X", "killed"))
    yield row("  dropped", "export", (".", "dropped"))
    yield row("bill (3 beats)", "bill", ("|", "billed"))
    yield row("  beat killed", "beat", ("X", "killed"))


def promises(notes, triggers):
    """Each promise, with whether it was kept."""
    tokens = sorted(note["token"] for note in of(notes, "started", "rebuild_index"))
    dropped = len(of(notes, "dropped", "rebuild_index"))
    slots = sorted(datetime.fromisoformat(note["slot"]).timestamp() for note in of(notes, "billed", "bill"))
    [child_killed], [beat_killed] = of(notes, "killed", "export"), of(notes, "killed", "beat")
    yield f"{triggers} triggers: {len(tokens)} ran and {dropped} were dropped", len(tokens) + dropped == triggers
    spaced = all(later - earlier >= 3e6 for earlier, later in itertools.pairwise(tokens))
    yield "rebuild_index started at most once in 3 s", spaced and len(tokens) > 1
    pairs = [pair for task in ("rebuild_index", "export") for pair in itertools.pairwise(runs(notes, task))]
    yield "no task overlapped itself", all(earlier[1] <= later[0] for earlier, later in pairs)
    yield "export ran again after its process was killed", runs(notes, "export")[-1][0] > child_killed["at"]
    even = all(round(later - earlier, 3) == 2 for earlier, later in itertools.pairwise(slots))
    went_on = any(note["at"] > beat_killed["at"] for note in of(notes, "billed", "bill"))
    yield f"each of {len(slots)} slots ran once, though a beat was killed", even and went_on
