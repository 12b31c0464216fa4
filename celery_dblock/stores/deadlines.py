"""Puts a deadline on a driver's call that takes no timeout of its own."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from importlib import import_module
from typing import TypeVar

from celery_dblock.util.green import is_gevent
from celery_dblock.util.threads import native

T = TypeVar("T")

_POLL_EVERY = 0.002


def call_with_deadline(deadline: float, work: Callable[[], T]) -> T:
    """Run work on another thread, and stop waiting for it at the deadline. Under gevent, interrupt it instead."""
    if is_gevent():
        return _interrupted_at(deadline, work)
    future: futures.Future[T] = futures.Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    # Not an executor, whose threads would keep the process from exiting while the work hangs.
    threading.Thread(target=run, name="dblock-deadline", daemon=True).start()
    if not futures.wait([future], max(0, deadline - time.monotonic())).done:
        raise TimeoutError("no answer in time")
    return future.result()


def _interrupted_at(deadline: float, work: Callable[[], T]) -> T:
    """A greenlet that was left to go on would hang for ever, with its socket, once the caller's thread had ended."""
    timeout = import_module("gevent").Timeout
    try:
        # This is no ``Exception``, so no driver takes it for a reason to try again.
        with timeout(max(0, deadline - time.monotonic())) as ours:
            return work()
    except timeout as expired:
        if expired is not ours:
            raise
    raise TimeoutError("no answer in time")


def call_blocking_with_deadline(deadline: float, work: Callable[[], T]) -> T:
    """Do the same for work that waits inside C code, which gevent can neither interrupt nor switch away from."""
    results: list[T] = []
    errors: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as error:
            errors.append(error)

    native("_thread", "start_new_thread")(run, ())
    # Waiting on a real lock would stop the other greenlets too. A sleep lets them run, on whichever thread this is.
    while not results:
        if errors:
            raise errors.pop()
        if time.monotonic() >= deadline:
            raise TimeoutError("no answer in time")
        time.sleep(_POLL_EVERY)
    return results[0]
