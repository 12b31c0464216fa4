"""``celery dblock web``."""

import contextlib

import click
from celery import Celery

from celery_dblock.cli import dblock
from celery_dblock.cli.output import say
from celery_dblock.control.entries import load_tasks
from celery_dblock.control.overview import store_label


@dblock.command()
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=5566,
    metavar="N",
    help="The default is 5566, and 0 is any free one.",
)
@click.option("--read-only", is_flag=True, help="Let nobody change anything.")
@click.pass_obj
def web(app: Celery, port: int, read_only: bool) -> None:
    """Serve the dashboard on this host alone, and print its URL, which has a secret in it."""
    try:
        from celery_dblock.web.server import listening
    except ModuleNotFoundError as error:
        raise click.ClickException(str(error)) from None
    load_tasks(app)
    store = store_label(app)
    with (
        listening(app, port, "read" if read_only else "write") as (url, server),
        contextlib.suppress(KeyboardInterrupt),
    ):
        say(f"Showing {store}. Whoever has this URL can {'see' if read_only else 'see and change'} it:", err=True)
        say(url)
        server.serve_forever()
