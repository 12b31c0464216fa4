"""Prints tables for people and JSON for scripts. Users' text is never taken for markup or terminal codes."""

import dataclasses
import itertools
import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import click
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from celery_dblock.util.text import printable

_ROWS_AT_ONCE = 200

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def say(line: str, err: bool = False) -> None:
    click.echo(printable(line), err=err)


def clock(moment: datetime | None) -> str:
    return "-" if moment is None else moment.strftime("%Y-%m-%dT%H:%M:%SZ")


def print_json(value: object) -> None:
    click.echo(_json(value))


def print_json_array(items: Iterable[object]) -> None:
    # Print nothing until the first item has been read, so that a store that is down leaves no broken JSON.
    opener = "["
    for item in items:
        sys.stdout.write(opener + _json(item))
        opener = ", "
    click.echo("[]" if opener == "[" else "]")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], if_empty: str) -> None:
    """Print the rows as they come, so that a long list needs no more memory than a short one."""
    # In a pipe, never wrap a line. A key that was wrapped could not be copied or searched for.
    console = Console() if sys.stdout.isatty() else Console(width=10_000)
    remaining, is_empty = iter(rows), True
    while batch := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        table = Table(*(Column(heading, overflow="fold") for heading in headings), box=None, pad_edge=False)
        for row in batch:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(table)
        is_empty = False
    if is_empty:
        say(if_empty)


def _json(value: object) -> str:
    def plain(item: Any) -> object:
        return item.isoformat() if isinstance(item, datetime) else dataclasses.asdict(item)

    return json.dumps(value, default=plain)
