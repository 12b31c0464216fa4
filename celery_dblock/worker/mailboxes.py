"""Ways to have a function called on another thread, which work from a real thread under gevent too."""

import contextlib
import select
import socket
import threading
from collections import deque
from typing import Any

from celery_dblock.telemetry.logs import logger
from celery_dblock.util.threads import Job


class Mailbox:
    """Holds jobs for a thread that waits on a socket. Celery's own ``call_soon`` can leave one waiting for 2 s."""

    def __init__(self) -> None:
        self._jobs: deque[Job] = deque()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_open = True

    def __len__(self) -> int:
        return len(self._jobs)

    def post(self, job: Job) -> None:
        self._jobs.append(job)
        self._signal()

    def serve_on_loop(self, hub: Any) -> None:
        """A lost broker connection resets the loop, so call this again after each."""
        hub.add_reader(self._reader, self._run_jobs)
        self._signal()

    def serve_on_thread(self) -> threading.Thread:
        """Under gevent the thread is a greenlet, which may use the worker's own connections."""
        (thread := threading.Thread(target=self._serve, name="dblock-mailbox", daemon=True)).start()
        return thread

    def close(self) -> None:
        """A thread that serves it still runs the jobs that have been posted."""
        self._is_open = False
        self._signal()

    def _signal(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.send(b"!")

    def _serve(self) -> None:
        with self._reader, self._writer:
            while self._is_open or self._jobs:
                select.select([self._reader], [], [], 0 if self._jobs else None)
                try:
                    self._run_jobs()
                except Exception:
                    logger.exception("A background job failed", extra={"action": "internal_error"})

    def _run_jobs(self) -> None:
        with contextlib.suppress(OSError):
            self._reader.recv(4096)
        # Jobs that come meanwhile must wait for the next round, or a loop would never get back to the broker.
        for _ in range(len(self._jobs)):
            self._jobs.popleft()()
