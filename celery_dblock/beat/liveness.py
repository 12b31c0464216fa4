"""Shows that a beat is alive: to `dblock health` through the store, and to a liveness probe through a file."""

import logging
import time
from pathlib import Path

from celery_dblock.stores.presence import Presence
from celery_dblock.stores.store import Store
from celery_dblock.telemetry import logs
from celery_dblock.util import threads

_TOUCH_EVERY = 2.0
_LONGEST_TICK = 300.0
"""An outage can make one tick wait for many timeouts in a row. One that takes longer than this is stuck."""


class Liveness:
    def __init__(self, store: Store) -> None:
        self._store, self._presence = store, Presence("beats")
        self._ticked_at, self._is_touching = 0.0, False

    def note_tick(self) -> None:
        self._ticked_at = time.monotonic()
        if self._store.settings.heartbeat_file and not self._is_touching:
            self._is_touching = True
            self._touch()
        self._presence.renew(self._store, [])

    def stop(self) -> None:
        self._is_touching = False
        threads.liveness.cancel(self._touch)

    def _touch(self) -> None:
        if not self._is_touching:
            return
        threads.liveness.schedule(self._touch, time.monotonic() + _TOUCH_EVERY)
        try:
            if time.monotonic() - self._ticked_at < _LONGEST_TICK:
                Path(str(self._store.settings.heartbeat_file)).touch()
        except OSError as error:
            problem = f"Beat cannot touch dblock_heartbeat_file: {error}"
            logs.log_trouble("heartbeat file", logging.ERROR, "heartbeat_failed", problem)
