"""Stands in for a worker under the test fixture. It parks and reviews as a real one does, and runs calls eagerly."""

import json
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from celery import signals, uuid
from celery.exceptions import TaskRevokedError
from celery.result import EagerResult

from celery_dblock.errors import LockBusy
from celery_dblock.locks.records import change_lock, read_lock
from celery_dblock.policy import admit
from celery_dblock.policy.model import Attempt, Limits, Owner, Parking, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import Args, CeleryTask, Kwargs, deferral, ending, parking
from celery_dblock.tasks.delivery import Delivery, with_delivery
from celery_dblock.tasks.headers import NOTES
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.calls import Arrival, Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, Lane, State, new_place, route_of
from celery_dblock.waiting.review import review

_QUEUE = "test"


class SentCall:
    """A call that was given to ``dblock.send``.

    Attributes:
        id: Its task id.
        has_waited: Whether it was parked, instead of being run or dropped at once.
        state: "PENDING" while it is parked, and then Celery's state for how it ended.

    Example::

        call = dblock.send(sync, "acme")
        assert (call.has_waited, call.state, call.get()) == (False, "SUCCESS", "acme")
    """

    def __init__(self) -> None:
        self.id = uuid()
        self.has_waited = False
        self._result: EagerResult[Any] | None = None

    @property
    def state(self) -> str:
        return self._result.state if self._result else "PENDING"

    def get(self) -> Any:
        """Return what the task returned, or raise what it raised. While the call is parked, raise `LockBusy`."""
        if self._result is None:
            raise LockBusy(f"The call {self.id} is still parked: advance the clock, or free its lock first")
        return self._result.get()


@dataclass(frozen=True)
class _Parked:
    sent: SentCall
    task: CeleryTask
    args: Args
    kwargs: Kwargs
    call: Call


class StandInWorker:
    """It keeps the arguments itself, so a test needs no serializer, as with ``apply``."""

    route = route_of("fixture", _QUEUE)

    def __init__(self) -> None:
        self._parked: dict[str, _Parked] = {}
        self._offered: deque[Call] = deque()
        self._last_place = 0

    def send(self, task: CeleryTask, args: Args, kwargs: Kwargs) -> SentCall:
        sent, options, calls = SentCall(), options_of(task), Calls(store_for(task.app))
        lane = parking.lane_of(task, key := options.keys(args, kwargs), self.route)
        attempt = Attempt(options.limits, options.on_conflict, sent.id, sent.id, parking=Parking(lane.name, self.route))
        # Try the decision on a copy of the record. A call that need not wait is left to `apply` to admit or drop.
        wait = admit.decide(*read_lock(calls.store, key), attempt, owner := Owner(sent.id, "", 0))
        if not isinstance(wait, Wait):
            sent._result = task.apply(tuple(args), dict(kwargs), task_id=sent.id)
            return sent
        change_lock(calls.store, key, admit.decide, attempt, owner)
        self._last_place = max(self._last_place + 1, now := calls.now())
        call = Call(State.WAITING, lane, new_place(self._last_place), sent.id, task.name, _QUEUE, self.route)
        call = call._replace(has_marks=True, not_before=0 if wait.is_for_a_limit else now + wait.delay)
        calls.park([Arrival(call, RawMessage(b"[[], {}, {}]", "application/json", "utf-8", {}, {}, "", ""), call.id)])
        ending.pin_marks(calls, call)
        self._parked[sent.id], sent.has_waited = _Parked(sent, task, args, kwargs, call), True
        deferral.announce(task, sent.id, key, wait, wait.delay / SECOND)
        return sent

    def run_due_calls(self) -> int | None:
        """Run the calls that can start now, and return when the next may."""
        while True:
            lanes = {parked.call.lane: parked.task for parked in self._parked.values()}
            times = [due for lane, task in lanes.items() if (due := self._review(lane, task)) is not None]
            if not self._offered:
                return min(times, default=None)
            while self._offered:
                self._run(self._offered.popleft())

    def _review(self, lane: Lane, task: CeleryTask) -> int | None:
        calls = Calls(store_for(task.app))
        outlook = review(calls, lane, self)
        for parked in [] if outlook.waiting else [each for each in self._parked.values() if each.call.lane == lane]:
            # It has been purged or requeued.
            self._parked.pop(parked.sent.id).sent._result = EagerResult(parked.sent.id, TaskRevokedError(), "REVOKED")
        if outlook.again_in is not None:
            return calls.now() + outlook.again_in
        return outlook.alarm.due if outlook.alarm else None

    def _run(self, call: Call) -> None:
        parked = self._parked.pop(call.task_id)
        delivery = Delivery(_QUEUE, route=self.route, call=call, offered_at=time.monotonic())

        def attach_delivery(task: CeleryTask, task_id: str, **_: object) -> None:
            if task_id == call.task_id:
                task.request.update(delivery_info=with_delivery(dict(task.request.delivery_info or {}), delivery))

        (calls := Calls(store_for(parked.task.app))).finish([call])
        signals.task_prerun.connect(attach_delivery)
        try:
            own = {NOTES: json.dumps({"noted": True})}
            parked.sent._result = parked.task.apply(
                tuple(parked.args), dict(parked.kwargs), task_id=call.task_id, headers=own
            )
        finally:
            signals.task_prerun.disconnect(attach_delivery)
            ending.unpin_marks(calls, call)
        review(calls, call.lane, self)

    # For `review`.

    def serves(self, route: str) -> bool:
        return route == self.route

    def room(self) -> tuple[int, bool]:
        return int(not self._offered), True

    def limits_of(self, task: str) -> Limits | None:
        return next((options_of(each.task).limits for each in self._parked.values() if each.task.name == task), None)

    def is_throttling(self, task: str) -> bool:
        return False

    def has(self, call: Call) -> bool:
        return any(offered.id == call.id for offered in self._offered)

    def offer(self, call: Call) -> None:
        self._offered.append(call)

    def end(self, call: Call, reason: str) -> None:
        """A call from the fixture has no expiry, and `Locks.purge` ends calls by itself."""
