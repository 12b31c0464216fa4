"""What every view needs: the Celery app, the arguments in its address, links, and the notice of the last action."""

import contextlib
import functools
import secrets
import sys
import threading
from collections.abc import Iterator
from urllib.parse import parse_qsl, quote, unquote, urlencode

from celery import Celery
from flask import Flask, Response, abort, after_this_request, current_app, request, url_for

from celery_dblock.control.entries import load_tasks
from celery_dblock.util.text import printable
from celery_dblock.web.access import set_cookie

_NOTICE = "dblock_notice"
_LONGEST_NOTICE = 300
"""A cookie may have 4,096 bytes, and a quoted character up to twelve."""

_loading = threading.Lock()


def install(dashboard: Flask, app: Celery) -> None:
    @functools.cache
    def with_tasks() -> Celery:
        """This waits for a request, since the module that mounts the dashboard may be one that the tasks import."""
        with _sparing_djangos_logging():
            load_tasks(app)
        return app

    dashboard.extensions["celery_dblock"] = with_tasks
    for function in (argument, link, new_form_id, take_notice):
        dashboard.add_template_global(function)


@contextlib.contextmanager
def _sparing_djangos_logging() -> Iterator[None]:
    """Celery sets Django up as it imports tasks. In a running site, that would drop its loggers and handlers."""
    if "django.apps" not in sys.modules or not sys.modules["django.apps"].apps.ready:
        yield
        return
    from django.conf import settings

    before, settings.LOGGING_CONFIG = settings.LOGGING_CONFIG, None
    try:
        yield
    finally:
        settings.LOGGING_CONFIG = before


def celery_app() -> Celery:
    with _loading:
        app: Celery = current_app.extensions["celery_dblock"]()
    return app


def link(endpoint: str, **arguments: str | None) -> str:
    """Keys and names are in the query. In a path or a form's field, their slashes, dots and line ends would change."""
    given = {name: value for name, value in arguments.items() if value}
    return url_for(endpoint) + (f"?{urlencode(given, safe=':*', errors='surrogatepass')}" if given else "")


def argument(name: str) -> str:
    """Read back what `link` wrote. Flask would replace a lone surrogate, which a key may have."""
    try:
        return dict(parse_qsl(request.query_string.decode(), errors="surrogatepass")).get(name, "")
    except UnicodeDecodeError:
        abort(400, "This address is damaged: it is not valid UTF-8.")


def required(name: str) -> str:
    return argument(name) or abort(400, f"This address lacks its {name}.")


def new_form_id() -> str:
    """Tell a form that is submitted again from one that is opened again."""
    return secrets.token_hex(16)


def leave_notice(response: Response, text: str) -> None:
    """A notice is not in the address, which may be reloaded or shared."""
    shown = printable(text)
    set_cookie(response, _NOTICE, quote(shown[:_LONGEST_NOTICE] + ("..." if shown[_LONGEST_NOTICE:] else "")), 60)


def take_notice() -> str:
    """A page that refreshes itself in another tab must not use the notice up."""
    if _NOTICE not in request.cookies or "X-Dblock-Refresh" in request.headers:
        return ""

    @after_this_request
    def forget(response: Response) -> Response:
        set_cookie(response, _NOTICE, "", 0)
        return response

    return unquote(request.cookies[_NOTICE])
