"""The subcommands of ``celery dblock`` for locks, parked calls and the store. Each prints what `control` answers."""

import contextlib
import time
from collections.abc import Iterator

import click
from celery import Celery
from kombu.exceptions import OperationalError

from celery_dblock.cli import dblock
from celery_dblock.cli.output import clock, json_option, print_json, print_json_array, print_table, say
from celery_dblock.cli.steering import describe
from celery_dblock.control import checks, explaining, steering, upkeep
from celery_dblock.control.locks import Locks
from celery_dblock.telemetry.logs import explain
from celery_dblock.util.text import printable


@dblock.command("list")
@click.argument("prefix", default="")
@json_option
@click.option("--watch", is_flag=True, help="Print the list again every second, until interrupted.")
@click.pass_obj
def list_locks(app: Celery, prefix: str, as_json: bool, watch: bool) -> None:
    """List the locks in force, or those whose keys start with PREFIX."""
    if not watch:
        return _print_locks(app, prefix, as_json)
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            if not as_json:
                click.clear()
            _print_locks(app, prefix, as_json)
            time.sleep(1)


def _print_locks(app: Celery, prefix: str, as_json: bool) -> None:
    def rows() -> Iterator[list[str]]:
        for lock in Locks(app).list(prefix):
            held = [[h.task_id or "-", h.host, str(h.pid), clock(h.since), clock(h.expires)] for h in lock.holders]
            for cells in held or [["-"] * 5]:
                yield [lock.key, *cells, clock(lock.next_start), str(lock.waiting or "-"), clock(lock.oldest_waiting)]

    if as_json:
        print_json_array(Locks(app).list(prefix))
    else:
        headings = ("Key", "Task", "Host", "Pid", "Since", "Lease ends", "Next start", "Waiting", "Oldest waiting")
        print_table(headings, rows(), "No lock is in force.")
        for status in steering.in_force_under(app, prefix):
            say(f"{describe(status)}.")


@dblock.command()
@click.argument("key")
@json_option
@click.pass_obj
def show(app: Celery, key: str, as_json: bool) -> None:
    """Explain whether a call on KEY would be refused now, and until when."""
    lock = explaining.explain(app, key)
    if as_json:
        refusals = [{"reason": reason, "holder": holder, "until": until} for reason, holder, until in lock.refusals]
        waiting_for = [{"key": key, "reason": reason, "calls": calls} for key, reason, calls in lock.waiting_for]
        if_any = {"pause": lock.pause, "override": lock.override, "waiting_for": waiting_for}
        print_json({**vars(lock.status), "refusals": refusals, **{name: each for name, each in if_any.items() if each}})
        return
    verdict = "would be refused" if lock.refusals else "would wait its turn" if lock.status.waiting else "could start"
    say(f"{lock.status.key}: a call {verdict} now.")
    for reason, holder, until in lock.refusals:
        unless = "unless it is renewed, " if reason == "held" else ""
        say(f"  {explain(reason, holder)}" + (f", {unless}until {clock(until)}" if until else ""))
    for status in (lock.pause, lock.override):
        if status:
            say(f"  {describe(status)}")
    for each in lock.status.holders:
        say(f"  holder: task {each.task_id or '-'} on {each.host}, pid {each.pid}, since {clock(each.since)}")
    if lock.status.waiting:
        say(f"  {lock.status.waiting} call(s) are parked, the oldest since {clock(lock.status.oldest_waiting)}")
    for other, reason, calls in lock.waiting_for:
        say(f"  {calls} of them wait for {other}: {explain(reason, None)}")
    if lock.awaited:
        say(f"  ordered calls have places but have not been parked, such as {', '.join(lock.awaited)}")
    if lock.last_turn:
        say(f"  deferred calls have turns until {clock(lock.last_turn)}")
    if keys := upkeep.some_keys_of(app, key):
        say(f"  this name has keys in force, such as {', '.join(keys)}; `dblock list` shows them all")
    elif not (lock.is_on_record or lock.pause or lock.override):
        say("  nothing is on record for this key; `dblock list` shows how keys are spelled")


