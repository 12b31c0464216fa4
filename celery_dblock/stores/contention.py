"""Keeps a key that many processes write from starving any of them.

Backing off after a lost race is not enough: the winners come straight back, and keep the others losing. So a process
remembers how crowded a key was, and gives way before its next write too.
"""

import time

from celery_dblock.util import jitter

_SHORTEST, _LONGEST = 0.002, 0.5
_MEMORY = 2.0
_MOST_KEYS = 128


class Crowds(dict[bytes, tuple[float, float]]):
    """For each key, the longest pause that it calls for, and when that was learned."""

    def pause(self, key: bytes) -> float:
        return jitter.backoff(0, self._level(key), _LONGEST)

    def lost(self, key: bytes) -> None:
        level = min(max(2 * self._level(key), _SHORTEST), _LONGEST)
        if len(self) >= _MOST_KEYS:
            self.clear()
        self[key] = (level, time.monotonic())

    def won(self, key: bytes) -> None:
        # With the doubling above, this settles where about one write in four loses.
        if (level := 0.8 * self._level(key)) < _SHORTEST:
            self.pop(key, None)
        else:
            self[key] = (level, time.monotonic())

    def _level(self, key: bytes) -> float:
        level, learned = self.get(key, (0, 0))
        return level if time.monotonic() - learned < _MEMORY else 0
