"""Keeps the processes that write one busy key from starving each other.

It is not enough to back off after a lost race, because the winners come straight back and win again. So each process
remembers how contended a key was, and also pauses before it next acquires that key.
"""

import time

from celery_dblock.util import jitter

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.002, 0.5
_FORGET_AFTER = 2.0
_MOST_KEYS = 128


class ContentionBackoff(dict[bytes, tuple[float, float]]):
    """Holds the longest pause for each contended key, and when that was set."""

    def pause(self, key: bytes) -> float:
        return jitter.backoff(0, self._longest_pause(key), _LONGEST_PAUSE)

    def note_lost_race(self, key: bytes) -> None:
        longest = min(max(2 * self._longest_pause(key), _SHORTEST_PAUSE), _LONGEST_PAUSE)
        if len(self) >= _MOST_KEYS:
            self.clear()
        self[key] = (longest, time.monotonic())

    def note_write(self, key: bytes) -> None:
        # Together with the doubling above, this settles where about one write in four loses its race.
        if (longest := 0.8 * self._longest_pause(key)) < _SHORTEST_PAUSE:
            self.pop(key, None)
        else:
            self[key] = (longest, time.monotonic())

    def _longest_pause(self, key: bytes) -> float:
        longest, set_at = self.get(key, (0, 0))
        return longest if time.monotonic() - set_at < _FORGET_AFTER else 0
