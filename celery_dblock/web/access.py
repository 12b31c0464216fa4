"""Decides who may see and do what. One check comes before every route, so a new route is closed until it is opened."""

import logging
import re
import secrets
from collections.abc import Callable, Iterable
from typing import Any

from flask import Flask, Response, abort, g, request

from celery_dblock.telemetry import logs
from celery_dblock.util.text import to_bytes

Environ = dict[str, Any]
Authorize = Callable[[Environ], str | None]

_LEVEL = "celery_dblock.access"
_COOKIE = "dblock_csrf"
_LARGEST_FORM = 400_000
"""An entry may have 64 KiB, and a form needs up to three bytes for each."""

_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


def install(dashboard: Flask, authorize: Authorize) -> None:
    serve = dashboard.wsgi_app

    def authorize_and_serve(environ: Environ, start_response: Any) -> Iterable[bytes]:
        """`authorize` comes before our request context, which would hide that of a Flask app that has mounted us."""
        level = authorize(environ)
        if level and level not in ("read", "write"):
            problem = f'The dashboard\'s authorize returned a {type(level).__name__} other than "read" and "write"'
            logs.log_trouble("authorize", logging.ERROR, "authorize_invalid", f"{problem}, so it refuses the request")
        return serve({**environ, _LEVEL: level}, start_response)

    dashboard.wsgi_app = authorize_and_serve  # type: ignore[method-assign]
    dashboard.config["MAX_CONTENT_LENGTH"] = _LARGEST_FORM
    dashboard.before_request(_check)
    dashboard.after_request(_protect)
    dashboard.add_template_global(may_write)
    dashboard.add_template_global(csrf_token)


def may_write() -> bool:
    return bool(request.environ[_LEVEL] == "write")


def csrf_token() -> str:
    """Return what a form must send back. Another site can make a browser send our cookie, but cannot read it."""
    if "csrf_token" not in g:
        g.csrf_token = _token_in_cookie() or secrets.token_hex(16)
    return str(g.csrf_token)


def set_cookie(response: Response, name: str, value: str, seconds: int | None = None) -> None:
    """Only the dashboard's own paths get the cookie."""
    path = f"{request.script_root}/"
    response.set_cookie(name, value, seconds, path=path, secure=request.is_secure, httponly=True, samesite="Lax")


def _check() -> Response | None:
    if request.environ[_LEVEL] not in ("read", "write"):
        return Response("You are not allowed to see this dashboard.\n", 403, mimetype="text/plain")
    only_looks = request.method in ("GET", "HEAD")
    if not (may_write() or (only_looks and request.blueprint in (None, "pages"))):
        abort(403, "You may look at this dashboard, but not change anything.")
    if not only_looks and not _is_from_our_page():
        abort(403, "This form was sent from another site or origin, so nothing is changed.")
    if not only_looks and not _has_token():
        abort(403, "This form's CSRF token is missing or out of date, so nothing is changed. Reload it, and try again.")
    return None


def _is_from_our_page() -> bool:
    """A neighbouring subdomain or port can plant a cookie, and so choose the token. It cannot forge these headers."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return request.origin is None or request.origin.lower().partition("://")[2] == request.host.lower()


def _has_token() -> bool:
    expected = _token_in_cookie()
    return bool(expected) and secrets.compare_digest(to_bytes(request.form.get("csrf_token", "")), to_bytes(expected))


def _token_in_cookie() -> str:
    token = request.cookies.get(_COOKIE, "")
    return token if re.fullmatch("[0-9a-f]{32}", token) else ""


def _protect(response: Response) -> Response:
    response.headers.update(_HEADERS)
    response.headers["Cache-Control"] = "private, no-cache" if request.endpoint == "static" else "no-store"
    if "csrf_token" in g and not _token_in_cookie():
        set_cookie(response, _COOKIE, g.csrf_token)
    return response
