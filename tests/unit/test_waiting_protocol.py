"""A state machine over the protocol of waiting. No call may be lost, run twice or stranded, and no limit exceeded.

Senders, dispatchers and tasks are greenlets that run the real code, and stop before each operation on the store.
Hypothesis chooses who goes on, whose reply is lost, which worker dies there, when time passes, and when an operator
steers a lock.
"""

import contextlib
import random
import time
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
from celery.exceptions import Ignore
from greenlet import GreenletExit, getcurrent, greenlet
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from celery_dblock import Limit, Locks, ThrottledTask
from celery_dblock.locks import alarms, renewal, settlement
from celery_dblock.locks.alarms import Alarm
from celery_dblock.locks.records import change_lock
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.policy import concurrency, pauses, waiters
from celery_dblock.policy.model import Outcome, Wait
from celery_dblock.settings import read_settings
from celery_dblock.stores.crowding import LostRace
from celery_dblock.stores.store import Store
from celery_dblock.tasks import ending, headers, parking
from celery_dblock.tasks.delivery import Delivery, Park, Stay, delivery_of, with_delivery
from celery_dblock.tasks.options import options_of
from celery_dblock.testing import _StoppedClockBackend
from celery_dblock.util.units import SECOND
from celery_dblock.waiting import order, review
from celery_dblock.waiting.calls import Arrival, Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, Lane, State, new_place, route_of
from tests.support.racing import app_on, as_task

TTL = 10
ROUTES = [route_of("broker", queue) for queue in "ab"]
ORDERED_LANE = Lane(("job",), None)
OPERATIONS = ("read", "read_if", "swap", "swap_if", "page", "add_items", "replace_item", "remove_items", "read_items")

# Each call has a number. The two tasks list their limits in opposite orders, and their calls make several lanes.
SLOTS = Limit("slots", concurrency=lambda number: 3, cost=lambda number: 1 + number % 3)
TOKENS = Limit("tokens", rate="6/5s", cost=lambda number: 1 + number % 4)
TENANT = Limit("tenant", key=lambda number: number % 4, concurrency=1)
SHARED = [SLOTS, TOKENS, TENANT]


class Actor(greenlet):
    is_dead = loses_reply = False

    def __init__(self, worker, work):
        super().__init__(work)
        self.worker = worker


def pause():
    """Stop the current actor until it is chosen again. The test's own greenlet goes straight on."""
    if isinstance(actor := getcurrent(), Actor):
        if not actor.is_dead:
            actor.parent.switch()
        if actor.is_dead:
            raise GreenletExit


class SteppedStore(Store):
    """Stops before each operation, and may lose its reply."""

    def retrying(self, operation, *arguments, timeout=None):
        connection = SimpleNamespace(**{name: self._stepped(name) for name in OPERATIONS})
        while True:
            with contextlib.suppress(LostRace, ConnectionError):
                return operation(connection, *arguments)

    def _stepped(self, name):
        def operation(*arguments):
            pause()
            reply = getattr(self.backend, name)(*arguments)
            if getattr(getcurrent(), "loses_reply", False):
                getcurrent().loses_reply = False
                raise ConnectionError
            return reply

        return operation


class Worker:
    route = ROUTES[0]

    def __init__(self, machine, routes):
        self.machine, self.routes, self.offered, self.unacknowledged = machine, routes, {}, []
        self.alarms = {}

    def review(self, lane, rung=()):
        self.alarms[lane] = review.review(self.machine.calls, lane, self, rung, self.alarms.pop(lane, None)).alarm

    def serves(self, route):
        return route in self.routes

    def room(self):
        return 2 - len(self.offered), True

    def limits_of(self, task):
        return options_of(self.machine.app.tasks[task]).limits

    def is_throttling(self, task):
        return False

    def has(self, call):
        return call.id in self.offered

    def offer(self, call):
        self.offered[call.id] = call
        self.machine.spawn(self, lambda: self.machine.run_parked(self, call))

    def end(self, call, reason):
        if claimed := ending.claim(self.machine.calls, call, reason):
            self.machine.ended.add(call.task_id)
            self.machine.calls.finish([claimed])
            ending.look_again(self.machine.calls, claimed)


