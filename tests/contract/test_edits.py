"""The edits that a store makes itself do what the rules in `policy/` do, and leave room for everything else."""

import collections
import contextlib
import json
import random
import time
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

from celery_dblock import Limit, LockBusy, Locks, lock
from celery_dblock.locks import shortcuts, steering
from celery_dblock.locks.records import change_lock, read_lock, update_lock
from celery_dblock.policy import admit, concurrency, pauses, rate
from celery_dblock.policy.model import WAKES_LANES, Arrival, Attempt, Limits, Outcome, Owner, Run
from celery_dblock.policy.record import Eviction, Finished, LockRecord, Mark, Origin, Pause
from celery_dblock.stores import edits
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import HOUR, MILLISECOND, MINUTE, SECOND, Rate
from tests.support.drivers import url_with_driver
from tests.support.proxy import WRITE
from tests.support.racing import app_on, race
from tests.support.servers import REAL_STORES

AWKWARD = [
    "",
    "é\U0001f512\0",
    '"\\',
    "%s %(key)s %1",
    edits.END,
    edits.AFTER_WINDOWS,
    "[1,1]]]],",
    "A",
    "a",
    "a ",
    'b"a',
]
RATES = [None, None, Rate(60, MINUTE), Rate(60, SECOND), Rate(500, 100 * MILLISECOND), Rate(9, MINUTE)]
UNUSUAL_LIMITS = [{"interval": SECOND}, {"weight": 2}, {"cost": 0}, {"cost": 1000}, {"done_for": HOUR}]
UNUSUAL_LIMITS += [{"other_rates": (Rate(70, HOUR),)}, {"debounce": SECOND}, {"pause": Pause(2**52, 0)}]
UNUSUAL_CALLS = [{"leaves_trace": True}, {"arrival": Arrival.DUPLICATE}, {"counts_as_start": False}]
UNUSUAL_CALLS += [{"is_main": False}, {"is_broadcast": True}, {"retries": 1, "arrival": Arrival.RETRY}]
FURTHER_PARTS = [("ousted", Eviction(2**52, 1)), ("endings", [Finished(2**52, "A", "0.0", 0)])]
FURTHER_PARTS += [("back_off", Pause(2**52, 0)), ("queued", Mark(2**52, "a")), *[("adjustments", [])] * 6]


def stored(store, key):
    return update_lock(store, key, lambda *_: (None, None, 0))[1]


def is_open(app, key):
    return edits.is_open(stored(store_for(app), key).body)


def parts_of(record, now):
    """What a record means. A bucket that has left its window means nothing, and only a swap removes it."""
    data, expires = record.encode(now)
    windows = [
        (*window[:3], [bucket for bucket in window.buckets if bucket[0] + rate.window_length(window.period) > now])
        for window in record.windows
    ]
    return json.loads(json.dumps({**data, "windows": windows})), expires


