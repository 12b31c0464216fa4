"""``celery dblock``. Every celery command loads this module, so the subcommands are imported only when needed."""

import importlib
import logging

import click

from celery_dblock.errors import DblockError


class _Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for module in ("commands", "entries", "history", "steering", "web"):
            importlib.import_module(f"celery_dblock.cli.{module}")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> object:
        """Report any error as one line. Those that are not ours come from the user's tasks and schedule."""
        from celery_dblock.control.history import acting
        from celery_dblock.util.text import printable

        try:
            with acting("from the command line"):
                return super().invoke(ctx)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except Exception as error:
            message = str(error) if isinstance(error, DblockError) else f"{type(error).__name__}: {error}"
            raise click.ClickException(printable(message)) from None


@click.group(cls=_Group)
@click.pass_context
def dblock(ctx: click.Context, /, **_: object) -> None:
    """Inspect, steer and free locks and schedule entries, look up history, and check the store."""
    # The command reports a failure itself, so the log must not print it too.
    logging.getLogger("celery_dblock").addHandler(logging.NullHandler())
    ctx.obj = ctx.obj.app