class Protocol(RuleBasedStateMachine):
    workers_and_actors = st.integers(0, 11)
    has_outlived_a_lease = False

    def __init__(self):
        super().__init__()
        self.stack, self.actors, self.broker, self.sent = contextlib.ExitStack(), [], [], []
        self.starts, self.ended, self.cut_short = [], set(), Counter()
        self.stack.enter_context(mock.patch.object(renewal, "change_later", self.change_later))
        self.stack.enter_context(mock.patch("celery_dblock.locks.reservation.change_later"))
        self.stack.enter_context(mock.patch.object(waiters, "LISTED", 2))
        # Random ids decide the order of alarms and places, and Hypothesis must be able to repeat a run.
        self.stack.enter_context(mock.patch("os.urandom", random.Random(0).randbytes))
        self.running, self.spent, self.backed_off = [], [], set()

    @initialize(
        limits=st.sampled_from([{"lock_concurrency": 1}, {"lock_concurrency": 2}, {"lock_rate": "2/5s"}, {}]),
        is_shared=st.booleans(),
        acks_late=st.booleans(),
        is_ordered=st.booleans(),
    )
    def begin(self, limits, is_shared, acks_late, is_ordered):
        app = self.stack.enter_context(app_on("memory://", dblock_ttl=TTL))
        self.store = SteppedStore(_StoppedClockBackend(), read_settings(app))
        self.store.backend.time = 1_900_000_000 * SECOND
        vars(app)["_dblock_store"], self.calls = (None, self.store), Calls(self.store)
        options = {"acks_late": acks_late, **limits} | ({"lock_key": []} if limits or is_ordered else {})
        options |= {"base": ThrottledTask, "lock_ordered": is_ordered} | (
            {"lock_name": "job"} if "lock_key" in options else {}
        )
        self.is_shared = is_shared or not limits
        for name, listed in {"job": SHARED, "other": SHARED[::-1]}.items():
            as_task(app, lambda number: None, name=name, lock_limits=listed if self.is_shared else [], **options)
        self.app, self.task = app, app.tasks["job"]
        self.workers = [Worker(self, ROUTES), Worker(self, ROUTES[:1])]
        self.send(ROUTES[0], 4)

    # What the processes do.

    def spawn(self, worker, work):
        self.actors.append(Actor(worker, work))

    def change_later(self, *arguments):
        if not getcurrent().is_dead:
            self.spawn(getcurrent().worker, lambda: change_lock(*arguments))

    def task_of(self, task_id):
        return self.app.tasks["other" if int(task_id, 16) % 2 else "job"]

    def admit(self, task_id, delivery):
        """Return the keeper of the call's locks, or what its process would ask of its worker."""
        task = self.task_of(task_id)
        task.push_request(id=task_id, delivery_info=with_delivery({"routing_key": "a"}, delivery))
        try:
            needs = options_of(task).needs([int(task_id, 16)], {})
            attempt = headers.attempt_of(task, task.request, options_of(task), needs, {})
            attempt = parking.with_parking(task, delivery := delivery_of(task.request), needs.key, attempt, {})
            if isinstance(answer := parking.admit(task, delivery, needs.key, attempt, {}), Wait):
                parking.wait_in_store(task, needs.key, attempt, answer, {})
            return answer
        except Ignore as ignored:
            return ignored.args[0] if ignored.args else None
        finally:
            task.pop_request()

    def run(self, task_id, keeper, may_back_off=False):
        """Returns False if the run has backed off. Every third call does so once, and every second settles its cost."""
        number = int(task_id, 16)
        self.starts.append(task_id)
        self.running.append(getcurrent())
        getcurrent().number = number
        if self.is_shared:
            self.spent.append(spent := [keeper.at("tokens").holder.token, TOKENS.cost(number)])
        self.no_shared_limit_is_exceeded()
        for _ in range(1 + 4 * self.is_shared):
            pause()
        if self.is_shared and number % 2:
            spent[1] = 1
            settlement.settle_rate(keeper.at("tokens"), 1)
        if backs_off := may_back_off and number % 3 == 0 and task_id not in self.backed_off:
            self.backed_off.add(task_id)
            change_lock(self.store, keeper.key, pauses.back_off, 2 * SECOND)
        self.running.remove(getcurrent())
        keeper.release(Outcome.UNFINISHED if backs_off else Outcome.SUCCESS)
        return not backs_off

    @contextlib.contextmanager
    def at_work_on(self, task_id):
        """A kill or a long pause in here may cost the call its run, or give it another."""
        getcurrent().task_id = task_id
        yield
        del getcurrent().task_id

    def receive(self, worker, message):
        task_id, route, place, is_redelivered = message
        answer = self.admit(task_id, Delivery("a", route=route, fingerprint=task_id if is_redelivered else None))
        if isinstance(answer, LeaseKeeper):
            with self.at_work_on(task_id):
                if not self.task.acks_late:
                    worker.unacknowledged.remove(message)
                self.run(task_id, answer)
        elif isinstance(answer, Wait):
            self.broker.append(message)
        elif isinstance(answer, Park):
            if not (expected := place and order.expected_at(self.calls, answer.lane, place)):
                place = new_place(self.calls.now())
            call = Call(State.WAITING, answer.lane, place, task_id, self.task_of(task_id).name, "a", route)
            call = call._replace(judged_at=self.calls.now(), **answer.needs)
            self.calls.park([Arrival(call, RawMessage(b"", None, None, {}, {}, None, None), task_id)])
            self.calls.finish([expected] if expected else [])
        if message in worker.unacknowledged:
            worker.unacknowledged.remove(message)

    def run_parked(self, worker, call):
        with self.at_work_on(call.task_id):
            answer = self.admit(call.task_id, Delivery("a", route=call.route, call=call, offered_at=time.monotonic()))
            if isinstance(answer, LeaseKeeper) and self.run(call.task_id, answer, may_back_off=True):
                self.calls.finish([call])
            else:
                stay = answer if isinstance(answer, Stay) else Stay()
                self.calls.hand_back(call, call.owner, **stay.changes_to(call, self.calls.now()))
        del worker.offered[call.id]
        worker.review(call.lane)

    def sweep(self, worker):
        ranges = [alarms.of_route(self.store, route, 100) for route in (alarms.ANY_WORKER, *worker.routes)]
        found, now = self.store.collections.read(*ranges)
        due = [item for items in found for item in items if Alarm.of(item).due <= now and not Alarm.of(item).place]
        for name in sorted({Alarm.of(item).lane for item in due}):
            worker.review(Lane.named(name), [item for item in due if Alarm.of(item).lane == name])

    # What Hypothesis chooses from.

    @precondition(lambda self: len(self.sent) < 8)
    @rule(route=st.sampled_from(ROUTES), count=st.integers(1, 3))
    def send(self, route, count):
        for _ in range(count):
            self.sent.append(task_id := f"{len(self.sent):032x}")
            place = order.next_place(self.calls, ORDERED_LANE) if options_of(self.task).is_ordered else None
            if place:
                order.expect(self.calls, ORDERED_LANE, place, task_id, "job", 10**6 * SECOND)
            self.broker.append((task_id, route, place, False))

    @precondition(lambda self: self.broker)
    @rule(which=workers_and_actors, steps=st.integers(0, 8))
    def deliver(self, which, steps):
        message = self.broker.pop(which % len(self.broker))
        worker = self.workers[which % 2 if message[1] == ROUTES[0] else 0]
        worker.unacknowledged.append(message)
        self.spawn(worker, lambda: self.receive(worker, message))
        self.go_on(-1, steps, False)

    @rule(which=workers_and_actors, steps=st.integers(0, 8))
    def start_sweep(self, which, steps):
        self.spawn(worker := self.workers[which % 2], lambda: self.sweep(worker))
        self.go_on(-1, steps, False)

    @precondition(lambda self: self.actors)
    @rule(which=workers_and_actors, steps=st.integers(1, 6), loses_reply=st.booleans())
    def go_on(self, which, steps, loses_reply):
        actor = self.actors[which % len(self.actors)]
        actor.loses_reply = loses_reply
        for _ in range(steps):
            actor.switch()
            if actor.dead:
                self.actors.remove(actor)
                return

    @rule(which=workers_and_actors)
    def kill(self, which):
        worker = self.workers[which % 2]
        for actor in [actor for actor in self.actors if actor.worker is worker]:
            self.cut_short[getattr(actor, "task_id", None)] += 1
            self.actors.remove(actor)
            self.running = [each for each in self.running if each is not actor]
            actor.is_dead = True
            if actor:
                actor.switch()
        self.broker += [(*message[:3], True) for message in worker.unacknowledged]
        self.workers[which % 2] = Worker(self, worker.routes)

    @rule(seconds=st.sampled_from([0.1, 1.1, TTL + 1]))
    def let_time_pass(self, seconds):
        """No lease is renewed meanwhile, as if every process were paused."""
        self.store.backend.time += round(seconds * SECOND)
        for actor in self.actors:
            actor.paused_for = getattr(actor, "paused_for", 0) + seconds
            if actor.paused_for >= TTL:
                self.has_outlived_a_lease = True
                self.cut_short[getattr(actor, "task_id", None)] += self.task.acks_late

    @rule(which=workers_and_actors)
    def revoke(self, which):
        if waiting := list(self.calls.each(self.calls.within(State.WAITING, ""))):
            self.spawn(worker := self.workers[which % 2], lambda: worker.end(waiting[which % len(waiting)], "revoked"))

    @rule(key=st.sampled_from(["job", "slots", "tenant:*"]), action=st.integers(0, 3), steps=st.integers(0, 8))
    def steer(self, key, action, steps):
        """An override only ever lowers a limit here, so those in the code must still hold."""
        locks = Locks(self.app)
        lower = partial(locks.override, concurrency=1 if key == "slots" else 0)
        self.spawn(None, partial([locks.pause, locks.resume, lower, locks.clear_override][action], key))
        self.go_on(-1, steps, False)

    @rule(seed=st.integers(0, 2**32))
    def bustle(self, seed):
        """Many small steps of the other rules. Hypothesis alone seldom gets as far as two workers racing for a call."""
        pick = random.Random(seed)
        for _ in range(40):
            chance, which = pick.random(), pick.randrange(12)
            if chance < 0.02:
                self.kill(which)
            elif chance < 0.1:
                self.let_time_pass(1.1)
            elif chance < 0.25 and self.broker:
                self.deliver(which, pick.randrange(8))
            elif chance < 0.4 or not self.actors:
                self.start_sweep(which, pick.randrange(8))
            else:
                self.go_on(which, pick.randint(1, 6), loses_reply=pick.random() < 0.1)

    # What must hold.

    def stored(self):
        return [
            call for state in (State.WAITING, State.TAKEN) for call in self.calls.each(self.calls.within(state, ""))
        ]

    @invariant()
    def no_call_runs_twice(self):
        for task_id, starts in Counter(self.starts).items():
            assert starts <= 1 + (task_id in self.backed_off) + (self.cut_short[task_id] if self.task.acks_late else 0)

    def no_shared_limit_is_exceeded(self):
        for at, _ in self.spent:
            assert sum(cost for other, cost in self.spent if at - 5 * SECOND < other <= at) <= 6
        if self.running and self.is_shared and not self.has_outlived_a_lease:
            assert sum(SLOTS.cost(actor.number) for actor in self.running) <= 3
            assert max(Counter(TENANT.key(actor.number) for actor in self.running).values()) == 1

    @invariant()
    def each_lane_with_calls_has_an_alarm(self):
        items = self.store.collections.each(self.store.collections.named("alarms").starting_with("", 100))
        with_alarms = {Lane.named(Alarm.of(item).lane).home.name for item in items if not Alarm.of(item).place}
        assert {call.lane.name for call in self.stored()} <= with_alarms

    def teardown(self):
        with self.stack:
            if hasattr(self, "task"):
                self.come_to_rest()

    def come_to_rest(self):
        """Without further faults, alarms alone must get every call run, once nothing is paused or overridden."""
        while operators := [index for index, actor in enumerate(self.actors) if actor.worker is None]:
            self.go_on(operators[0], 1000, False)
        for key in ("job", "slots", "tenant:*"):
            Locks(self.app).resume(key)
            Locks(self.app).clear_override(key)
        for _ in range(200):
            while self.broker:
                self.deliver(0, 1000)
                if self.broker and self.broker[-1][3]:
                    break
            self.start_sweep(0, 1000)
            for _ in range(1000):
                if self.actors:
                    self.go_on(0, 1000, False)
            if not (self.broker or self.stored()):
                break
            self.store.backend.time += 2 * SECOND
        assert (self.broker, self.stored()) == ([], [])
        self.no_call_runs_twice()
        # Without acks_late, a broker too loses a call whose worker dies after taking it.
        may_be_lost = self.ended | (set() if self.task.acks_late else set(+self.cut_short))
        assert set(self.sent) - set(self.starts) <= may_be_lost
        if options_of(self.task).is_ordered and self.task.lock_concurrency == 1 and not self.has_outlived_a_lease:
            assert self.starts == sorted(self.starts)


