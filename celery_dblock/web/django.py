"""The dashboard as Django URLs. Active staff may read, and active superusers may write.

Example::

    urlpatterns = [path("dblock/", include("celery_dblock.web.django"))]
"""

import functools
import io
import sys
from typing import Any

from celery import Celery
from celery.app import app_or_default
from django.http import HttpRequest, HttpResponse
from django.urls import path
from django.views.decorators.csrf import csrf_exempt
from flask import Flask, Response

from celery_dblock.web import create_app
from celery_dblock.web.access import Environ

_USER = "celery_dblock.user"


def _view(request: HttpRequest, rest: str = "", **_: object) -> HttpResponse:
    answer = Response.from_app(_dashboard_of(app_or_default()), _environ_of(request, rest), buffered=True)
    cookies = answer.headers.getlist("Set-Cookie")
    answer.headers.remove("Set-Cookie")
    response = HttpResponse(answer.get_data(), status=answer.status_code, headers=dict(answer.headers))
    for cookie in cookies:
        response.cookies.load(cookie)
    return response


@functools.cache
def _dashboard_of(app: Celery) -> Flask:
    return create_app(app, _authorize)


def _authorize(environ: Environ) -> str | None:
    user = environ[_USER]
    if not user.is_active:
        return None
    return "write" if getattr(user, "is_superuser", False) else "read" if getattr(user, "is_staff", False) else None


def _environ_of(request: HttpRequest, rest: str) -> dict[str, Any]:
    """Under ASGI a request has no environ of its own, and under WSGI its body may have been read."""
    return {
        **request.META,
        "SCRIPT_NAME": _as_wsgi(request.path.removesuffix(rest).removesuffix("/")),
        "PATH_INFO": _as_wsgi(f"/{rest}"),
        "HTTP_HOST": request.get_host(),
        "CONTENT_LENGTH": str(len(request.body)),
        "REMOTE_USER": request.user.get_username(),
        "wsgi.input": io.BytesIO(request.body),
        "wsgi.errors": sys.stderr,
        "wsgi.url_scheme": request.scheme,
        _USER: request.user,
    }


def _as_wsgi(text: str) -> str:
    return text.encode().decode("latin-1")


# The dashboard checks its own CSRF token, and its forms do not have Django's.
urlpatterns = [path("", csrf_exempt(_view)), path("<path:rest>", csrf_exempt(_view))]
