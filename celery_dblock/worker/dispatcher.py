"""Makes the store a second source of messages: it reviews the lanes that are due, and feeds their calls to the worker.

All of its work with the store is done on one background thread. Other threads only queue jobs for it.
"""

import logging
import math
import time
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from celery import Celery
from kombu.serialization import prepare_accept_content

from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.policy.model import Limits
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.items import STORE_ERRORS, CollectionsDenied, Item
from celery_dblock.stores.presence import Presence
from celery_dblock.tasks.options import limits_of
from celery_dblock.telemetry import logs
from celery_dblock.util.threads import Job, dispatching
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.choice import broker_name
from celery_dblock.waiting.model import Call, Lane, route_of, whole_broker
from celery_dblock.waiting.review import digest_of, review
from celery_dblock.worker.dispatched import DispatchedMessage
from celery_dblock.worker.endings import Endings, log_damage
from celery_dblock.worker.mailboxes import Mailbox
from celery_dblock.worker.offers import Offers
from celery_dblock.worker.parker import Parker, Refused
from celery_dblock.worker.sweep import PAGE, Sweep
from celery_dblock.worker.wakeups import WakeupPipe

_WAIT_FOR_ROOM = 0.05
"""A lane that is due waits this long for room here. Then it is reviewed anyway, which passes it on to other workers."""

_AFTER_FAILURE = 0.5
_AFTER_DENIAL = 2.0
_MOST_ALARMS_KNOWN = 1000


class Consumer(Protocol):
    """What the dispatcher needs of its worker."""

    connection: int
    """Counts the times that it has connected to the broker, or disconnected."""

    def queues(self) -> list[str]:
        """Return the queues that it is consuming from right now."""

    def load(self) -> tuple[int, int]:
        """Return the size of its pool, and the number of requests that are running or waiting for that."""

    def post(self, job: Job) -> None:
        """Have a job done where Celery handles messages. The two methods below do so themselves."""

    def feed(self, message: DispatchedMessage) -> None: ...

    def send_event(self, kind: str, **fields: object) -> None: ...


@dataclass
class _Due:
    """A lane that is to be reviewed."""

    with_room: float
    """From when, if the worker has room."""
    anyway: float
    """From when, even if it has none."""
    rung: dict[str, Item] = field(default_factory=dict)


