"""What a writer can do to schedule entries."""

from dataclasses import replace
from datetime import datetime

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from celery_dblock.control import drafts, upkeep
from celery_dblock.control.drafts import Draft
from celery_dblock.control.entries import Entries, EntryStatus, unknown
from celery_dblock.control.schedules import Schedules, send_slots, slots_to_backfill
from celery_dblock.errors import ConfigurationError, DblockError
from celery_dblock.util.units import to_datetime
from celery_dblock.web.actions import (
    GET_AND_POST,
    Effects,
    Form,
    handle,
    perform,
    problem_of,
    reaching_the_broker,
    rejected,
    typed,
)
from celery_dblock.web.context import celery_app, link, required
from celery_dblock.web.failures import status_for
from celery_dblock.web.formats import clock, counted
from celery_dblock.web.pages import NEXT_RUNS

blueprint = Blueprint("entries", __name__)

_NOT_AGAIN = "That form has been submitted before, so nothing more is sent. History shows what it has done."
_TERMS = "waits for a busy lock, and neither obeys nor uses up lock_interval."


@blueprint.route("/entry/new", methods=GET_AND_POST)
def new() -> ResponseReturnValue:
    return _edit(_as_typed(typed("name") or "", is_new=True))


@blueprint.route("/entry/edit", methods=GET_AND_POST)
def edit() -> ResponseReturnValue:
    name = required("name")
    return _edit(_as_typed(name, is_new=False) if request.method == "POST" else drafts.of_entry(celery_app(), name))


@blueprint.post("/entry/pause")
def pause() -> ResponseReturnValue:
    name = required("name")

    def act() -> str:
        Schedules(celery_app()).pause(name)
        return f"Paused {name}."

    return handle(_form("Pause", name), act)


@blueprint.post("/entry/resume")
def resume() -> ResponseReturnValue:
    name = required("name")

    def act() -> str:
        return f"Resumed {name}." if Schedules(celery_app()).resume(name) else f"{name} was not paused."

    return handle(_form("Resume", name), act)


@blueprint.route("/entry/remove", methods=GET_AND_POST)
def remove() -> ResponseReturnValue:
    name = required("name")

    def act() -> str:
        if not Schedules(celery_app()).delete(name):
            raise unknown(name)
        return f"Removed {name}."

    def effects() -> Effects:
        if not (entries := Entries(celery_app())).stored.has(name):
            return Effects(["The store has no such entry. Any other is removed where it is defined."], has_any=False)
        if entries.own.has(name):
            afterwards = "The entry of the same name in beat_schedule or django-celery-beat goes on running."
        else:
            afterwards = "No further slot of it will be sent. Calls that have been sent will still run."
        return Effects(["The stored entry will be deleted, with its arguments. This cannot be undone.", afterwards])

    return handle(_form("Remove", name, is_destructive=True), act, effects, link("pages.schedules"))


@blueprint.route("/entry/run", methods=GET_AND_POST)
def run() -> ResponseReturnValue:
    name = required("name")

    def act() -> str:
        if _is_repeated():
            return _NOT_AGAIN
        with reaching_the_broker():
            return f"Sent {name} as {Schedules(celery_app()).run_now(name).id}."

    def effects() -> Effects:
        return Effects([f"One call of {_status(name).task} will be sent now, even in a pause.", f"It {_TERMS}"])

    return handle(_form("Run", name), act, effects)


@blueprint.route("/entry/backfill", methods=GET_AND_POST)
def backfill() -> ResponseReturnValue:
    """The first POST gives the range, and is answered with what that would send. The second confirms it."""
    name, given = required("name"), (typed("from") or "", typed("to") or "")

    def act() -> str:
        entry, slots = slots_to_backfill(celery_app(), name, *given)
        if _is_repeated():
            return _NOT_AGAIN
        with reaching_the_broker():
            return f"Sent {counted(len(send_slots(entry, slots)), 'call')} of {name}."

    if request.method != "POST":
        effects = Effects([f"A time without a zone is in {_status(name).timezone}."])
        return render_template("action.html", form=_form("Backfill", name, "range"), effects=effects)
    form = _form("Backfill", name, "range_to_confirm", is_destructive=True)
    try:
        if typed("confirmed"):
            return perform(act, form.back)
        return render_template("action.html", form=form, effects=_of_backfill(name, *given))
    except DblockError as error:
        return rejected(_form("Backfill", name, "range"), error)


def _is_repeated() -> bool:
    """A double click, or the browser's Back, must not send the calls a second time."""
    return (form_id := typed("form_id")) is not None and not upkeep.is_first_use(celery_app(), form_id)


def _of_backfill(name: str, start: str, end: str) -> Effects:
    entry, slots = slots_to_backfill(celery_app(), name, start, end)
    if not slots:
        raise ConfigurationError(f"{name} has no slot in that range")
    first, last = (clock(to_datetime(slot), entry.zone) for slot in (slots[0], slots[-1]))
    calls = f"{counted(len(slots), 'call')} of {entry.message.task} will be sent, for the slots from {first} to {last}."
    return Effects([calls, "Each is sent whether or not its slot has run before.", f"Each {_TERMS}"])


def _edit(draft: Draft) -> ResponseReturnValue:
    app, problem, status = celery_app(), None, 200

    def save() -> str:
        drafts.save(app, draft)
        doubt = "" if draft.task.strip() in app.tasks else " This app has no such task, so check its name."
        return f"Saved {draft.name}.{doubt}"

    if request.method == "POST" and not typed("preview"):
        try:
            return perform(save, link("pages.entry", name=draft.name))
        except DblockError as error:
            problem, status = problem_of(error), status_for(error)
            draft = replace(draft, version=error.version) if isinstance(error, drafts.Outdated) else draft
    tasks = sorted(name for name in app.tasks if not name.startswith("celery."))
    about = {"draft": draft, "problem": problem, "tasks": tasks, "default_zone": str(app.timezone)}
    return render_template("edit.html", preview=_preview(draft), **about), status


def _preview(draft: Draft) -> list[datetime] | str:
    """Return the next runs, or why there are none."""
    try:
        return drafts.preview(celery_app(), draft, NEXT_RUNS) if draft.schedule.strip() else []
    except DblockError as error:
        return str(error)


def _as_typed(name: str, is_new: bool) -> Draft:
    fields = ("task", "schedule", "timezone", "args", "kwargs", "queue", "version")
    return Draft(name, **{each: request.form.get(each, "") for each in fields}, is_new=is_new)


def _status(name: str) -> EntryStatus:
    if (status := Schedules(celery_app()).get(name)) is None:
        raise unknown(name)
    return status


def _form(verb: str, name: str, fields: str | None = None, is_destructive: bool = False) -> Form:
    return Form(verb, name, link("pages.entry", name=name), fields, is_destructive)
