"""The pages that a reader may see. None of them changes anything."""

from datetime import datetime, timezone
from itertools import islice

from flask import Blueprint, render_template

from celery_dblock.control import browsing, explaining, history, slots, steering
from celery_dblock.control import overview as control_overview
from celery_dblock.control.entries import Entries, ignores_django_rows
from celery_dblock.errors import ConfigurationError, DblockError
from celery_dblock.web import chart
from celery_dblock.web.context import argument, celery_app, required
from celery_dblock.web.failures import status_for

blueprint = Blueprint("pages", __name__)

NEXT_RUNS = 5
_LOCKS, _ENTRIES, _LINES = 50, 25, 100
"""How many of each a page of them has."""
_WAITING_CALLS, _LINES_IN_A_CHART, _LATEST_LINES = 10, 500, 10
_SHORT_STRIP, _LONG_STRIP = 10, 40


@blueprint.get("/")
def overview() -> str:
    app = celery_app()
    return render_template(
        "overview.html", overview=control_overview.overview(app), store=control_overview.store_label(app)
    )


@blueprint.get("/locks")
def locks() -> str:
    page = browsing.locks(celery_app(), argument("q").strip(), argument("after"), _LOCKS)
    return render_template("locks.html", page=page)


@blueprint.get("/lock")
def lock() -> str:
    app, key = celery_app(), required("key")
    explained = explaining.explain(app, key, _WAITING_CALLS)
    lines = list(islice(history.latest(app, _LINES_IN_A_CHART, key=key), _LINES_IN_A_CHART))
    return render_template(
        "lock.html",
        lock=explained,
        narrower=steering.narrower_than(app, key),
        lines=lines[:_LATEST_LINES],
        chart=chart.of_lines(lines, datetime.now(timezone.utc)) if lines else None,
        cut_at=_LINES_IN_A_CHART if len(lines) == _LINES_IN_A_CHART else None,
        kept_for=history.kept_for(app),
    )


@blueprint.get("/schedules")
def schedules() -> str:
    app = celery_app()
    page = browsing.entries(app, argument("q").strip(), argument("after"), _ENTRIES)
    fates = {row.status.name: slots.latest_fates(app, row.status.name, _SHORT_STRIP) for row in page.rows}
    return render_template("schedules.html", page=page, fates=fates, ignores_django=ignores_django_rows(app))


@blueprint.get("/entry")
def entry() -> tuple[str, int]:
    """An entry that is gone or is not valid still has its history."""
    app, name = celery_app(), required("name")
    entries, outlook, problem = Entries(app), None, None
    try:
        outlook = entries.outlook(*found, count=NEXT_RUNS) if (found := entries.find(name)) else None
    except ConfigurationError as error:
        problem = str(error)
    is_stored, is_own = entries.stored.has(name), entries.own.has(name)
    page = render_template(
        "entry.html",
        name=name,
        outlook=outlook,
        problem=problem,
        is_stored=is_stored,
        is_own=is_own,
        fates=slots.latest_fates(app, name, _LONG_STRIP),
        lines=list(islice(history.latest(app, _LATEST_LINES, entry=name), _LATEST_LINES)),
        kept_for=history.kept_for(app),
    )
    return page, 200 if is_stored or is_own else 404


@blueprint.get("/history", endpoint="history")
def search_history() -> tuple[str, int]:
    app = celery_app()
    typed = {name: argument(name) for name in ("key", "task_id", "entry", "since", "until")}
    about = {"typed": typed, "kept_for": history.kept_for(app)}
    try:
        lines, after = _search(typed)
    except DblockError as error:
        return render_template("history.html", problem=str(error), **about), status_for(error)
    return render_template("history.html", lines=lines, after=after, **about), 200


def _search(typed: dict[str, str]) -> tuple[list[history.HistoryLine], str | None]:
    """A key or a name may have spaces at its ends, but these are more often from copying it."""
    app, stripped = celery_app(), {name: text.strip() for name, text in typed.items()}
    given = {name: text if text.strip() else None for name, text in typed.items()}
    lines, after = history.page(app, history.query_of(app, **given, after=argument("after")), _LINES)
    return (lines, after) if lines or stripped == typed else _search(stripped)