class Trial:
    """Random calls on one key. Each is first offered to the store as an edit, and otherwise left to the rule."""

    def __init__(self, store, seed, tally):
        self.store, self.key, self.tally, self.random = store, f"key {seed}", tally, random.Random(seed)
        self.limits = Limits(self.random.choice([None, None, 4, 20]), rate=self.random.choice(RATES))
        self.runs = []
        name, part = self.random.choice(FURTHER_PARTS)
        change_lock(store, self.key, lambda record, _: setattr(record, name, part))

    def step(self):
        if self.runs and self.random.random() < 0.3:
            self.random.choice([self.renew, self.release])(*self.runs.pop(self.random.randrange(len(self.runs))))
        else:
            self.start()

    def start(self):
        choose, chance = self.random.choice, self.random.random
        limits = self.limits._replace(ttl=choose([MINUTE] * 8 + [MILLISECOND]), cost=choose([1, 1, 1, 7]))
        limits = limits._replace(**choose([*UNUSUAL_LIMITS, {"rate": choose(RATES)}]) if chance() < 0.05 else {})
        call_id = choose(AWKWARD) + choose(["", *[str(chance())] * 4]) or "empty"
        origin = Origin(choose([None, *AWKWARD]))
        attempt = Attempt(limits, "drop", call_id, call_id, origin=origin, slot=choose([None, 5]))
        if chance() < 0.2:
            attempt = Attempt(limits, "drop", str(chance()))
        attempt = attempt._replace(**choose(UNUSUAL_CALLS) if chance() < 0.05 else {})
        owner = Owner(f"{chance()}{WAKES_LANES}", choose(AWKWARD), 7)
        decision, edited = self.apply(shortcuts.start(attempt, owner), admit.decide, attempt, owner)
        if edited:
            assert decision == Run(concurrency.new_holder(edited.now, attempt, owner), edited.is_listed)
            self.tally["unlisted"] += not edited.is_listed
        if isinstance(decision, Run) and decision.recorded:
            self.runs.append((attempt, decision.holder))

    def renew(self, attempt, holder):
        def rule(record, now):
            return concurrency.renew(record, now, holder, attempt.limits.ttl) and now

        renewed_at, edited = self.apply(shortcuts.renewal(attempt, holder), rule)
        assert renewed_at or not edited
        if renewed_at:
            self.runs.append((attempt, holder._replace(expires=renewed_at + attempt.limits.ttl)))

    def release(self, attempt, holder):
        how = holder, self.random.choice(list(Outcome)), attempt.limits.done_for
        was_held, edited = self.apply(shortcuts.release(attempt, holder), concurrency.release_if_held, *how)
        assert was_held or not edited

    def apply(self, edit, rule, *arguments):
        store, key = self.store, f"{self.store.settings.namespace}:lock:{self.key}".encode()
        before = stored(store, self.key)
        edited = edit and store.retrying(lambda connection: connection.edit(None, key, edit, store.clock() + HOUR))
        after = stored(store, self.key)
        self.tally[type(edit).__name__, bool(edited)] += 1
        if not edited:
            assert after == before
            return update_lock(store, self.key, lambda *seen: self.opening(*seen, rule, arguments))[0], None
        assert before.version < edited.now == after.version
        expected, found = (LockRecord(store._data(key, each, 0), edited.now) for each in (before, after))
        result = rule(expected, edited.now, *arguments)
        assert parts_of(found, edited.now) == parts_of(expected, edited.now)
        assert parts_of(expected, edited.now)[1] <= after.expires
        return result, edited

    def opening(self, data, now, rule, arguments):
        result = rule(record := LockRecord(data, now), now, *arguments)
        return result, *shortcuts.opened(*record.encode(now), now)


@pytest.mark.oldest
@pytest.mark.parametrize("place", [*REAL_STORES, "postgresql+psycopg2", "postgresql+pg8000", "mariadb+mysqldb"])
def test_whenever_the_store_makes_an_edit_the_rule_would_have_done_the_same(place, servers, make_app, monkeypatch):
    # Each trial opens its record itself.
    monkeypatch.setattr(shortcuts, "is_busy", lambda *_: False)
    store, tally = store_for(make_app(url_with_driver(servers, place), dblock_timeout=60)), collections.Counter()
    for seed in range(16 if place in REAL_STORES else 10):
        trial = Trial(store, seed, tally)
        for _ in range(50):
            trial.step()
    kinds = [(kind, is_made) for kind in ("AddHolder", "RenewHolder", "RemoveHolder") for is_made in (True, False)]
    assert [kind for kind in [*kinds, "unlisted"] if not tally[kind]] == []


@contextlib.contextmanager
def crowd(app, count=20, **limits):
    """Hold a semaphore so many times that its record is opened."""
    with contextlib.ExitStack() as stack:
        leases = [stack.enter_context(lock("key", app=app, **limits)) for _ in range(count)]
        assert is_open(app, "key")
        yield leases


