"""Carries word of a release from a pool's children to the dispatcher, much sooner than an alarm in the store would."""

import os
from collections.abc import Callable

from celery_dblock.util.threads import native, register_at_fork

_ATOMIC_WRITE = 512


class WakeupPipe:
    """Call `send` in the worker or in any process that it forks. `receive` is called in the worker."""

    def __init__(self, receive: Callable[[str, str], None], has_children: bool) -> None:
        self._receive, self._pid = receive, os.getpid()
        self._reader = self._writer = -1
        if has_children and hasattr(os, "fork"):
            self._reader, self._writer = os.pipe()
            os.set_blocking(self._writer, False)
            register_at_fork(after_in_child=self._close_reader)
            native("_thread", "start_new_thread")(self._listen, ())

    def send(self, route: str, lane: str) -> bool:
        """Returns False if the word did not get through, as when the worker has died."""
        if os.getpid() == self._pid:
            self._receive(route, lane)
            return True
        line = f"{route} {lane}\n".encode()
        try:
            return len(line) <= _ATOMIC_WRITE and os.write(self._writer, line) > 0
        except OSError:
            return False

    def _listen(self) -> None:
        rest = b""
        while data := os.read(self._reader, 65536):
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                self._receive(*line.decode().split(" ", 1))

    def _close_reader(self) -> None:
        if self._reader >= 0:
            os.close(self._reader)
            self._reader = -1
