"""The subcommands of ``celery dblock`` that steer locks while workers are running."""

import click
from celery import Celery

from celery_dblock.cli import dblock
from celery_dblock.cli.output import clock, json_option, print_json, say
from celery_dblock.control import steering, upkeep
from celery_dblock.control.locks import Locks
from celery_dblock.control.steering import OverrideStatus, PauseStatus


@dblock.command()
@click.argument("key")
@click.option("--for", "duration", metavar="DURATION", help='How long, such as "10m". The default is until resumed.')
@json_option
@click.pass_obj
def pause(app: Celery, key: str, duration: str | None, as_json: bool) -> None:
    """Let nothing start on KEY or NAME:*. Calls wait, and those that are running go on."""
    Locks(app).pause(key, duration)
    _report(app, key, as_json, None)


@dblock.command()
@click.argument("key")
@json_option
@click.pass_obj
def resume(app: Celery, key: str, as_json: bool) -> None:
    """End the pauses and back-offs of KEY or NAME:*."""
    _report(app, key, as_json, f"Resumed {key}." if Locks(app).resume(key) else f"{key} had no pause of its own.")


@dblock.command()
@click.argument("key")
@click.option("--concurrency", type=int, metavar="N", help="The most runs at once. At 0, calls wait.")
@click.option("--rate", metavar="RATE", help='The most starts in a period, such as "100/m".')
@click.option("--interval", metavar="DURATION", help="The least time between two starts.")
@click.option("--clear", is_flag=True, help="Follow the code again.")
@json_option
@click.pass_obj
def override(
    app: Celery, key: str, concurrency: int | None, rate: str | None, interval: str | None, clear: bool, as_json: bool
) -> None:
    """Replace the limits of KEY or NAME:*. What is left out follows the code."""
    if not clear:
        Locks(app).override(key, concurrency=concurrency, rate=rate, interval=interval)
        _report(app, key, as_json, None)
    elif (concurrency, rate, interval) == (None, None, None):
        had_one = Locks(app).clear_override(key)
        _report(
            app, key, as_json, f"Cleared the override of {key}." if had_one else f"{key} had no override of its own."
        )
    else:
        raise click.ClickException("--clear removes the whole override: leave out either it or the new limits")


def describe(status: PauseStatus | OverrideStatus) -> str:
    if isinstance(status, PauseStatus):
        end = clock(status.until) if status.until else "it is resumed"
        return f"{status.key} is paused from {clock(status.since)} until {end}"
    return f"{status.key} has an override: {status.limits}"


def _report(app: Celery, key: str, as_json: bool, headline: str | None) -> None:
    """Say what is in force now, since a wider or a narrower pause or override may still be."""
    paused, overridden = steering.in_force_at(app, key)
    if as_json:
        print_json({"key": key, "pause": paused, "override": overridden})
        return
    narrower = steering.in_force_under(app, key.removesuffix("*")) if key.endswith(":*") else []
    for line in [headline, *(f"{describe(each)}." for each in dict.fromkeys([paused, overridden, *narrower]) if each)]:
        if line:
            say(line)
    left_out, is_known = upkeep.reach_of(app, key)
    if left_out:
        say(f"That leaves out this name's keys, such as {', '.join(left_out)}. {key}:* covers them.", err=True)
    if headline is None and not is_known:
        spelling = "a value that is no plain word has quotes, as in 'plan:\"42\"', and the only pattern is NAME:*"
        say(f"Nothing has used {key} lately, so check it against `dblock list`: {spelling}.", err=True)
