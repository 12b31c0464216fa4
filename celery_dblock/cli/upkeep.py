"""``prune`` and ``schema``."""

import click
from celery import Celery

from celery_dblock.cli.output import print_json, say
from celery_dblock.stores import pruning
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.sql.backend import SqlBackend


def prune(app: Celery, as_json: bool) -> None:
    store = store_for(app)
    deleted = pruning.prune(store)
    if as_json:
        print_json({"deleted": deleted})
    else:
        say(
            f"Deleted {deleted} expired record(s)."
            if store.backend.needs_pruning
            else "This store expires its own records."
        )


def schema(app: Celery) -> None:
    backend = store_for(app).backend
    if not isinstance(backend, SqlBackend):
        raise click.ClickException(f"The store {backend.label} is not a SQL database, and needs no schema")
    click.echo(backend.schema())
