"""What a writer can do to locks and their parked calls."""

import re

from flask import Blueprint
from flask.typing import ResponseReturnValue

from celery_dblock.control import explaining, steering, upkeep
from celery_dblock.control.locks import Locks
from celery_dblock.control.steering import PauseStatus
from celery_dblock.web.actions import GET_AND_POST, Effects, Form, handle, reaching_the_broker, typed
from celery_dblock.web.context import celery_app, link, required
from celery_dblock.web.formats import counted

blueprint = Blueprint("locks", __name__)

_EXAMPLES = 20


@blueprint.route("/lock/pause", methods=GET_AND_POST)
def pause() -> ResponseReturnValue:
    key = required("key")

    def act() -> str:
        Locks(celery_app()).pause(key, typed("duration"))
        return f"Paused {key}."

    def effects() -> Effects:
        earlier, _ = steering.in_force_at(celery_app(), key)
        replaced = ["This replaces its pause, even with a shorter one."] if earlier and earlier.key == key else []
        return Effects(["Calls will wait, and running ones will go on.", *replaced], warnings=_doubts_about(key))

    return handle(_form("Pause", key, "pause"), act, effects)


@blueprint.route("/lock/resume", methods=GET_AND_POST)
def resume() -> ResponseReturnValue:
    key = required("key")

    def act() -> str:
        return f"Resumed {key}." if Locks(celery_app()).resume(key) else f"{key} had no pause of its own."

    def effects() -> Effects:
        in_force, _ = steering.in_force_at(celery_app(), key)
        paused = [key] if in_force and in_force.key == key else []
        paused += [each.key for each in steering.narrower_than(celery_app(), key) if isinstance(each, PauseStatus)]
        more = f" and {len(paused) - _EXAMPLES:,} more" if paused[_EXAMPLES:] else ""
        ended = f"This ends the pauses of {', '.join(paused[:_EXAMPLES])}{more}." if paused else "It has no pause."
        return Effects([ended, "Any back-off of a key that it covers ends too."])

    return handle(_form("Resume", key), act, effects)


@blueprint.route("/lock/override", methods=GET_AND_POST)
def override() -> ResponseReturnValue:
    key = required("key")

    def act() -> str:
        # Anything but a number is passed on as it is, for the usual error.
        text = typed("concurrency")
        concurrency = int(text) if text and re.fullmatch(r"[+-]?\d{1,30}", text) else text
        Locks(celery_app()).override(key, concurrency=concurrency, rate=typed("rate"), interval=typed("interval"))  # type: ignore[arg-type]
        return f"Overrode the limits of {key}."

    def effects() -> Effects:
        _, earlier = steering.in_force_at(celery_app(), key)
        sentences, values = ["What you leave empty follows the code."], {}
        if earlier and earlier.key == key:
            sentences.append("This replaces its override, which is filled in.")
            values = {name: str(value) for name, value in vars(earlier).items() if value is not None}
        elif earlier:
            sentences.append(f"For this key, it beats the override of {earlier.key}, which is {earlier.limits}.")
        return Effects(sentences, warnings=_doubts_about(key), values=values)

    return handle(_form("Override", key, "override"), act, effects)


@blueprint.post("/lock/clear-override")
def clear_override() -> ResponseReturnValue:
    key = required("key")

    def act() -> str:
        had_one = Locks(celery_app()).clear_override(key)
        return f"Cleared the override of {key}." if had_one else f"{key} had no override of its own."

    return handle(_form("Clear the override of", key), act)


@blueprint.route("/lock/release", methods=GET_AND_POST, defaults={"is_reset": False})
@blueprint.route("/lock/reset", methods=GET_AND_POST, defaults={"is_reset": True}, endpoint="reset")
def release(is_reset: bool) -> ResponseReturnValue:
    key = required("key")

    def act() -> str:
        if upkeep.release(celery_app(), key, is_reset):
            return f"{'Reset' if is_reset else 'Released'} {key}."
        return f"Nothing held {key}."

    return handle(
        _form("Reset" if is_reset else "Release", key, is_destructive=True), act, lambda: _of_release(key, is_reset)
    )


@blueprint.route("/lock/purge", methods=GET_AND_POST)
def purge() -> ResponseReturnValue:
    key = required("key")

    def act() -> str:
        with reaching_the_broker():
            return f"Purged {counted(Locks(celery_app()).purge(key), 'call')}."

    fate = "will end as REVOKED and never run, and so will any chain or chord that waits. This cannot be undone."
    return handle(_form("Purge", key, is_destructive=True), act, lambda: _of_parked_calls(key, fate))


@blueprint.route("/lock/requeue", methods=GET_AND_POST)
def requeue() -> ResponseReturnValue:
    key = required("key")
    return _requeue(key, _form("Requeue", key, is_destructive=True))


@blueprint.route("/requeue-all", methods=GET_AND_POST)
def requeue_all() -> ResponseReturnValue:
    return _requeue(None, Form("Requeue", "all parked calls", link("pages.overview"), is_destructive=True))


def _requeue(key: str | None, form: Form) -> ResponseReturnValue:
    def act() -> str:
        with reaching_the_broker():
            return f"Sent {counted(Locks(celery_app()).requeue(key), 'call')} to the broker."

    fate = "will be sent to the broker. Workers that still park calls will park them again, in new places."
    return handle(form, act, lambda: _of_parked_calls(key, fate))


def _form(verb: str, key: str, fields: str | None = None, is_destructive: bool = False) -> Form:
    return Form(verb, key, link("pages.lock", key=key), fields, is_destructive)


def _doubts_about(key: str) -> list[str]:
    left_out, is_known = upkeep.reach_of(celery_app(), key)
    if left_out:
        return [f"This leaves out this name's keys, such as {', '.join(left_out)}. {key}:* covers them."]
    spelling = 'A value that is no plain word has quotes, as in plan:"42", and the only pattern is NAME:*.'
    return [] if is_known else [f"Nothing has used {key} lately, so check it against the list of locks. {spelling}"]


def _of_release(key: str, is_reset: bool) -> Effects:
    lock = explaining.explain(celery_app(), key)
    if not lock.is_on_record:
        return Effects(["Nothing is on record for this key, so there is nothing to free."], has_any=False)
    sentences = [
        f"Task {each.task_id or '(no id)'} on {each.host} will go on running, and may be overlapped."
        for each in lock.status.holders
    ]
    sentences.append("The lock, its queued marks and the places of ordered calls that have not arrived will be freed.")
    if is_reset:
        sentences.append(
            "Its interval, its rate and any success will be forgotten, so work that is done may run again."
        )
    return Effects([*sentences, "No task is stopped, and no parked call is removed."])


def _of_parked_calls(key: str | None, fate: str) -> Effects:
    if count := upkeep.count_parked(celery_app(), key):
        return Effects(
            [f"{counted(count, 'parked call')} {fate}", "This also covers any call that is parked before you confirm."]
        )
    return Effects(["No call is parked."], has_any=False)
