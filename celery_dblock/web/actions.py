"""What all actions share. A GET shows a form and what it would affect, and only a POST acts."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from flask import Response, redirect, render_template, request
from flask.typing import ResponseReturnValue

from celery_dblock.control.history import acting
from celery_dblock.errors import DblockError, StoreUnavailable
from celery_dblock.util.broker import SENDING_ERRORS
from celery_dblock.web.context import leave_notice
from celery_dblock.web.failures import status_for

GET_AND_POST = ["GET", "POST"]


@dataclass(frozen=True)
class Effects:
    """What an action would do now, in sentences."""

    sentences: Sequence[str]
    has_any: bool = True
    warnings: Sequence[str] = ()
    values: Mapping[str, str] = field(default_factory=dict)
    """What the form's fields have at first."""


@dataclass(frozen=True)
class Form:
    verb: str
    subject: str
    back: str
    """The address of the page that it belongs to."""
    fields: str | None = None
    """The name of their macro in forms.html."""
    is_destructive: bool = False


def handle(
    form: Form, act: Callable[[], str], effects: Callable[[], Effects] | None = None, then: str = ""
) -> ResponseReturnValue:
    """`act` returns the notice to show afterwards, on the page `then` or else on the one that the form belongs to."""
    if request.method != "POST":
        return render_template("action.html", form=form, effects=effects and effects())
    try:
        return perform(act, then or form.back)
    except DblockError as error:
        return rejected(form, error)


def rejected(form: Form, error: DblockError) -> tuple[str, int]:
    """This page needs no store, so the input is kept in an outage too."""
    return render_template("action.html", form=form, problem=problem_of(error)), status_for(error)


def perform(act: Callable[[], str], then: str) -> Response:
    user = request.remote_user
    with acting(f"from the dashboard, by {user}" if user else "from the dashboard"):
        notice = act()
    response: Response = redirect(then, 303)  # type: ignore[assignment]
    leave_notice(response, notice)
    return response


def problem_of(error: DblockError) -> str:
    if isinstance(error, StoreUnavailable):
        return f"The store is not answering, so this may not have taken effect. {error}"
    return str(error)


def typed(name: str) -> str | None:
    return request.form.get(name, "").strip() or None


@contextlib.contextmanager
def reaching_the_broker() -> Iterator[None]:
    """The cause is left out, since nobody has promised that it has no password in it."""
    try:
        yield
    except SENDING_ERRORS as error:
        raise DblockError(f"The broker or the result backend is unavailable ({type(error).__name__})") from None
