"""Background work on real threads, so that it goes on while a task uses the CPU, under gevent too."""

import contextlib
import importlib
import logging
import math
import os
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

Job = Callable[[], object]

_logger = logging.getLogger("celery_dblock")

_is_runner: ContextVar[bool] = ContextVar("dblock_is_runner", default=False)

_STUCK_AFTER = 0.05
"""If due jobs have waited this long for a thread, the timer starts another."""

_LONGEST_FORK_DELAY = 0.5

register_at_fork: Callable[..., None] = getattr(os, "register_at_fork", lambda **_: None)
"""Windows has no fork, and so no hooks for one."""


def native(module: str, name: str) -> Any:
    """Return the standard library's own object, even where gevent has put a cooperative one in its place."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


class NativeEvent:
    """An event that wakes a real thread under gevent too, and that each wait clears.

    It is built on a lock, because in Python 3.10 and 3.11 a short wait on a ``SimpleQueue`` can last for ever.
    """

    def __init__(self) -> None:
        self._unset = native("_thread", "allocate_lock")()
        self._unset.acquire()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._unset.release()

    def wait(self, seconds: float) -> bool:
        """Return whether the event has been set since the last wait."""
        return bool(self._unset.acquire(timeout=max(0, seconds)))


class Timer:
    """Runs jobs at times on the monotonic clock. One thread runs them all, and more are added if jobs get stuck.

    Most jobs are cancelled long before they are due, so scheduling and cancelling avoid waking a thread.
    """

    def __init__(self, most_runners: int) -> None:
        self._most_runners = most_runners
        self._reset()
        register_at_fork(before=self._pause_for_fork, after_in_parent=self._resume, after_in_child=self._reset)

    @staticmethod
    def is_running_a_job() -> bool:
        """Whether the current thread belongs to a timer."""
        return _is_runner.get()

    def _reset(self) -> None:
        self._jobs: dict[Job, float] = {}
        self._wake_at = math.inf
        self._mutex = native("_thread", "allocate_lock")()
        self._rescheduled = NativeEvent()
        self._ready = native("queue", "SimpleQueue")()
        self._started = self._forking = False
        self._runners = 0
        self._last_taken = 0.0
        self._busy: set[int] = set()

    def _pause_for_fork(self) -> None:
        """Wait for running jobs. One may hold a driver's lock, which nobody would ever release in the child."""
        self._forking, give_up = True, time.monotonic() + _LONGEST_FORK_DELAY
        while self._busy and time.monotonic() < give_up:
            native("time", "sleep")(0.002)

    def _resume(self) -> None:
        self._forking = False

    def schedule(self, job: Job, due: float) -> None:
        """Run the job once at `due`. If it is already scheduled, this moves it."""
        self._jobs[job] = due
        if due < self._wake_at:
            # A soft time limit may raise between any two steps. In this order, the timer still serves later jobs.
            with self._mutex:
                if not self._started:
                    native("_thread", "start_new_thread")(self._watch_the_clock, ())
                    self._started = True
                self._rescheduled.set()
                self._wake_at = min(self._wake_at, due)

    def cancel(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def jobs(self) -> list[Job]:
        return list(self._jobs.copy())

    def _watch_the_clock(self) -> None:
        while True:
            with self._mutex:
                pause = min(self._wake_at - time.monotonic(), 3600 if self._ready.empty() else _STUCK_AFTER)
            if not self._rescheduled.wait(pause):
                self._queue_due_jobs()

    def _queue_due_jobs(self) -> None:
        now = time.monotonic()
        stuck = not self._ready.empty() and now - self._last_taken >= _STUCK_AFTER
        with self._mutex:
            # No job is missed: one that is scheduled from here on is either in the copy, or wakes this thread.
            self._wake_at = math.inf
            for job, due in self._jobs.copy().items():
                if due > now:
                    self._wake_at = min(self._wake_at, due)
                elif self._jobs.pop(job, None) is not None:
                    self._ready.put(job)
        if (stuck and self._runners < self._most_runners) or not self._runners:
            self._runners += 1
            native("_thread", "start_new_thread")(self._run_jobs, ())

    def _run_jobs(self) -> None:
        _is_runner.set(True)
        me = native("_thread", "get_ident")()
        if "gevent.monkey" in sys.modules:
            # Keep gevent's loop busy, or it takes a wait for another thread's lock for a deadlock, and raises.
            sys.modules["gevent"].get_hub().loop.timer(0.1, 0.1).start(lambda: None)
        while True:
            job = self._ready.get()
            while self._forking:
                native("time", "sleep")(0.002)
            self._last_taken = time.monotonic()
            self._busy.add(me)
            try:
                job()
            except Exception:
                _logger.exception("A background job failed", extra={"action": "internal_error"})
            self._busy.discard(me)
            del job


heartbeat = Timer(most_runners=16)
"""Renews leases. It has no other jobs, so that nothing delays a renewal."""

background_jobs = Timer(most_runners=2)
"""Repeats failed releases, frees the locks of dead children, and prunes.

In an outage these jobs pile up, and each keeps connecting, which can take 70 ms of CPU a time. With more threads, a
host gets too busy to connect within the deadline, and stays so when the store is back.
"""

probes = Timer(most_runners=2)
"""Watches for the return of stores that are down."""

watchdog = Timer(most_runners=1)
"""Cuts connections that have gone silent. It is a timer of its own, because it rescues the other timers' jobs."""

dispatching = Timer(most_runners=1)
"""Parks calls and dispatches them. It has one thread, so that a dispatcher's state needs no locks."""

recording = Timer(most_runners=1)
"""Writes history. However slow that is, it holds up no release."""

liveness = Timer(most_runners=1)
"""Touches a beat's heartbeat file. It has no work with the store or the broker, so that no outage holds it up."""
