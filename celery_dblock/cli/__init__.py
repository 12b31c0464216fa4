"""``celery dblock``. Every celery command loads this module, so each subcommand imports what it needs when it runs."""

from typing import Any

import click

from celery_dblock.errors import DblockError
from celery_dblock.worker import patches

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            from celery_dblock.util.text import printable

            # Others come from the user's own tasks and schedule, which the commands load.
            message = str(error) if isinstance(error, DblockError) else f"{type(error).__name__}: {error}"
            raise click.ClickException(printable(message)) from None


@click.group(cls=_Group)
@click.pass_context
def dblock(ctx: click.Context, /, **_: Any) -> None:
    """Inspect and free locks, and check the store."""
    import logging

    # A failure is reported once, by the command.
    logging.getLogger("celery_dblock").addHandler(logging.NullHandler())
    ctx.obj = ctx.obj.app


@dblock.command("list")
@click.argument("prefix", default="")
@_json
@click.option("--watch", is_flag=True, help="Print the list again every second, until interrupted.")
@click.pass_obj
def list_locks(app: Any, prefix: str, as_json: bool, watch: bool) -> None:
    """List the locks in force, or those whose keys start with PREFIX."""
    from celery_dblock.cli import locks

    locks.list_locks(app, prefix, as_json, watch)


@dblock.command()
@click.argument("key")
@_json
@click.pass_obj
def show(app: Any, key: str, as_json: bool) -> None:
    """Explain whether a call on KEY would be refused now, and until when."""
    from celery_dblock.cli import locks

    locks.show(app, key, as_json)


@dblock.command()
@click.argument("key")
@click.option("--reset", is_flag=True, help="Also forget the interval and the rate.")
@click.option("--yes", is_flag=True, help="Do not ask.")
@_json
@click.pass_obj
def release(app: Any, key: str, reset: bool, yes: bool, as_json: bool) -> None:
    """Free the holders and queued marks of KEY. No task is stopped."""
    from celery_dblock.cli import locks

    locks.release(app, key, reset, yes, as_json)


@dblock.command()
@click.option("--after", metavar="TIME", help="List the slots after this ISO 8601 time (UTC unless it says), not now.")
@click.option("--next", "count", type=click.IntRange(1, 10_000), default=1, metavar="N", help="Slots to list for each.")
@_json
@click.pass_obj
def schedule(app: Any, after: str | None, count: int, as_json: bool) -> None:
    """Show each entry's last and next slots."""
    from celery_dblock.cli import entries

    _import_tasks(app)
    entries.show_schedule(app, after, count, as_json)


@dblock.command()
@_json
@click.pass_obj
def check(app: Any, as_json: bool) -> None:
    """Try the store, and check the settings, tasks and entries."""
    from celery_dblock.cli import checks

    _import_tasks(app)
    checks.check(app, as_json)


@dblock.command()
@_json
@click.pass_obj
def prune(app: Any, as_json: bool) -> None:
    """Delete expired records now. Workers and beats also do so by themselves."""
    from celery_dblock.cli import upkeep

    upkeep.prune(app, as_json)


@dblock.command()
@click.pass_obj
def schema(app: Any) -> None:
    """Print the table's DDL, for your own migrations."""
    from celery_dblock.cli import upkeep

    upkeep.schema(app)


def _import_tasks(app: Any) -> None:
    app.loader.import_default_modules()
    app.finalize()
    patches.adopt_all(app)
