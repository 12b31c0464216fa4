"""Turns errors into pages that say what is wrong."""

from flask import Flask, render_template
from werkzeug.exceptions import HTTPException, InternalServerError, NotFound, RequestEntityTooLarge

from celery_dblock.errors import ConfigurationError, DblockError, StoreUnavailable

_OWN_WORDS = {
    InternalServerError: "Something has gone wrong in the dashboard. The server's log has the details.",
    NotFound: "The dashboard has no page at this address.",
    RequestEntityTooLarge: "This form is too large, so nothing is changed. An entry may have 64 KiB.",
}


def install(dashboard: Flask) -> None:
    # With FLASK_DEBUG set for the site that mounts us, a traceback and its variables would otherwise reach the page.
    dashboard.config["PROPAGATE_EXCEPTIONS"] = False
    dashboard.register_error_handler(DblockError, _show_ours)
    dashboard.register_error_handler(HTTPException, _show_http)


def status_for(error: DblockError) -> int:
    return 400 if isinstance(error, ConfigurationError) else 503


def _show_ours(error: DblockError) -> tuple[str, int]:
    is_outage = isinstance(error, StoreUnavailable)
    title = "The store is not answering" if is_outage else "This cannot be shown"
    return render_template("failure.html", title=title, problem=str(error), is_outage=is_outage), status_for(error)


def _show_http(error: HTTPException) -> tuple[str, int, list[tuple[str, str]]]:
    problem = _OWN_WORDS.get(type(error), error.description)
    return render_template("failure.html", title=error.name, problem=problem), error.code or 500, error.get_headers()
