"""Background work that goes on while a task hogs the CPU, under gevent too."""

import contextlib
import importlib
import math
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from celery_dblock.telemetry.logs import logger

T = TypeVar("T")
Job = Callable[[], object]

_STUCK_AFTER = 0.05
_LONGEST_HOLD = 0.5


def native(module: str, name: str) -> Any:
    """The standard library's own object, even where gevent has put a cooperative one in its place."""
    if monkey := sys.modules.get("gevent.monkey"):
        return monkey.get_original(module, name)
    return getattr(importlib.import_module(module), name)


def within(deadline: float, work: Callable[[], T]) -> T:
    """Do work that cannot be told a deadline, such as connecting, and walk away from it when time is up."""
    outcomes: queue.Queue[Any] = queue.Queue()

    def run() -> None:
        try:
            outcomes.put((work(), None))
        except Exception as error:
            outcomes.put((None, error))

    threading.Thread(target=run, name="dblock-within", daemon=True).start()
    try:
        result, error = outcomes.get(timeout=max(0, deadline - time.monotonic()))
    except queue.Empty:
        raise TimeoutError("no answer in time") from None
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


class Bell:
    """Wakes a real thread. In Python 3.10 and 3.11, a short wait on a ``SimpleQueue`` can last for ever."""

    def __init__(self) -> None:
        self._silence = native("_thread", "allocate_lock")()
        self._silence.acquire()

    def ring(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._silence.release()

    def wait(self, seconds: float) -> bool:
        """Whether it has rung since the last wait."""
        return bool(self._silence.acquire(timeout=max(0, seconds)))


class Timer:
    """Runs jobs at monotonic times on real threads. One thread runs them all, until a job gets stuck.

    Most jobs are cancelled long before they are due, so setting and cancelling wake no thread if they can help it.
    """

    runner_ids: ClassVar[set[int]] = set()
    """The threads that run the jobs of any timer."""

    def __init__(self, most_runners: int) -> None:
        self._most_runners = most_runners
        self._reset()
        os.register_at_fork(before=self._hold_still, after_in_parent=self._go_on, after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: dict[Job, float] = {}
        self._wake_at = math.inf
        self._mutex = native("_thread", "allocate_lock")()
        self._alarm = Bell()
        self._ready = native("queue", "SimpleQueue")()
        self._started = False
        self._runners = 0
        self._last_taken = 0.0
        self._at_work: set[int] = set()
        self._forking = False

    def _hold_still(self) -> None:
        """A job may hold a lock of some driver's, which in the child nobody would ever release."""
        self._forking, give_up = True, time.monotonic() + _LONGEST_HOLD
        while self._at_work and time.monotonic() < give_up:
            native("time", "sleep")(0.002)

    def _go_on(self) -> None:
        self._forking = False

    def set(self, job: Job, due: float) -> None:
        self._jobs[job] = due
        if due < self._wake_at:
            with self._mutex:
                self._wake_at = min(self._wake_at, due)
                if not self._started:
                    self._started = True
                    self._start(self._dispatch)
            self._alarm.ring()

    def cancel(self, job: Job) -> None:
        self._jobs.pop(job, None)

    def jobs(self) -> list[Job]:
        return list(self._jobs.copy())

    def _dispatch(self) -> None:
        while True:
            pause = min(self._wake_at - time.monotonic(), 3600 if self._ready.empty() else _STUCK_AFTER)
            if not self._alarm.wait(pause):
                self._hand_out()

    def _hand_out(self) -> None:
        now = time.monotonic()
        stuck = not self._ready.empty() and now - self._last_taken >= _STUCK_AFTER
        with self._mutex:
            # A job that is set from here on either is in the copy or sounds the alarm.
            self._wake_at = math.inf
            for job, due in self._jobs.copy().items():
                if due > now:
                    self._wake_at = min(self._wake_at, due)
                elif self._jobs.pop(job, None) is not None:
                    self._ready.put(job)
        if (stuck and self._runners < self._most_runners) or not self._runners:
            self._runners += 1
            self._start(self._run)

    def _run(self) -> None:
        self.runner_ids.add(me := native("_thread", "get_ident")())
        if "gevent.monkey" in sys.modules:
            # With nothing else to wait for, gevent takes a wait for another thread's lock for a deadlock, and raises.
            sys.modules["gevent"].get_hub().loop.timer(0.1, 0.1).start(lambda: None)
        while True:
            job = self._ready.get()
            while self._forking:
                native("time", "sleep")(0.002)
            self._last_taken = time.monotonic()
            self._at_work.add(me)
            try:
                job()
            except Exception:
                logger.exception("A background job failed", extra={"action": "internal_error"})
            self._at_work.discard(me)
            del job

    @staticmethod
    def _start(loop: Job) -> None:
        native("_thread", "start_new_thread")(loop, ())


os.register_at_fork(after_in_child=Timer.runner_ids.clear)

heartbeat = Timer(most_runners=16)
"""Renews leases, and does nothing else that could hold a renewal up."""

chores = Timer(most_runners=2)
"""Repeats failed releases, frees the locks of dead children, and prunes.

In an outage these pile up, and each keeps connecting, which can take 70 ms of CPU a time. With more threads, a host
gets too busy to connect within the deadline, and stays so when the store is back.
"""

watchdog = Timer(most_runners=1)
"""Cuts connections that have gone silent. It is apart from the others, whose jobs it has to rescue."""
