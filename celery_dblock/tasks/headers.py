"""What a message tells the rules, and what a deferred call carries with it in its headers."""

import json
from datetime import datetime
from typing import TypedDict

from celery.app.task import Context

from celery_dblock.beat.headers import CATCHUP, SLOT
from celery_dblock.policy.model import Arrival, Attempt, Turn
from celery_dblock.tasks import CeleryTask
from celery_dblock.tasks.options import Options
from celery_dblock.util.units import to_moment

NOTES = "dblock_notes"
"""The header that holds a waiting call's `Notes`, as JSON."""

SERIALIZER = "dblock_serializer"
"""The serializer that the sender chose for this call. Celery does not tell the task, and a deferral must keep it."""


class Notes(TypedDict, total=False):
    """What a waiting call has learned so far. Workers of earlier releases read these names too."""

    resumed: bool
    """`Attempt.is_repeat`."""
    noted: bool
    """`Attempt.joined_burst`."""
    turn: Turn | None
    outages: int
    """How many times in a row the call has found the store unavailable."""


def attempt_of(task: CeleryTask, request: Context, options: Options, notes: Notes) -> Attempt:
    """Describe a request for the policy."""
    return Attempt(
        options.limits,
        options.on_conflict,
        call_id=str(request.id),
        task_id=str(request.id),
        retries=request.retries or 0,
        replacements=request.replaced_task_nesting or 0,
        slot=slot_of(request),
        arrival=_arrival(task, request, notes),
        joined_burst=notes.get("noted", False),
        waits_in_broker=not request.is_eager,
        turn=Turn(*turn) if (turn := notes.get("turn")) else None,
    )


def _arrival(task: CeleryTask, request: Context, notes: Notes) -> Arrival:
    if request.retries:
        return Arrival.RETRY
    # Without acks_late, a message is acknowledged before it starts. So one that the broker hands back never has.
    if task.acks_late and was_redelivered(request):
        return Arrival.REDELIVERED
    if request.headers and SLOT in request.headers and request.headers.get(CATCHUP) == "all":
        return Arrival.CATCH_UP
    return Arrival.DEFERRED_REPEAT if notes.get("resumed") else Arrival.FIRST


def notes_of(attempt: Attempt, outages: int) -> Notes:
    return Notes(resumed=attempt.is_repeat, noted=attempt.joined_burst, turn=attempt.turn, outages=outages)


def read_notes(request: Context) -> Notes:
    notes: Notes = json.loads(request.headers[NOTES]) if request.headers and NOTES in request.headers else {}
    return notes


def take_notes(request: Context) -> Notes:
    """Read the notes and remove them. A retry inherits the request's headers, but must start without notes."""
    notes = read_notes(request)
    if request.headers and NOTES in request.headers:
        request.headers = {name: value for name, value in request.headers.items() if name != NOTES}
    return notes


def slot_of(request: Context) -> int | None:
    headers = request.headers or {}
    return to_moment(datetime.fromisoformat(headers[SLOT])) if SLOT in headers else None


def was_deferred(request: Context) -> bool:
    return NOTES in (request.headers or ())


def was_redelivered(request: Context) -> bool:
    return bool(request.delivery_info and request.delivery_info.get("redelivered"))