@pytest.mark.parametrize("kind", REAL_STORES)
def test_processes_that_race_with_edits_keep_to_both_limits_and_use_all_of_the_rate(kind, servers):
    app = app_on(servers.url(kind), dblock_timeout=60)

    def contend(*_):
        runs, was_open = [], False
        for _ in range(5000):
            try:
                with lock("key", app=app, concurrency=4, rate="400/day") as lease:
                    began, was_open = time.monotonic(), was_open or is_open(app, "key")
                    runs.append((began, time.monotonic(), lease.token))
            except LockBusy as busy:
                if busy.reason == "rate":
                    break
        return runs, was_open

    runs, were_open = zip(*race(6, contend), strict=True)
    runs = [run for some in runs for run in some]
    assert (len(runs), len({token for *_, token in runs}), any(were_open)) == (400, 400, True)
    assert max(sum(began <= moment < ended for began, ended, _ in runs) for moment, *_ in runs) <= 4
    assert not read_lock(store_for(app), "key").record.holders


@pytest.mark.parametrize("kind", ["redis", "postgresql", "mariadb"])
def test_a_start_a_renewal_and_a_release_beside_many_holders_each_send_one_short_request(kind, proxy, make_app):
    link = proxy(kind)
    app = make_app(link.url, dblock_timeout=60, dblock_history=False)
    with crowd(app, 300, concurrency=1000, ttl=HOUR / SECOND):
        # A record closes by itself after some seconds, and a slow machine may take that long to get here.
        change_lock(store_for(app), "key", pauses.note_steering, False)
        link.recording = True
        with lock("key", app=app, concurrency=1000) as lease:
            assert lease._keeper.renew()
        link.recording = False
        assert len(link.requests) <= 3 + 2 * (kind == "redis"), "only Redis may have to be sent two new scripts"
        assert max(map(len, link.requests)) < len(stored(store_for(app), "key").body) / 3
        assert len(read_lock(store_for(app), "key").record.holders) == 300


@pytest.mark.parametrize("kind", REAL_STORES)
def test_an_open_record_obeys_a_pause_an_override_and_an_operators_release(kind, make_app, monkeypatch):
    monkeypatch.setattr(steering, "_TRUST_FOR", 0)
    app = make_app(kind, dblock_timeout=60)
    operator = Locks(make_app(app.conf.dblock_backend, dblock_timeout=60))

    def refusal():
        with pytest.raises(LockBusy) as busy, lock("key", app=app, concurrency=50):
            pass
        return busy.value.reason

    with crowd(app, concurrency=50) as leases:
        operator.override("key", concurrency=20)
        assert refusal() == "held"
        operator.clear_override("key")
        with lock("key", app=app, concurrency=50):
            operator.pause("key")
            assert refusal() == "paused"
        change_lock(store_for(app), "key", concurrency.evict, lambda holder: holder.token == leases[0].token)
        assert is_open(app, "key")
        assert [lease._keeper.renew() for lease in leases[:2]] == [False, True]


@pytest.mark.parametrize("kind", ["redis", "postgresql", "mariadb"])
def test_an_edit_whose_reply_is_lost_is_made_once(kind, proxy, make_app):
    link = proxy(kind)
    app, limits = make_app(link.url, dblock_timeout=60), {"concurrency": 50, "rate": "100/day"}
    with crowd(app, **limits):
        link.lose_reply_to = WRITE
        with lock("key", app=app, **limits):
            record, now = read_lock(store_for(app), "key")
            assert (link.lose_reply_to, len(record.holders)) == (None, 21)
            assert sum(starts for _, starts in record.windows[0].buckets) == 21
        assert len(read_lock(store_for(app), "key").record.live_holders(now)) == 20


