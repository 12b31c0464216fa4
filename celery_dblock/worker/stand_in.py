"""Stands in for a worker under the test fixture. It parks and reviews as a real one does, and runs calls eagerly."""

import json
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from celery import signals, uuid
from celery.exceptions import Ignore, TaskRevokedError
from celery.result import EagerResult

from celery_dblock.errors import LockBusy
from celery_dblock.policy.model import Limits, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import Args, CeleryTask, Kwargs, deferral, ending, parking
from celery_dblock.tasks.delivery import Delivery, Hold, Park, Stay, with_delivery
from celery_dblock.tasks.headers import NOTES
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.calls import Arrival, Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, Lane, State, new_place, route_of
from celery_dblock.waiting.needs import noted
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


@dataclass
class _Sent:
    sent: SentCall
    task: CeleryTask
    args: Args
    kwargs: Kwargs
    lane: Lane | None = None
    retries: int = 0

    @property
    def calls(self) -> Calls:
        return Calls(store_for(self.task.app))


class StandInWorker:
    """It keeps the arguments itself, so a test needs no serializer, as with ``apply``."""

    route = route_of("fixture", _QUEUE)

    def __init__(self) -> None:
        self._parked: dict[str, _Sent] = {}
        self._offered: deque[Call] = deque()
        self._last_place = 0
        self._is_only_looking = False

    def send(self, task: CeleryTask, args: Args, kwargs: Kwargs) -> SentCall:
        own = _Sent(sent := SentCall(), task, args, kwargs)
        self._let_wait(own, self._apply(own, None))
        sent.has_waited = sent.id in self._parked
        return sent

    def run_due_calls(self) -> int | None:
        """Run the calls that can start now, and return when the next may."""
        while True:
            lanes = {own.lane: own for own in self._parked.values() if own.lane}
            times = [due for lane, own in lanes.items() if (due := self._review(lane, own.calls)) is not None]
            if not self._offered:
                return min(times, default=None)
            self._run_offered()

    def _let_wait(self, own: _Sent, answer: Park | Stay | Hold | None) -> None:
        if isinstance(answer, Hold):
            options = options_of(own.task)
            needs, notes = options.needs(own.args, own.kwargs), json.loads(answer.headers[NOTES])
            lane = parking.lane_of(own.task, needs.keys, self.route).home
            self._park(own, Park(lane, None, notes, noted(needs, options.limits.definition)), answer.delay)
        elif isinstance(answer, Park):
            call = self._park(own, answer)
            # An ordered call is always parked, and may well be the next.
            wait = answer.wait or self._run_lane(own) or Wait("order")
            if own.sent.id in self._parked:
                deferral.announce(own.task, own.sent.id, call.key, wait, wait.delay / SECOND)

    def _park(self, own: _Sent, park: Park, delay: float = 0) -> Call:
        self._last_place = max(self._last_place + 1, now := own.calls.now())
        call = Call(
            *(State.WAITING, park.lane, new_place(self._last_place), own.sent.id, own.task.name, _QUEUE, self.route),
            retries=own.retries,
            notes=park.notes,
            has_marks=True,
            not_before=now + round(delay * SECOND),
            judged_at=now,
            may_drop=bool(park.wait and park.wait.may_drop_later),
            **park.needs or {},
        )
        own.calls.park([Arrival(call, RawMessage(b"[[], {}, {}]", "application/json", "utf-8", {}, {}, "", ""), "")])
        ending.pin_marks(own.calls, call)
        self._parked[own.sent.id], own.lane = own, park.lane
        if park.wait:
            self._look_at(park.lane, own.calls)
        return call

    def _look_at(self, lane: Lane, calls: Calls) -> None:
        """Have a lane take or leave its place at its locks, and run nothing."""
        self._is_only_looking = True
        try:
            review(calls, lane, self)
        finally:
            self._is_only_looking = False

    def _run_lane(self, own: _Sent) -> Wait | None:
        wait = own.lane and review(own.calls, own.lane, self).wait
        self._run_offered()
        return wait

    def _review(self, lane: Lane, calls: Calls) -> int | None:
        findings = review(calls, lane, self)
        for own in [] if findings.waiting else [each for each in self._parked.values() if each.lane == lane]:
            # It has been purged or requeued.
            self._parked.pop(own.sent.id).sent._result = EagerResult(own.sent.id, TaskRevokedError(), "REVOKED")
        if findings.again_in is not None:
            return calls.now() + findings.again_in
        return findings.alarm.due if findings.alarm else None

    def _run_offered(self) -> None:
        while self._offered:
            call = self._offered.popleft()
            answer = self._apply(own := self._parked.pop(call.task_id), call)
            if isinstance(answer, Stay):
                self._parked[call.task_id] = own
                own.calls.hand_back(call, str(call.owner), **answer.changes_to(call, own.calls.now()))
                continue
            ending.unpin_marks(own.calls, call)
            own.calls.finish([call])
            self._look_at(call.lane, own.calls)
            self._let_wait(own, answer)

    def _apply(self, own: _Sent, call: Call | None) -> Park | Stay | Hold | None:
        """Run an attempt as a worker's pool would. Returns what it asks of the worker, or None if the call is over."""
        # This is a queue that takes no message back, so a call that would wait in the broker is left to this worker.
        delivery = Delivery(_QUEUE, route=self.route, can_return=False, call=call, offered_at=time.monotonic())

        deliveries = [delivery]

        def attach_delivery(task: CeleryTask, task_id: str, **_: object) -> None:
            """Celery runs an eager call's retry at once. That is a new delivery, unless it keeps an ordered place."""
            if task_id == own.sent.id and (deliveries or not options_of(own.task).is_ordered):
                own.retries, attached = (
                    task.request.retries,
                    deliveries.pop() if deliveries else delivery._replace(call=None),
                )
                task.request.update(delivery_info=with_delivery(dict(task.request.delivery_info or {}), attached))

        signals.task_prerun.connect(attach_delivery)
        try:
            notes = {NOTES: json.dumps(call.notes)} if call else {}
            result = own.task.apply(
                tuple(own.args), dict(own.kwargs), task_id=own.sent.id, headers=notes, retries=own.retries
            )
        except BaseException:
            # The app propagates the errors of eager calls.
            if call:
                own.calls.finish([call])
            raise
        finally:
            signals.task_prerun.disconnect(attach_delivery)
        answer = result.result.args[0] if isinstance(result.result, Ignore) and result.result.args else None
        if isinstance(answer, Park | Stay | Hold):
            return answer
        own.sent._result = result
        return None

    # For `review`.

    def serves(self, route: str) -> bool:
        return route == self.route

    def room(self) -> tuple[int, bool]:
        return int(not (self._offered or self._is_only_looking)), True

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
