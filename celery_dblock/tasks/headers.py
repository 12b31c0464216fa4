"""What a message tells the rules, and what a deferred call carries with it in its headers."""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypedDict, TypeVar

from celery.app.task import Context
from dateutil.parser import isoparse
from kombu import serialization

from celery_dblock.beat.headers import CATCHUP, ENTRY, MANUAL, SLOT, TOKEN
from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.needs import Needs
from celery_dblock.policy.model import Arrival, Attempt, Turn
from celery_dblock.policy.record import USUAL_ORIGIN, Origin
from celery_dblock.tasks import CeleryTask, results
from celery_dblock.tasks.delivery import delivery_of
from celery_dblock.tasks.options import Options
from celery_dblock.util.units import to_moment

T = TypeVar("T")

NOTES = "dblock_notes"
"""The header that holds a waiting call's `Notes`, as JSON."""

SERIALIZER = "dblock_serializer"
"""The serializer that the sender chose for this call. Celery does not tell the task, and a deferral must keep it."""

PLACE = "dblock_place"
"""The lane and the place of an ordered call."""


class Notes(TypedDict, total=False):
    """What a waiting call has learned so far. Workers of earlier releases read these names too."""

    resumed: bool
    """`Attempt.is_repeat`."""
    noted: bool
    """`Attempt.joined_burst`."""
    turn: Turn | None
    outages: int
    """How many times in a row the call has found the store unavailable."""
    back_offs: int
    """`Attempt.back_offs`."""
    manual: bool
    """`Attempt.is_manual`."""
    receipt: str
    """The fingerprint of an earlier message of this call, which may have been parked."""


def attempt_of(task: CeleryTask, request: Context, options: Options, needs: Needs, notes: Notes) -> Attempt:
    """Describe a request for the policy."""
    return Attempt(
        needs.limits,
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
        is_broadcast=bool((delivery := delivery_of(request)) and delivery.is_broadcast),
        leaves_trace=leaves_trace(task, options) and not request.is_eager,
        may_run_unlocked=options.on_store_error == "run",
        origin=origin_of(task, options, has_result=not (options.unique is True and results.is_not_stored(task))),
        back_offs=notes.get("back_offs", 0),
        others=needs.others,
        has_own_key=options.needs.own_key is not None,
        is_manual=MANUAL in (request.headers or ()),
    )


def leaves_trace(task: CeleryTask, options: Options) -> bool:
    """Whether the record must tell if a message has started."""
    return task.acks_late and options.on_conflict != "defer"


def origin_of(task: CeleryTask, options: Options, has_result: bool) -> Origin:
    name = task.name if (key := options.needs.own_key) and key.lock_name != task.name else None
    return USUAL_ORIGIN if has_result and not name else Origin(name, has_result)


def _arrival(task: CeleryTask, request: Context, notes: Notes) -> Arrival:
    if request.retries:
        return Arrival.RETRY
    if request.headers and SLOT in request.headers and request.headers.get(CATCHUP) == "all":
        return Arrival.CATCH_UP
    if notes.get("resumed"):
        return Arrival.DEFERRED_REPEAT
    # Without acks_late, a message is acknowledged before it starts. So one that the broker hands back never has.
    return Arrival.REDELIVERED if task.acks_late and was_redelivered(request) else Arrival.FIRST


def notes_of(attempt: Attempt, earlier: Notes) -> Notes:
    notes = Notes(resumed=attempt.is_repeat, noted=attempt.joined_burst, turn=attempt.turn)
    notes["outages"] = earlier.get("outages", 0)
    if attempt.back_offs:
        notes["back_offs"] = attempt.back_offs
    if attempt.is_manual:
        notes["manual"] = True
    if "receipt" in earlier:
        notes["receipt"] = earlier["receipt"]
    return notes


def unnest(message_headers: dict[str, Any]) -> None:
    """Make our headers show in ``request.headers``, although the message has a header that is named "headers".

    Tracing libraries add one, and Celery then takes it for all of the custom headers. The user's own are moved too, or
    a deferral would lose them.
    """
    if (nested := message_headers.get("headers")) is not None:
        custom = Context(message_headers, headers=None).headers or {}
        message_headers["headers"] = {**(nested if isinstance(nested, dict) else {"headers": nested}), **custom}


def read_notes(request: Context) -> Notes:
    return _read(request, NOTES, _parse_notes, "the JSON that a deferral writes") or {}


def take_notes(request: Context) -> Notes:
    """Read the notes and remove them. A retry inherits the request's headers, but must start without notes."""
    notes = read_notes(request)
    if request.headers and NOTES in request.headers:
        request.headers = {name: value for name, value in request.headers.items() if name != NOTES}
    return notes


def slot_of(request: Context) -> int | None:
    return _read(request, SLOT, _parse_slot, "an ISO 8601 time with a zone, such as 2030-01-31T09:00Z")


def claim_of(request: Context) -> tuple[str, str]:
    """Return the entry and the token of a slot's message."""
    entry, token = (_read(request, name, _parse_text, "text") for name in (ENTRY, TOKEN))
    if entry is None or token is None or slot_of(request) is None:
        raise ConfigurationError(f"The header {TOKEN} needs {ENTRY} and {SLOT} beside it: let beat set all three")
    return entry, token


def entry_of(request: Context) -> str | None:
    return _read(request, ENTRY, _parse_text, "text")


def serializer_of(request: Context) -> str | None:
    """Return the serializer that the sender chose for this one call. Only ``apply_async`` puts it in a header."""
    named = _read(request, SERIALIZER, _parse_serializer, "the name of a serializer that this worker has")
    content_type = (delivery := delivery_of(request)) and delivery.content_type
    return named or serialization.registry.type_to_name.get(content_type)  # type: ignore[attr-defined]


def was_deferred(request: Context) -> bool:
    return NOTES in (request.headers or ())


def was_redelivered(request: Context) -> bool:
    return bool(request.delivery_info and request.delivery_info.get("redelivered"))


def _read(request: Context, name: str, parse: Callable[[Any], T], wanted: str) -> T | None:
    if not request.headers or (value := request.headers.get(name)) is None:
        return None
    try:
        return parse(value)
    except (AttributeError, OverflowError, RecursionError, TypeError, ValueError):
        problem = f"The header {name}={value!r:.100} is not valid"
        raise ConfigurationError(f"{problem}: remove it, or give {wanted}") from None


def _parse_notes(text: str) -> Notes:
    notes: Notes = json.loads(text)
    numbers = [notes.get("outages", 0), notes.get("back_offs", 0), *Turn(*notes.get("turn") or (0, 0, 0))]
    if not all(type(number) is int and 0 <= number < 2**62 for number in numbers):
        raise ValueError
    if not re.fullmatch("[0-9a-f]{32}", notes.get("receipt", "0" * 32)):
        raise ValueError
    return notes


def _parse_slot(value: str | datetime) -> int:
    return to_moment(value if isinstance(value, datetime) else isoparse(value.strip().upper()))


def _parse_serializer(name: str) -> str:
    if name not in serialization.registry.name_to_type:  # type: ignore[attr-defined]
        raise ValueError
    return name


def _parse_text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value
