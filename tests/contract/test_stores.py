"""The contract that every store keeps."""

import os
import threading
import time

import pytest

from celery_dblock import ConfigurationError, lock
from celery_dblock.stores import contention, pruning
from celery_dblock.stores.base import Record
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.store import Store
from celery_dblock.util.units import DAY, HOUR, SECOND
from tests.support.processes import wait_for
from tests.support.racing import app_on, race
from tests.support.servers import REAL_STORES, SQL_SERVERS

pytestmark = pytest.mark.oldest

real_stores = pytest.mark.parametrize("kind", REAL_STORES)
sql_stores = pytest.mark.parametrize("kind", [*SQL_SERVERS, "sqlite"])


@pytest.fixture(params=["memory", *REAL_STORES])
def store(request, make_app):
    return store_for(make_app(request.param))


def put(store, key, lasts=HOUR, known=None, **data):
    return store.update(key, lambda _, now: (None, data, now + lasts), known)[1]


def add_one(data, now):
    return now, {"count": data.get("count", 0) + 1}, now + HOUR


def plant(store, key, record):
    """Write a record as it is, whatever its times."""
    assert isinstance(store.retrying(lambda connection: connection.swap(key, 0, record, record.expires, 2**52)), int)


def test_a_record_reads_back_with_the_stores_time(store):
    assert store.read("key")[0] == {}
    put(store, "key", text="é\0\ud800'", number=2**53 - 1)
    data, now = store.read("key")
    assert data == {"text": "é\0\ud800'", "number": 2**53 - 1}
    assert now / SECOND == pytest.approx(time.time(), abs=60)


def test_a_rule_that_writes_nothing_changes_nothing(store):
    before = put(store, "key", value=1)
    assert store.update("key", lambda data, now: ("seen", None, 0)) == ("seen", before)


def test_versions_only_grow_also_across_empty_records(store):
    versions = [put(store, "key", lasts=0).version for _ in range(200)]
    assert versions == sorted(set(versions))


def test_a_stale_guess_is_corrected(store):
    stale = put(store, "key", count=1)
    put(store, "key", count=10)
    store.update("key", add_one, known=stale)
    assert store.read("key")[0] == {"count": 11}


@pytest.mark.parametrize("error", [-HOUR, HOUR])
def test_a_wrong_estimate_of_the_clock_is_never_written(store, error):
    known = put(store, "key", value=1)
    store._clock_offset += error
    written = put(store, "key", known=known, value=2)
    assert known.version < written.version <= store.read("other")[1] + SECOND


