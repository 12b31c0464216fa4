"""The dashboard. It needs the extra ``web``.

`access` decides who may do what, `pages` shows things, and `lock_actions` and `entry_actions` change them. All of them
ask `celery_dblock.control`.
"""

from collections.abc import Callable
from typing import Any

from celery import Celery

try:
    from flask import Flask
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f'The dashboard needs {error.name}: pip install "celery-dblock[web]"') from None

from celery_dblock.errors import ConfigurationError
from celery_dblock.web import access, context, entry_actions, failures, formats, lock_actions, pages

__all__ = ["create_app"]


def create_app(app: Celery, authorize: Callable[[dict[str, Any]], str | None]) -> Flask:
    """Return the dashboard as a WSGI app, to mount under any prefix.

    Args:
        app: The app whose locks and entries to show. Its tasks are imported when the first page is asked for.
        authorize: It is given each request's WSGI environ, and returns "read", "write", or None to refuse.

    Example::

        dashboard = create_app(app, lambda environ: "write" if environ.get("REMOTE_USER") == "ops" else None)
    """
    if not callable(authorize):
        raise ConfigurationError('authorize is not a function: give one that returns None, "read" or "write"')
    dashboard = Flask(__name__)
    formats.install(dashboard)
    access.install(dashboard, authorize)
    context.install(dashboard, app)
    failures.install(dashboard)
    for module in (pages, lock_actions, entry_actions):
        dashboard.register_blueprint(module.blueprint)
    return dashboard