def test_no_call_is_lost_run_twice_or_stranded_and_no_limit_is_exceeded():
    run_machine(Protocol, settings=settings(max_examples=150, stateful_step_count=30))


BREAKAGES = {
    "a call is not taken before it runs": (parking, "_take", lambda *_: None),
    "a review sets no alarm": (review._Review, "_alarm", lambda *_: Alarm.at(0, "nobody", "nothing ordered")),
}


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_the_machine_finds_a_broken_protocol(breakage, monkeypatch):
    monkeypatch.setattr(*BREAKAGES[breakage])
    with pytest.raises(AssertionError):
        run_machine(Protocol, settings=settings(max_examples=3000, phases=["generate"], report_multiple_bugs=False))


def start_a_cheap_call_beside_a_costly_one(machine, steps):
    machine.deliver(2, steps)
    machine.deliver(0, 100)


def die_while_parking(machine, steps):
    machine.steer("slots", 0, 100)
    machine.deliver(0, steps)
    if machine.actors:
        machine.go_on(0, 1, loses_reply=True)
    machine.kill(0)


def park_in_a_pause(machine, steps):
    machine.steer("slots", 0, 100)
    for _ in machine.sent:
        machine.deliver(0, 100)
    machine.start_sweep(0, 5 * steps)


# A random search takes hundreds of examples to come upon these, so each has the moves that show it.
RARE_BREAKAGES = {
    "a cost counts as 1": (start_a_cheap_call_beside_a_costly_one, concurrency, "entries_for", lambda limits: 1),
    "no receipt is looked for": (die_while_parking, Calls, "has_receipt", lambda *_: False),
    "a resume tells no lane": (park_in_a_pause, alarms, "ring_all", lambda *_, **__: None),
}


def play_at_every_pace(moves):
    for steps in range(20):
        machine = Protocol()
        try:
            machine.begin({}, is_shared=True, acks_late=True, is_ordered=False)
            moves(machine, steps)
        finally:
            machine.teardown()


@pytest.mark.parametrize("breakage", RARE_BREAKAGES)
def test_the_machine_notices_a_fault_that_seldom_shows(breakage, monkeypatch):
    moves, *patch = RARE_BREAKAGES[breakage]
    play_at_every_pace(moves)
    monkeypatch.setattr(*patch)
    with pytest.raises(AssertionError):
        play_at_every_pace(moves)
