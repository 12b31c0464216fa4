"""``back_off``: a run pauses a limit for everyone, and waits for it again."""

import email.utils
import math
import time
from datetime import datetime, timezone
from typing import NoReturn

from celery_dblock.errors import ConfigurationError, LockBusy, StoreUnavailable
from celery_dblock.locks.acquisition import as_error
from celery_dblock.locks.limit import Limit
from celery_dblock.locks.records import change_lock, change_soon, keep_trying
from celery_dblock.policy import pauses, unique
from celery_dblock.policy.model import Arrival, Attempt, Submission, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import deferral, fates, headers, ordering
from celery_dblock.tasks.delivery import parked_call_of
from celery_dblock.tasks.execution import Execution, NotToBeRetried, time_limit_of_caller
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import DAY, MINUTE, SECOND, brief, measure


def back_off(execution: Execution, delay: object, limit: Limit | None, max_back_offs: int) -> NoReturn:
    task, needs, attempt = execution.task, execution.needs, execution.attempt
    if type(max_back_offs) is not int or max_back_offs < 0:
        raise ConfigurationError(f"max_back_offs={brief(max_back_offs)} is not valid: give a whole number from 0")
    if needs is None:
        raise LockBusy(f"{task.name} cannot back off, since no call of it is running in this thread", reason="paused")
    key = needs.key if limit is None else needs.key_of(limit)
    length = length_of(delay, attempt.back_offs if attempt else 0)
    is_paused = _pause(execution, key, length)
    fates.note(task.app, None if execution.is_direct else task.request, "backed_off", key=key, reason="paused")
    wait = Wait("paused", None, length, length, key=key)
    if attempt is None or not (execution.is_message or attempt.parking) or attempt.back_offs >= max_back_offs:
        raise NotToBeRetried(*as_error(key, wait).args)
    # Without the pause in the store, a parked call would come straight back. A countdown still keeps it away.
    attempt = attempt._replace(
        arrival=Arrival.DEFERRED_REPEAT,
        joined_burst=True,
        back_offs=attempt.back_offs + 1,
        parking=attempt.parking if is_paused else None,
    )
    execution.was_resent = True
    _wait_again(execution, needs.key, attempt, wait)


def length_of(delay: object, back_offs: int) -> int:
    """Read a duration, or a ``Retry-After`` value in either form. For anything else, double with each back-off."""
    text = delay.decode("latin-1") if isinstance(delay, bytes) else delay
    length = measure(text)
    if moment := _as_moment(text) if math.isnan(length) else None:
        length = max((moment - datetime.now(timezone.utc)).total_seconds() * SECOND, 0)
    # A date has only whole seconds, so it is easily past. That must not use up all the back-offs in a moment.
    is_usable = length > 0 or (length == 0 and not back_offs)
    return math.ceil(min(length, DAY)) if is_usable else min(SECOND << min(back_offs, 6), MINUTE)


def _as_moment(value: object) -> datetime | None:
    try:
        moment = email.utils.parsedate_to_datetime(value) if isinstance(value, str) else value
    except (OverflowError, ValueError):
        return None
    # HTTP's dates are in UTC, including the form that does not say so.
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc) if isinstance(moment, datetime) else None


def _pause(execution: Execution, key: str, length: int) -> bool:
    """Returns False if the store did not answer. What is left of the pause is then set in the background."""
    store, ends = store_for(execution.task.app), time.monotonic() + length / SECOND
    try:
        with time_limit_of_caller():
            change_lock(store, key, pauses.back_off, length)
    except StoreUnavailable:
        keep_trying(lambda: change_lock(store, key, pauses.back_off, round((ends - time.monotonic()) * SECOND)))
        return False
    return True


def _wait_again(execution: Execution, key: str, attempt: Attempt, wait: Wait) -> NoReturn:
    """The call's start has ended its mark, and any place that it had without being parked. It gets them back."""
    task, options = execution.task, options_of(execution.task)
    if options.unique:
        queued = Submission(attempt.limits, attempt.call_id, wait.delay, origin=attempt.origin)
        with time_limit_of_caller():
            change_soon(store_for(task.app), key, unique.enqueue, queued)
    if parked_call_of(task.request):
        deferral.announce(task, attempt.call_id, key, wait, wait.delay / SECOND)
    elif options.is_ordered:
        ordering.take_place_again(task, wait.delay + attempt.limits.unique_ttl)
    while True:
        deferral.defer(task, key, wait, headers.notes_of(attempt, {}), attempt)