class Dispatcher:
    def __init__(self, app: Celery, consumer: Consumer, has_children: bool) -> None:
        self._app, self._consumer, self._broker = app, consumer, broker_name(app)
        self.route = route_of(self._broker, "")
        self.is_running = self.has_rights = True
        self.parker = Parker(app, self)
        self._endings = Endings(app, self.route, self.on_the_side, consumer.send_event)
        self._accept = prepare_accept_content(app.conf.accept_content)
        self._sweep = Sweep(lambda task: digest_of(self.limits_of(task)))
        self._presence = Presence("workers")
        self._jobs: deque[tuple[float, Job]] = deque()
        self._due: dict[Lane, _Due] = {}
        """In the order in which they get the worker's room."""
        self._alarms: dict[Lane, Alarm | None] = {}
        self.offers = Offers(consumer.load)
        self._is_busy = False
        # A timer keeps one time for each function. With copies, a later step cannot put off one that is due sooner.
        self._step_in_time, self._step_to_park = partial(self._step), partial(self._step)
        self._side_jobs = Mailbox()
        self._side_thread = self._side_jobs.serve_on_thread()
        self._pipe = WakeupPipe(lambda route, lane: self.later(partial(self._wake, route, lane)), has_children)
        alarms.dispatchers[store_for(app)] = self._pipe.send

    # For any thread.

    def route_for(self, queue: str) -> str:
        return route_of(self._broker, queue)

    def later(self, job: Job, delay: float = 0) -> None:
        """Have a job done on the dispatcher's thread. It is done again if the store is unavailable."""
        self._jobs.append((time.monotonic() + delay, job))
        self.poke()

    def poke(self) -> None:
        dispatching.schedule(self._step, 0)

    def park(self, refused: Refused) -> None:
        dispatching.schedule(self._step_to_park, self.parker.add(refused))

    def revoke(self, names: list[str]) -> None:
        self._endings.revoke(names)
        self.poke()

    def connection(self) -> int:
        return self._consumer.connection

    def on_consumer(self, job: Job) -> None:
        self._consumer.post(job)

    def on_the_side(self, job: Job) -> None:
        """For work with the broker, the result backend or users' code, which must hold up no hand-over."""
        self._side_jobs.post(job)

    def stop(self) -> None:
        """Write what is left to write, for as long as one operation may take. Leases and alarms cover the rest."""
        alarms.dispatchers.pop(store := store_for(self._app), None)
        give_up = time.monotonic() + 2 * store.settings.timeout / SECOND
        self.later(self._pass_on_lanes)
        while self._has_work() and time.monotonic() < give_up:
            time.sleep(0.01)
        self.is_running = False
        self.parker.send_rest_back()
        self._side_jobs.close()
        self._side_thread.join(max(give_up - time.monotonic(), 0))

    def _has_work(self) -> bool:
        return bool(self._jobs or self._endings.revoked or len(self.parker) or len(self._side_jobs) or self._is_busy)

    # For `review` and the parker.

    def serves(self, route: str) -> bool:
        return route in self._routes()

    def room(self) -> tuple[int, bool]:
        return self.offers.room() if self._consumer.queues() else (0, False)

    def limits_of(self, task: str) -> Limits | None:
        return limits_of(self._app.tasks.get(task))

    def is_throttling(self, task: str) -> bool:
        return self.offers.is_throttling(task)

    def has(self, call: Call) -> bool:
        return self.offers.has(call)

    def offer(self, call: Call) -> None:
        if raw := self._calls.message_of(call):
            self.offers.add(message := DispatchedMessage(self._calls, call, raw, self._accept, self._settled))
            self._consumer.feed(message)
        else:
            self._calls.finish([call])

    def end(self, call: Call, reason: str) -> None:
        self._endings.end(call, reason)

    def note_parked(self, lane: Lane, rung: list[Item], at_once: bool) -> None:
        at = time.monotonic() + (0 if at_once else _WAIT_FOR_ROOM)
        due = self._plan_review(lane, at, at)
        due.rung.update({item.position: item for item in rung})
        if at_once:
            self._review(lane)

    # The dispatcher's own thread.

    @property
    def _calls(self) -> Calls:
        return Calls(store_for(self._app))

    def _routes(self) -> list[str]:
        return [self.route_for(queue) for queue in self._consumer.queues()]

    def _step(self) -> None:
        if not self.is_running:
            return
        self._is_busy, again = True, time.monotonic() + _AFTER_FAILURE
        try:
            self._run_due_jobs()
            self.parker.park_batch(self._calls)
            if len(self._side_jobs) < PAGE:
                self._endings.revoke_some()
            self._sweep_if_due()
            self._review_due_lanes()
            again = self._next_step()
        except StoreUnavailable:
            pass
        except CollectionsDenied as denial:
            self.has_rights, again = False, time.monotonic() + _AFTER_DENIAL
            logs.log_trouble("rights to wait", logging.WARNING, "park_failed", str(denial))
        finally:
            self._is_busy = False
            dispatching.schedule(self._step_in_time, min(again, self.parker.due))

    def _next_step(self) -> float:
        now, has_room = time.monotonic(), self.room()[0] > 0
        lanes = (min(due.anyway, due.with_room if has_room else now + _WAIT_FOR_ROOM) for due in self._due.values())
        sweep = self._sweep.due if self._consumer.queues() else now + 1
        revokes = now + (0 if len(self._side_jobs) < PAGE else _WAIT_FOR_ROOM) if self._endings.revoked else math.inf
        return min([sweep, revokes, *lanes, *(at for at, _ in self._jobs.copy())])

    def _run_due_jobs(self) -> None:
        for _ in range(len(self._jobs)):
            at, job = self._jobs.popleft()
            try:
                if at <= time.monotonic():
                    job()
                else:
                    self._jobs.append((at, job))
            except STORE_ERRORS:
                self._jobs.append((time.monotonic() + _AFTER_FAILURE, job))

    def _sweep_if_due(self) -> None:
        if not (served := self._routes()):
            return
        has_room = self.room()[0] > 0
        if self._sweep.has_more and has_room and not any(due.rung for due in self._due.values()):
            self._sweep.hurry()
        if time.monotonic() < self._sweep.due:
            return
        alarms.dispatchers[store := store_for(self._app)] = self._pipe.send
        routes = [alarms.ANY_WORKER, *([whole_broker(self.route)] if len(self._side_jobs) < PAGE else [])]
        routes += served if has_room and len(self._due) < 2 * PAGE else []
        rung, self.has_rights = self._sweep.run(store, routes, served), True
        for item in rung:
            alarm = Alarm.of(item)
            if alarm.place:
                self._endings.expire(item)
            else:
                anyway = 0 if alarm.route == alarms.ANY_WORKER else math.inf
                self._plan_review(Lane.named(alarm.lane), 0, anyway).rung[item.position] = item
        self.parker.clear_receipts(self._calls)
        self._presence.renew(store, served)

    def _plan_review(self, lane: Lane, with_room: float, anyway: float) -> _Due:
        due = self._due.setdefault(lane, _Due(with_room, anyway))
        due.with_room, due.anyway = min(due.with_room, with_room), min(due.anyway, anyway)
        return due

    def _wake(self, route: str, lane: str) -> None:
        if self.serves(route):
            self._plan_review(Lane.named(lane), 0, time.monotonic() + _WAIT_FOR_ROOM)
        else:
            alarms.ring(store_for(self._app), route, lane)

    def _review_due_lanes(self) -> None:
        for lane, due in list(self._due.items()):
            now = time.monotonic()
            if due.anyway <= now or (due.with_room <= now and self.room()[0] > 0):
                self._review(lane)
                if self.parker.due <= time.monotonic():
                    return

    def _review(self, lane: Lane) -> None:
        due = self._due.pop(lane)
        try:
            findings = review(self._calls, lane, self, list(due.rung.values()), self._alarms.pop(lane, None))
        except STORE_ERRORS:
            due.with_room = due.anyway = time.monotonic() + _AFTER_FAILURE
            self._due[lane] = due
            return
        except Exception as error:
            # Its alarm stays, and the other lanes go on.
            log_damage(lane, error)
            return
        self._alarms[lane] = findings.alarm
        if len(self._alarms) > _MOST_ALARMS_KNOWN:
            del self._alarms[next(iter(self._alarms))]
        self.parker.backlogs.learn(lane, findings)
        if findings.is_shared:
            self._sweep.hurry()
        if findings.again_in is not None:
            self._plan_review(lane, at := time.monotonic() + findings.again_in / SECOND, at + _WAIT_FOR_ROOM)
        elif findings.lacks_room and len(self._due) < PAGE:
            self._plan_review(lane, 0, math.inf)

    def _settled(self, message: DispatchedMessage, write: Job) -> None:
        def write_and_review() -> None:
            self.offers.remove(message)
            write()
            # A call that did not run would be refused again just as quickly.
            at = time.monotonic() + (_WAIT_FOR_ROOM / 5 if message.has_stayed else 0)
            self._plan_review(message.call.lane, at, at + _WAIT_FOR_ROOM)

        if message.is_rejected:
            self._endings.dead_letter(message.call, message.raw, then=partial(self.later, write_and_review))
        else:
            self.later(write_and_review)

    def _pass_on_lanes(self) -> None:
        """Other workers must hear of the lanes that this one would have looked at next."""
        if any(at <= time.monotonic() for at, _ in self._jobs.copy()):
            self.later(self._pass_on_lanes)
            return
        for lane in list(self._due):
            alarms.ring(store_for(self._app), lane.route or alarms.ANY_WORKER, lane.name)
            del self._due[lane]