@pytest.mark.parametrize("takes_batches", [True, False])
@pytest.mark.parametrize("kind", REAL_STORES)
def test_a_swap_gets_through_although_an_edit_comes_between_each_read_and_its_write(kind, takes_batches, make_app):
    app = make_app(kind, dblock_timeout=20)
    rival, key = store_for(make_app(app.conf.dblock_backend)), f"{store_for(app).settings.namespace}:lock:key".encode()
    made = []

    def back_off_after_an_edit(record, now):
        attempt = Attempt(Limits(1000), "drop", str(len(made)))
        edit = shortcuts.start(attempt, Owner(f"{len(made)}{WAKES_LANES}", "host", 1))
        made.append(bool(rival.retrying(lambda connection: connection.edit(None, key, edit, now + HOUR))))
        pauses.back_off(record, now, MINUTE)

    with crowd(app, concurrency=1000):
        store_for(app).backend.makes_edits = takes_batches
        change_lock(store_for(app), "key", back_off_after_an_edit)
        record = read_lock(store_for(app), "key").record
        assert (made, len(record.holders), bool(record.back_off)) == ([True, False], 21, True)


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
def test_an_edit_that_was_given_up_adds_no_holder_when_it_arrives_after_all(kind, make_app, monkeypatch):
    app, delayed = make_app(kind, dblock_timeout=60), []
    store = store_for(app)

    def delay(connection, *request):
        delayed.append(request)
        monkeypatch.undo()
        raise ConnectionResetError

    with crowd(app, concurrency=50):
        monkeypatch.setattr(store.retrying(type), "edit", delay)
        with lock("key", app=app, concurrency=50):
            pass
        assert store.retrying(lambda connection: connection.edit(*delayed[0])) is None
        assert len(read_lock(store, "key").record.holders) == 20


@pytest.mark.parametrize("kind", ["mariadb", "postgresql"])
def test_a_connection_that_takes_no_batches_shares_locks_by_plain_swaps(kind, servers, make_app):
    url = servers.url(kind)
    own = sa.create_engine(url, poolclass=sa.NullPool)
    options = {"execution_options": {"schema_translate_map": {"elsewhere": None}}}
    if kind == "mariadb":
        arguments, parameters = own.dialect.create_connect_args(own.url)
        options = {"creator": lambda: own.dialect.connect(*arguments, **parameters)}
    app = make_app(url, dblock_backend_options=options)
    with lock("key", app=app), pytest.raises(LockBusy), lock("key", app=make_app(url)):
        pass
    assert not store_for(app).backend.makes_edits


@pytest.mark.parametrize(
    "set_up", ["SET sql_mode = 'SIMULTANEOUS_ASSIGNMENT'", "ALTER DATABASE CHARACTER SET utf16 COLLATE utf16_bin"]
)
def test_an_unlimited_holder_is_released_on_an_unusual_mariadb(set_up, make_app, monkeypatch):
    monkeypatch.setattr(shortcuts, "is_busy", lambda *_: True)
    app = make_app("mariadb", dblock_backend_options={"connect_args": {"init_command": set_up}})
    with crowd(app, concurrency=None, rate="100/day"):
        assert len(read_lock(store_for(app), "key").record.holders) == 16
    assert not read_lock(store_for(app), "key").record.holders


def test_no_start_is_made_by_an_edit_at_the_end_of_a_second(make_app, monkeypatch):
    app, pauses_taken = make_app("redis"), []
    with crowd(app, concurrency=50), monkeypatch.context() as patch:
        now = store_for(app).clock() // SECOND * SECOND
        patch.setattr("celery_dblock.stores.store.time", SimpleNamespace(**vars(time) | {"sleep": pauses_taken.append}))
        for moment in (500 * MILLISECOND, 990 * MILLISECOND):
            patch.setattr(store_for(app), "clock", lambda moment=moment: now + moment)
            with lock("key", app=app, concurrency=50):
                pass
    assert pauses_taken == [0.01]


def test_a_holder_that_has_settled_at_another_weight_leaves_no_copy_behind(make_app):
    app, slots = make_app("redis"), Limit("key", concurrency=50)
    with crowd(app, concurrency=50):
        with lock(slots, app=app) as lease:
            lease.settle(slots, 3)
            assert is_open(app, "key")
        assert len(read_lock(store_for(app), "key").record.holders) == 20
