"""Keeps the time that a call spends on the store from costing it its time limit or its result.

Celery's time limits also count the admission and the release. So each of those gets only a share of the time.
"""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from celery.app.task import Context

from celery_dblock.stores.retrying import within
from celery_dblock.tasks import CeleryTask

_SHARE_BEFORE_BODY = 0.1
_LARGEST_SHARE = 0.5
_ENOUGH_FOR_ANY_STORE = 2.0
_SHARE_AFTER_BODY = 0.25

worker_limits: tuple[float | None, float | None] = (None, None)
"""The worker's hard and soft limit. Those from its command line are in no setting."""

_UNLIMITED = nullcontext()


class TimeLimit(NamedTuple):
    began: float
    lengths: tuple[float, ...]
    """The soft and the hard limit in seconds, for those of them that are set."""

    @staticmethod
    def starting_now(task: CeleryTask, request: Context) -> "TimeLimit":
        own_hard, own_soft = request.timelimit or (None, None)
        hard = own_hard or task.time_limit or worker_limits[0]
        soft = own_soft or task.soft_time_limit or worker_limits[1]
        return TimeLimit(time.monotonic(), tuple(filter(None, (soft, hard)))) if hard or soft else NO_LIMIT

    def before_body(self, outages: int) -> AbstractContextManager[None]:
        """Bound an admission, so that a call for which the store is too slow is deferred, and starts afresh later.

        A short share doubles with each such deferral, or a store that is always that slow would never admit the call.
        """
        if not self.lengths:
            return _UNLIMITED
        limit = min(self.lengths)
        share = limit * _SHARE_BEFORE_BODY
        return within(max(share, min(share * 2 ** min(outages, 3), limit * _LARGEST_SHARE, _ENOUGH_FOR_ANY_STORE)))

    def after_body(self) -> AbstractContextManager[None]:
        """Bound a release, so that there is time left to store the result."""
        if not self.lengths:
            return _UNLIMITED
        used = time.monotonic() - self.began
        left = [length - used for length in self.lengths if length > used]
        return within(min(left) * _SHARE_AFTER_BODY) if left else _UNLIMITED


NO_LIMIT = TimeLimit(0, ())
