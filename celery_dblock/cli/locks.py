"""``list``, ``show`` and ``release``."""

import contextlib
import time
from collections.abc import Iterable, Iterator

import click
from celery import Celery

from celery_dblock.cli.output import clock, print_json, print_json_array, print_table, say
from celery_dblock.locks import status
from celery_dblock.stores.connect import store_for
from celery_dblock.telemetry.logs import explain
from celery_dblock.util.text import printable, shorten
from celery_dblock.util.units import to_datetime


def list_locks(app: Celery, prefix: str, as_json: bool, watch: bool) -> None:
    def print_once() -> None:
        locks = status.locks_in_force(store_for(app), prefix)
        if as_json:
            print_json_array(locks)
        else:
            headings = ("Key", "Task", "Host", "Pid", "Since", "Lease ends", "Next start")
            print_table(headings, _rows(locks), "No lock is in force.")

    if not watch:
        return print_once()
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            if not as_json:
                click.clear()
            print_once()
            time.sleep(1)
    return None


def _rows(locks: Iterable[status.LockStatus]) -> Iterator[list[str]]:
    for lock in locks:
        held = [[h.task_id or "-", h.host, str(h.pid), clock(h.since), clock(h.expires)] for h in lock.holders]
        for cells in held or [["-"] * 5]:
            yield [lock.key, *cells, clock(lock.next_start)]


def show(app: Celery, key: str, as_json: bool) -> None:
    key = shorten(key)
    state, now = status.read_state(store_for(app), key)
    lock, hindrances = status.status_of(key, state, now), list(status.hindrances(state, now))
    if as_json:
        return print_json({**vars(lock), "refusals": hindrances})
    say(f"{key}: a call would be refused now." if hindrances else f"{key}: a call could start now.")
    for hindrance in hindrances:
        until = "unless it is renewed, until" if hindrance.reason == "held" else "until"
        say(f"  {explain(hindrance.reason, hindrance.holder)}, {until} {clock(hindrance.until)}")
    for holder in lock.holders:
        say(f"  holder: task {holder.task_id or '-'} on {holder.host}, pid {holder.pid}, since {clock(holder.since)}")
    if state.line and state.line.next_turn > now:
        say(f"  deferred calls have turns until {clock(to_datetime(state.line.next_turn))}")
    if not vars(state):
        say("  nothing is on record for this key; `dblock list` shows how keys are spelled")
    return None


def release(app: Celery, key: str, reset: bool, yes: bool, as_json: bool) -> None:
    store, key = store_for(app), shorten(key)
    state, now = status.read_state(store, key)
    if vars(state) and not yes:
        for holder in state.live_holders(now):
            say(f"Task {holder.task_id or '-'} on {holder.host} will go on running, and may be overlapped.", err=True)
        click.confirm(f"{'Reset' if reset else 'Release'} {printable(key)}?", abort=True, err=True)
    freed = bool(vars(state)) and status.free(store, key, reset)
    if as_json:
        return print_json({"key": key, "released": freed})
    hint = "" if vars(state) else "; `dblock list` shows how keys are spelled"
    say(f"Released {key}." if freed else f"Nothing holds {key}{hint}.")
    if not reset and (limits := status.time_limits(state, now)):
        until = clock(to_datetime(max(limits.values())))
        say(f"Its {' and '.join(limits)} still stands until {until}; --reset forgets that.")
    return None
