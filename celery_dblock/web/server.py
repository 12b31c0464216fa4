"""Serves the dashboard by itself, for ``celery dblock web``."""

import contextlib
import re
import secrets
import socket
from collections.abc import Iterable, Iterator
from typing import Any

from celery import Celery
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server
from werkzeug.wrappers import Response

from celery_dblock.errors import DblockError
from celery_dblock.util.text import to_bytes
from celery_dblock.web import create_app
from celery_dblock.web.access import Environ

_LOOPBACK = "127.0.0.1"
_OUR_HOSTS = r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?"
"""Any port will do, since an SSH tunnel may use another."""


class _QuietHandler(WSGIRequestHandler):
    def log(self, type: str, message: str, *args: Any) -> None:
        """Each line would have the secret in it."""


@contextlib.contextmanager
def listening(app: Celery, port: int, level: str) -> Iterator[tuple[str, BaseWSGIServer]]:
    """Yield the secret URL, and a server that has yet to serve."""
    secret = secrets.token_hex(16)
    try:
        listener = socket.create_server((_LOOPBACK, port))
    except OSError as error:
        raise DblockError(f"Cannot listen on port {port}: {error.strerror}. Choose another with --port") from None
    site = _BehindSecret(create_app(app, lambda environ: level), secret)
    with (
        listener,
        make_server(_LOOPBACK, port, site, True, request_handler=_QuietHandler, fd=listener.fileno()) as server,
    ):
        yield f"http://{_LOOPBACK}:{listener.getsockname()[1]}/{secret}/", server


class _BehindSecret:
    """The secret starts every path. A cookie with it would also go to whatever else listens on this host."""

    def __init__(self, dashboard: Any, secret: str) -> None:
        self._dashboard, self._prefix = dashboard, f"/{secret}"

    def __call__(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        # A page from elsewhere can point its own name at this host, and the browser would then let it read ours.
        if not re.fullmatch(_OUR_HOSTS, environ.get("HTTP_HOST", ""), re.IGNORECASE):
            return Response(f"Open this dashboard as {_LOOPBACK} or localhost.\n", 403)(environ, start_response)
        start, rest = environ["PATH_INFO"][: len(self._prefix)], environ["PATH_INFO"][len(self._prefix) :]
        if not secrets.compare_digest(to_bytes(start), to_bytes(self._prefix)):
            return Response("Open the whole URL that `dblock web` has printed.\n", 403)(environ, start_response)
        body: Iterable[bytes] = self._dashboard({**environ, "SCRIPT_NAME": start, "PATH_INFO": rest}, start_response)
        return body
