"""What a worker remembers of the lanes that had calls a moment ago. It is only for guesses, and is bounded."""

import time
from dataclasses import dataclass

from celery_dblock.policy.model import Limits, Wait
from celery_dblock.policy.turns import time_between_turns
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.model import Lane
from celery_dblock.waiting.review import Findings

_TRUST_FOR = 2.0
_RECOUNT_AFTER = 5.0
_MOST_LANES = 1000


@dataclass
class KnownBacklog:
    wait: Wait
    """Why its first call was last refused."""
    waiting: int = 0
    seen_at: float = -_TRUST_FOR
    counted_at: float = -_RECOUNT_AFTER

    @property
    def is_fresh(self) -> bool:
        return time.monotonic() < self.seen_at + _TRUST_FOR

    @property
    def needs_counting(self) -> bool:
        return self.is_fresh and time.monotonic() > self.counted_at + _RECOUNT_AFTER

    def note_count(self, waiting: int) -> None:
        self.waiting, self.counted_at = waiting, time.monotonic()

    def delay(self, limits: Limits, from_the_end: int) -> float:
        """Estimate in seconds how long a call will wait. The last one is 1 from the end."""
        return (self.wait.delay + max(self.waiting - from_the_end, 0) * time_between_turns(limits, None)) / SECOND


class KnownBacklogs(dict[Lane, KnownBacklog]):
    def has_calls(self, lane: Lane) -> bool:
        return (backlog := self.get(lane)) is not None and backlog.is_fresh

    def learn(self, lane: Lane, findings: Findings) -> None:
        backlog = self.pop(lane, None)
        wait = findings.wait or (backlog.wait if backlog else None)
        if findings.waiting and wait:
            self[lane] = backlog = backlog or KnownBacklog(wait)
            backlog.wait, backlog.seen_at = wait, time.monotonic()
            if not findings.has_more:
                backlog.note_count(findings.waiting)
        if len(self) > _MOST_LANES:
            del self[next(iter(self))]
