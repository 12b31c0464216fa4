"""Workers on a stopped clock, with the real admission and the real reviews.

Unlike the fixture's stand-in, they look at a lane only when it is woken or its alarm is due. So a lost wake-up shows as
an idle lock, and a needless one is counted.
"""

import heapq
import itertools
import time
from collections import deque
from typing import NamedTuple

from celery.exceptions import Ignore

from celery_dblock import ThrottledTask
from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.policy.model import Outcome, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import headers, parking
from celery_dblock.tasks.delivery import Delivery, Park, Stay, delivery_of, with_delivery
from celery_dblock.tasks.options import options_of
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.calls import Arrival, Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, Lane, State, new_place, route_of
from celery_dblock.waiting.review import review
from tests.support.racing import as_task

_MOST_STEPS = 100_000


class Sent(NamedTuple):
    task: object
    args: tuple
    seconds: float


class Start(NamedTuple):
    at: float
    task: str
    args: tuple


class Simulation:
    """Use it under the `dblock` fixture. Workers serve the queue "a" and "b", and no other."""

    route = route_of("broker", "a")

    def __init__(self, app):
        self.app, self.store = app, store_for(app)
        self.calls, self.backend, self.began = Calls(self.store), self.store.backend, self.store.backend.time
        self.starts, self.reviews, self.attempts = [], 0, 0
        self.served = [route_of("broker", queue) for queue in "ab"]
        self._sent, self._jobs, self._timers, self._offered, self._order = {}, deque(), [], set(), itertools.count()
        self._woken, self._again, self._alarms = set(), {}, {}
        alarms.dispatchers[self.store] = lambda route, lane: route in self.served and self._wake(lane)

    @property
    def now(self):
        return (self.backend.time - self.began) / SECOND

    def task(self, name, *limits, base=ThrottledTask, **options):
        """Its arguments are named `key` and `cost`."""
        options |= {"name": name, "base": base, "lock_limits": limits, "lock_ttl": "1 day"}
        return self.app.tasks[as_task(self.app, lambda key=None, cost=1: None, **options).name]

    def send(self, task, *args, seconds=0.0, queue="a", count=1):
        for _ in range(count):
            self._sent[task_id := f"{len(self._sent):032x}"] = Sent(task, args, seconds)
            self._attempt(task_id, Delivery(queue, route=route_of("broker", queue)))

    def run(self, seconds):
        until = self.backend.time + round(seconds * SECOND)
        for _ in range(_MOST_STEPS):
            if self._jobs:
                self._jobs.popleft()()
                continue
            [firsts, _] = self.store.collections.read(*(alarms.of_route(self.store, each, 1) for each in self.served))
            rung = min((item for items in firsts for item in items), key=lambda item: Alarm.of(item).due, default=None)
            times = [until, Alarm.of(rung).due if rung else until, *(timer[0] for timer in self._timers[:1])]
            self.backend.time = now = max(self.backend.time, min(times))
            if self._timers and self._timers[0][0] <= now:
                heapq.heappop(self._timers)[2]()
            elif rung and Alarm.of(rung).due <= now:
                self._review(Alarm.of(rung).lane, [rung])
            else:
                return
        raise AssertionError("the workers never come to rest")

    def times_of(self, *args):
        return [round(start.at, 1) for start in self.starts if start.args[: len(args)] == args]

    def _at(self, due, job):
        heapq.heappush(self._timers, (due, next(self._order), job))

    def _wake(self, lane):
        if lane not in self._woken:
            self._woken.add(lane)
            self._jobs.append(lambda: self._review(lane))
        return True

    def _review(self, lane, rung=()):
        self._woken.discard(lane)
        self.reviews += 1
        outlook = review(self.calls, Lane.named(lane), self, rung, self._alarms.get(lane))
        self._alarms[lane] = outlook.alarm
        if (delay := outlook.again_in) is not None:
            self._again[lane] = due = self.backend.time + delay
            self._at(due, lambda: self._again.get(lane) == due and self._wake(lane))
        else:
            self._again.pop(lane, None)

    def _attempt(self, task_id, delivery):
        (task, args, seconds), call = self._sent[task_id], delivery.call
        self.attempts += 1
        answer = self._admit(task, task_id, args, delivery)
        if isinstance(answer, LeaseKeeper):
            self.starts.append(Start(self.now, task.name, args))
            self._at(self.backend.time + round(seconds * SECOND), lambda: self._end(answer, call))
        elif isinstance(answer, Park):
            place = new_place(self.backend.time + next(self._order))
            call = Call(State.WAITING, answer.lane, place, task_id, task.name, delivery.queue, delivery.route)
            call = call._replace(judged_at=self.backend.time, may_drop=answer.wait.may_drop_later, **answer.needs)
            parked = self.calls.park([Arrival(call, RawMessage(b"", None, None, {}, {}, None, None), task_id)])
            served, self.served = self.served, [delivery.route]
            self._review(call.lane.name, parked.alarms)
            self.served = served
        elif isinstance(answer, Stay):
            self.calls.hand_back(call, call.owner, **answer.changes_to(call, self.backend.time))
            self._offered.remove(call.id)
            self._at(self.backend.time + SECOND // 100, lambda: self._wake(call.lane.name))
        else:
            self._end(None, call)

    def _admit(self, task, task_id, args, delivery):
        task.push_request(id=task_id, delivery_info=with_delivery({"routing_key": delivery.queue}, delivery))
        try:
            needs = options_of(task).needs(args, {})
            attempt = headers.attempt_of(task, task.request, options_of(task), needs, {})
            attempt = parking.with_parking(task, delivery := delivery_of(task.request), needs.key, attempt, {})
            if isinstance(answer := parking.admit(task, delivery, needs.key, attempt, {}), Wait):
                parking.wait_in_store(task, needs.key, attempt, answer, {})
            return answer
        except Ignore as ignored:
            return ignored.args[0]
        finally:
            task.pop_request()

    def _end(self, keeper, call):
        if keeper:
            keeper.release(Outcome.SUCCESS)
        if call:
            self.calls.finish([call])
            self._offered.remove(call.id)
            self._wake(call.lane.name)

    # For `review`.

    def serves(self, route):
        return route in self.served

    def room(self):
        return 50, True

    def limits_of(self, task):
        return options_of(self.app.tasks[task]).limits

    def is_throttling(self, task):
        return False

    def has(self, call):
        return call.id in self._offered

    def offer(self, call):
        self._offered.add(call.id)
        delivery = Delivery(call.queue, route=call.route, call=call)
        self._jobs.append(lambda: self._attempt(call.task_id, delivery._replace(offered_at=time.monotonic())))