@dblock.command()
@click.argument("key")
@click.option("--reset", is_flag=True, help="Also forget the interval, the rate and that the work is done.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@json_option
@click.pass_obj
def release(app: Celery, key: str, reset: bool, yes: bool, as_json: bool) -> None:
    """Free the holders and queued marks of KEY. No task is stopped, and no parked call is removed."""
    lock = explaining.explain(app, key)
    if lock.is_on_record and not yes:
        for each in lock.status.holders:
            say(f"Task {each.task_id or '-'} on {each.host} will go on running, and may be overlapped.", err=True)
        click.confirm(f"{'Reset' if reset else 'Release'} {printable(lock.status.key)}?", abort=True, err=True)
    key, released = lock.status.key, lock.is_on_record and upkeep.release(app, key, reset)
    if as_json:
        print_json({"key": key, "released": released})
        return
    hint = "" if lock.is_on_record else "; `dblock list` shows how keys are spelled"
    say(f"Released {key}." if released else f"Nothing holds {key}{hint}.")
    standing = {reason: until for reason, _, until in lock.refusals if until and reason in ("interval", "rate", "done")}
    if standing and not reset:
        limits = " and ".join(standing).replace("done", "success")
        say(f"Its {limits} still stands until {clock(max(standing.values()))}; --reset forgets that.")


@dblock.command()
@click.argument("key")
@click.option("--limit", type=click.IntRange(1), default=100, metavar="N", help="The most calls to list.")
@json_option
@click.pass_obj
def waiting(app: Celery, key: str, limit: int, as_json: bool) -> None:
    """List the calls that are parked for KEY or NAME:*, the oldest first."""
    calls = Locks(app).waiting(key, limit)
    if as_json:
        print_json_array(calls)
    else:
        rows = ([call.task_id, call.task, call.queue, clock(call.since)] for call in calls)
        print_table(("Task id", "Task", "Queue", "Since"), rows, f"No call is parked for {key}.")


@dblock.command()
@click.argument("key")
@click.option("--yes", is_flag=True, help="Do not ask.")
@json_option
@click.pass_obj
def purge(app: Celery, key: str, yes: bool, as_json: bool) -> None:
    """End the calls that are parked for KEY or NAME:* as REVOKED, with their workflows."""
    if not yes and (count := upkeep.count_parked(app, key)):
        click.confirm(f"Revoke the {count} call(s) that are parked for {printable(key)}?", abort=True, err=True)
    # A call that has only just been parked must not be ended without the question.
    purged = Locks(app).purge(key) if yes or count else 0
    if as_json:
        print_json({"key": key, "purged": purged})
    else:
        say(f"Purged {purged} call(s)." if purged else f"No call is parked for {key}.")


@dblock.command()
@click.argument("key", required=False)
@json_option
@click.pass_obj
def requeue(app: Celery, key: str | None, as_json: bool) -> None:
    """Send the calls that are parked for KEY or NAME:*, or all of them, to the broker."""
    try:
        requeued = Locks(app).requeue(key)
    except (OperationalError, OSError) as error:
        raise click.ClickException(f"The broker is unavailable, so calls stay parked: {error}") from None
    if as_json:
        print_json({"key": key, "requeued": requeued})
    else:
        say(f"Sent {requeued} call(s) to the broker.")
    if count := upkeep.count_unfinished(app, key):
        say(f"{count} more are running. If their worker has died, run this again when their lease has ended.", err=True)


@dblock.command()
@json_option
@click.pass_obj
def check(app: Celery, as_json: bool) -> None:
    """Try the store, and check the settings, tasks and entries."""
    store, tasks, waiting, problems = checks.check(app)
    if as_json:
        print_json({"store": store, "problems": problems})
    elif problems:
        for problem in problems:
            say(f"Error: {problem}", err=True)
    else:
        say(f"The store {store} works, and the options of {tasks} locked task(s) are valid.")
        for line in waiting:
            say(f"{line}.")
    if problems:
        raise click.exceptions.Exit(1)


@dblock.command()
@json_option
@click.pass_obj
def prune(app: Celery, as_json: bool) -> None:
    """Delete expired records now. Workers and beats also do so by themselves."""
    deleted = upkeep.prune(app)
    if as_json:
        print_json({"deleted": deleted or 0})
    else:
        say("This store expires its own records." if deleted is None else f"Deleted {deleted} expired record(s).")


@dblock.command()
@click.pass_obj
def schema(app: Celery) -> None:
    """Print the table's DDL, for your own migrations."""
    click.echo(upkeep.schema(app))
