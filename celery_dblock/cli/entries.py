"""The subcommands of ``celery dblock`` for schedule entries, and for the health of beats and lanes."""

import contextlib
from collections.abc import Iterator
from dataclasses import asdict
from datetime import timezone

import click
from celery import Celery

from celery_dblock.cli import dblock
from celery_dblock.cli.output import clock, json_option, print_json, print_json_array, print_table, say
from celery_dblock.control.drafts import parse_json
from celery_dblock.control.entries import Entries, EntryStatus, load_tasks, unknown
from celery_dblock.control.health import examine
from celery_dblock.control.schedules import Schedules, send_slots, slots_to_backfill
from celery_dblock.settings import checked
from celery_dblock.util.broker import SENDING_ERRORS
from celery_dblock.util.text import sentence
from celery_dblock.util.times import parse_time
from celery_dblock.util.units import brief, to_datetime


@dblock.command()
@click.argument("prefix", default="")
@click.option("--after", metavar="TIME", help="List the slots after this ISO 8601 time (UTC unless it says), not now.")
@click.option("--next", "count", type=click.IntRange(1, 10_000), default=1, metavar="N", help="Slots to list for each.")
@json_option
@click.pass_obj
def schedule(app: Celery, prefix: str, after: str | None, count: int, as_json: bool) -> None:
    """Show the last and next slots of each entry, or of those whose names start with PREFIX."""
    start = (
        None if after is None else checked(f"--after {brief(after)}", after, lambda at: parse_time(at, timezone.utc))
    )
    load_tasks(app)
    entries = Entries(app, _print_problem)
    outlooks = entries.outlooks(entries.each(prefix), start, count)
    if as_json:
        print_json_array({**asdict(status), "next": slots} for status, slots, _ in outlooks)
        return
    rows = (
        [
            *(each.name, clock(each.last), "paused" if each.paused else " ".join(map(clock, slots)) or "-"),
            *(each.schedule, each.timezone, each.task, each.source),
        ]
        for each, slots, _ in outlooks
    )
    headings = ("Entry", "Last slot", "Next slots", "Schedule", "Zone", "Task", "Source")
    print_table(headings, rows, f"No entry's name starts with {prefix}." if prefix else "There are no entries.")


@dblock.group()
@click.pass_obj
def entry(app: Celery) -> None:
    """Add, remove, pause and run schedule entries."""
    load_tasks(app)


@entry.command()
@click.argument("name")
@click.argument("task")
@click.argument("when", metavar="SCHEDULE")
@click.option("--args", default="[]", metavar="JSON", help="The task's arguments, such as '[42]'.")
@click.option("--kwargs", default="{}", metavar="JSON", help="Its keyword arguments, such as '{\"customer\": 42}'.")
@click.option("--queue", help="The queue to send it to. The default follows the app's routes.")
@click.option("--timezone", "zone", metavar="ZONE", help="Such as Europe/Paris. The default is the app's.")
@json_option
@click.pass_obj
def add(
    app: Celery,
    name: str,
    task: str,
    when: str,
    args: str,
    kwargs: str,
    queue: str | None,
    zone: str | None,
    as_json: bool,
) -> None:
    """Create or replace the stored entry NAME.

    SCHEDULE is a duration such as 10m, cron text in quotes such as "0 9 * * mon-fri", or an ISO 8601 time for one run.
    """
    arguments = {"args": parse_json("--args", args), "kwargs": parse_json("--kwargs", kwargs)}
    Schedules(app).save(name, task, when, **arguments, options={"queue": queue} if queue else None, timezone=zone)
    if task.strip() not in app.tasks:
        say(f"This app has no task {task}. Check its name, unless only the workers have it.", err=True)
    _report(app, name, as_json, f"Saved {name}.")


