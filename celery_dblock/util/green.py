"""Under gevent a socket belongs to the thread that opened it. This lets greenlets and real threads share one."""

import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from celery_dblock.util.threads import native

T = TypeVar("T")

_OVERRUN = 1.0
"""How long after its deadline work is still waited for. Work usually ends itself at the deadline, and says why."""


def is_gevent() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return monkey is not None and bool(monkey.is_module_patched("socket"))


class SocketThread:
    """A real thread that does all the work on one connection, for whichever greenlet or thread asks.

    The work also goes on while some greenlet uses the CPU, so a busy worker does not mistake its store for a slow one.
    """

    def __init__(self) -> None:
        self._jobs = native("queue", "SimpleQueue")()
        native("_thread", "start_new_thread")(self._serve, ())

    def call(self, deadline: float, work: Callable[[], T]) -> T:
        """Have the thread do the work. Other greenlets run while this one waits for the result."""
        loop, done = import_module("gevent").get_hub().loop, import_module("gevent.event").Event()
        outcome: list[tuple[Any, BaseException | None]] = []

        def job() -> None:
            try:
                outcome.append((work(), None))
            except BaseException as error:
                outcome.append((None, error))
            loop.run_callback_threadsafe(done.set)

        self._jobs.put(job)
        try:
            done.wait(max(deadline - time.monotonic(), 0) + _OVERRUN)
        except BaseException:
            # This greenlet is being killed. Its clean-up must come after any write that the work still makes.
            done.wait(max(deadline - time.monotonic(), 0))
            raise
        if not outcome:
            raise TimeoutError("no answer in time")
        result, error = outcome.pop()
        if error:
            raise error
        return result  # type: ignore[no-any-return]

    def stop(self, last_job: Callable[[], object] = lambda: None) -> None:
        """End the thread once it has done what it was given."""
        self._jobs.put(last_job)
        self._jobs.put(None)

    def _serve(self) -> None:
        try:
            for job in iter(self._jobs.get, None):
                job()
        finally:
            import_module("gevent").get_hub().destroy()
