"""``celery dblock history``."""

from dataclasses import asdict

import click
from celery import Celery

from celery_dblock.cli import dblock
from celery_dblock.cli.output import clock, json_option, print_json_array, print_table, say
from celery_dblock.control.history import HistoryLine, kept_for, why
from celery_dblock.control.locks import Locks
from celery_dblock.util.units import spell_duration


@dblock.command()
@click.argument("key", required=False)
@click.option("--task-id", metavar="ID", help="Only what has happened to this call.")
@click.option("--entry", metavar="NAME", help="Only what has happened to this entry and its slots.")
@click.option("--since", metavar="WHEN", help='How long ago, such as "1d", or an ISO 8601 time (UTC unless it says).')
@click.option("--limit", type=click.IntRange(1), default=100, metavar="N", help="The most lines to list.")
@json_option
@click.pass_obj
def history(
    app: Celery, key: str | None, task_id: str | None, entry: str | None, since: str | None, limit: int, as_json: bool
) -> None:
    """List drops, lost leases, slots and operators' actions, the newest first. KEY may be NAME:*."""
    lines = Locks(app).history(key, task_id=task_id, entry=entry, since=since, limit=limit)
    if not kept_for(app):
        say("No history is kept, since dblock_history is False.", err=True)
    if as_json:
        print_json_array(map(_fields, lines))
    elif kept_for(app):
        headings = ("Time", "Action", "Count", "Key", "Entry", "Slot", "Task id", "Holder", "Why")
        nothing = f"History has nothing that matches. It is kept for {spell_duration(kept_for(app))}."
        print_table(headings, map(_cells, lines), nothing)
    if len(lines) == limit:
        say(f"These are the newest {limit}. --limit gives more.", err=True)


def _fields(line: HistoryLine) -> dict[str, object]:
    left_out = ("until",) if line.entry is not None else ("until", "entry", "slot")
    return {name: value for name, value in asdict(line).items() if name not in left_out}


def _cells(line: HistoryLine) -> list[str]:
    cells = [line.key, line.entry, clock(line.slot), line.task_id, line.holder]
    reason = why(line) + (f", until {clock(line.until)}" if line.until else "")
    return [clock(line.time), line.action, str(line.count), *(cell or "-" for cell in [*cells, reason])]