@entry.command()
@click.argument("name")
@json_option
@click.pass_obj
def remove(app: Celery, name: str, as_json: bool) -> None:
    """Delete the stored entry NAME. Calls that have been sent still run."""
    if not Schedules(app).delete(name):
        raise unknown(name)
    if as_json:
        print_json({"name": name, "removed": True})
    else:
        say(f"Removed {name}.")


@entry.command()
@click.argument("name")
@json_option
@click.pass_obj
def pause(app: Celery, name: str, as_json: bool) -> None:
    """Skip the slots of NAME until it is resumed."""
    Schedules(app).pause(name)
    _report(app, name, as_json, f"Paused {name}.")


@entry.command()
@click.argument("name")
@json_option
@click.pass_obj
def resume(app: Celery, name: str, as_json: bool) -> None:
    """End the pause of NAME."""
    _report(app, name, as_json, f"Resumed {name}." if Schedules(app).resume(name) else f"{name} was not paused.")


@entry.command()
@click.argument("name")
@json_option
@click.pass_obj
def run(app: Celery, name: str, as_json: bool) -> None:
    """Send the call of NAME now. It waits for a busy lock, and passes lock_interval."""
    with _broker():
        task_id = Schedules(app).run_now(name).id
    if as_json:
        print_json({"name": name, "task_id": task_id})
    else:
        say(f"Sent {name} as {task_id}.")


@entry.command()
@click.argument("name")
@click.option(
    "--from", "start", required=True, metavar="TIME", help="In ISO 8601, and in the entry's zone unless it says."
)
@click.option("--to", "end", required=True, metavar="TIME", help="The same. A slot at this very time is left out.")
@json_option
@click.pass_obj
def backfill(app: Celery, name: str, start: str, end: str, as_json: bool) -> None:
    """Send a call for each slot of NAME in a range, whether or not it has run before."""
    found, slots = slots_to_backfill(app, name, start, end)
    with _broker():
        sent = list(zip(map(to_datetime, slots), send_slots(found, slots), strict=True))
    if as_json:
        print_json_array({"slot": slot, "task_id": result.id} for slot, result in sent)
        return
    rows = ([slot.astimezone(found.zone).isoformat(), result.id] for slot, result in sent)
    print_table(("Slot", "Task id"), rows, f"{name} has no slot in that range.")
    say(f"Sent {len(sent)} call(s). A time without a zone is in {found.zone}.")


@dblock.command()
@json_option
@click.pass_obj
def health(app: Celery, as_json: bool) -> None:
    """Exit with 1, and say why, if no beat is alive, a slot is overdue, or no worker serves some parked calls."""
    load_tasks(app)
    found = examine(app)
    if as_json:
        print_json({"healthy": not found.problems, **asdict(found)})
    else:
        verdict = f"All is well. {len(found.beats)} beat(s) are alive"
        for line in [*(found.problems or [verdict]), *found.notes]:
            say(sentence(line))
    if found.problems:
        raise click.exceptions.Exit(1)


@contextlib.contextmanager
def _broker() -> Iterator[None]:
    try:
        yield
    except SENDING_ERRORS as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise click.ClickException(
            f"The broker or the result backend is unavailable, so nothing is sent: {cause}"
        ) from None


def _print_problem(name: str, problem: str) -> None:
    say(problem, err=True)


def _report(app: Celery, name: str, as_json: bool, headline: str) -> None:
    """An entry may be gone by now, or not be valid."""
    entries = Entries(app, _print_problem)
    status, slots, _ = entries.outlook(*found) if (found := entries.find(name)) else (None, [], None)
    if as_json:
        print_json({**asdict(status), "next": slots} if status else {"name": name})
    else:
        say(f"{headline} {_outlook(status)}" if status else headline)


def _outlook(status: EntryStatus) -> str:
    coming = (
        f"its next slot is at {clock(status.next)}" if status.next else "it has no known slot after any that is due now"
    )
    return f"Its schedule is {status.schedule} in {status.timezone}, and {'it is paused' if status.paused else coming}."