def test_an_expired_record_is_empty(store):
    put(store, "key", lasts=SECOND // 10, value=1)
    wait_for(lambda: store.read("key")[0] == {})
    assert list(store.scan("")) == []


def test_keys_that_collations_or_patterns_would_merge_stay_apart(store):
    keys = ["a", "A", "á", "a ", "a\0", "a\ud800", "a%", "a_", "a*", "a?", "a[b]", "a\\", "a'; --", "a{b}", "😀"]
    for number, key in enumerate(keys):
        put(store, key, number=number)
    assert [store.read(key)[0]["number"] for key in keys] == list(range(len(keys)))
    for prefix in keys:
        assert {key for key, *_ in store.scan(prefix)} == {key for key in keys if key.startswith(prefix)}


def test_a_scan_goes_on_past_its_first_page(store):
    for number in range(1100):
        put(store, f"key{number}", value=number)
    assert sorted(data["value"] for _, data, _ in store.scan("key")) == list(range(1100))


def test_a_record_can_be_as_large_as_a_thousand_holders(store):
    put(store, "key", text="x" * 300_000)
    assert len(store.read("key")[0]["text"]) == 300_000


def test_threads_lose_no_update(store):
    threads = [threading.Thread(target=lambda: [store.update("key", add_one) for _ in range(25)]) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert store.read("key")[0] == {"count": 200}


def test_a_writer_that_lost_a_race_gives_way_before_its_next_write(app, monkeypatch):
    store, pauses = store_for(app), []
    rival = Store(store.backend, store.settings)
    interruptions = iter(range(3))

    def interrupted(data, now):
        if next(interruptions, None) is not None:
            rival.update("key", add_one)
        return add_one(data, now)

    monkeypatch.setattr(contention, "_FORGET_AFTER", 3600)
    monkeypatch.setattr(store._backoff, "pause", lambda key: pauses.append(key) or 0)
    store.update("key", interrupted)
    assert (store.read("other")[0], len(pauses)) == ({}, 3)
    for _ in range(20):
        store.update("key", add_one)
    assert 3 < len(pauses) < 20
    assert store.read("key")[0] == {"count": 24}


def test_a_newer_format_is_refused_and_left_alone(store):
    put(store, "key", format=2)
    with pytest.raises(ConfigurationError, match=r"format 2.*upgrade"):
        put(store, "key", value=1)


@real_stores
def test_namespaces_share_nothing(kind, servers, make_app):
    url = servers.url(kind)
    with lock("b:c", app=make_app(url, dblock_namespace="a")), lock("b:c", app=make_app(url)):  # noqa: SIM117
        with lock("c", app=make_app(url, dblock_namespace="a:lock:b")):
            assert len(list(store_for(make_app(url, dblock_namespace="a")).scan(""))) == 1


@sql_stores
def test_twenty_processes_start_on_an_empty_database(kind, servers):
    app = app_on(servers.url(kind), dblock_timeout=60)
    race(20, lambda *_: store_for(app).update("key", add_one)[0])
    assert store_for(app).read("key")[0] == {"count": 20}


@real_stores
def test_a_store_that_was_used_before_a_fork_serves_parent_and_children(kind, make_app):
    store = store_for(make_app(kind, dblock_timeout=60))
    put(store, "parent", pid=os.getpid())

    def use(number, _):
        for _ in range(30):
            put(store, f"child {number}", pid=os.getpid())
            assert store.read(f"child {number}")[0] == {"pid": os.getpid()}

    race(4, use)
    assert store.read("parent")[0] == {"pid": os.getpid()}


@pytest.mark.parametrize(
    ("kind", "count"), [("mysql", 2000), ("mariadb", 2000), ("postgresql", 2000), ("sqlite", 10_000)]
)
def test_pruning_beside_live_locks_deletes_only_the_dead(kind, count, make_app):
    app = make_app(kind, dblock_timeout=60)
    store = store_for(app)
    past = store.read("key")[1] - DAY
    dead = [{"name": b":lock:dead %d" % n, "version": past, "expires": past, "body": ""} for n in range(count)]
    with store.backend._sessions._engine().connect() as connection:
        for first in range(0, count, 2000):
            connection.execute(store.backend.table.insert().values(dead[first : first + 2000]))

    def work(number, _):
        if number < 2:
            pruning.prune(store)
            return
        # These bring dead keys back to life just as they are pruned.
        for n in range(number, count, count // 100):
            with lock(f"dead {n}", app=app, interval=3600) as lease:
                assert lease._keeper.renew()

    race(4, work)
    # What is left is counted, not what was deleted: the store's own pruning may have joined in.
    assert len(list(store.records(b":lock:"))) == len(list(store.scan("lock:"))) == 200


def assert_prunes_itself(store):
    plant(store, b":old", Record(1, 1, ""))
    wait_for(lambda: b":old" not in [key for key, *_ in store.records(b"")])


def test_pruning_needs_no_set_up(make_app, monkeypatch):
    monkeypatch.setattr(pruning, "EVERY", SECOND)
    store = store_for(make_app("sqlite"))
    assert_prunes_itself(store)


def test_pruning_does_not_connect_to_a_store_that_nothing_has_used(make_app, monkeypatch, tmp_path):
    monkeypatch.setattr(pruning, "EVERY", SECOND)
    unused, used = (store_for(make_app(f"sqlite:///{tmp_path}/{name}")) for name in ("unused", "used"))
    # By the second round, both have had their turn.
    for _ in range(2):
        assert_prunes_itself(used)
    assert not (tmp_path / "unused").exists()
    assert_prunes_itself(unused)


def test_redis_expires_every_record_by_itself(servers, make_app):
    app = make_app("redis")
    with lock("held", app=app), lock("limited", app=app, interval=600):
        pass
    client = servers["redis"].client(db=int(app.conf.dblock_backend.rpartition("/")[2]))
    assert 0 < client.ttl("dblock::lock:held") <= 61
    assert 500 < client.ttl("dblock::lock:limited") <= 661
