"""A store that is slow, silent, cut off or restarted."""

import contextlib
import logging
import sqlite3
import time

import pytest
import sqlalchemy as sa

from celery_dblock import LeaseLost, LockBusy, StoreUnavailable, lock
from celery_dblock.control.locks import Locks
from celery_dblock.locks import acquisition, reservation
from celery_dblock.locks.records import change_later
from celery_dblock.policy import inspection
from celery_dblock.policy.model import Attempt, Limits
from celery_dblock.stores import pruning
from celery_dblock.stores.connect import store_for
from celery_dblock.util.threads import Timer, heartbeat
from celery_dblock.util.units import SECOND
from tests.support.processes import free_port, wait_for
from tests.support.proxy import WRITE

SERVERS = ["redis", "mysql", "mariadb", "postgresql"]
on_servers = pytest.mark.parametrize("kind", SERVERS)


@pytest.fixture
def linked(servers, make_app, proxy):
    """A proxy, an app behind it that has connected, and an app with a link of its own."""

    def make(kind, **settings):
        url = servers.url(kind)
        link = proxy(url)
        # In the clear, so that the proxy can tell a write.
        options = {"mysql": {"connect_args": {"ssl_disabled": True}}}.get(kind, {})
        behind, direct = make_app(link.url, dblock_backend_options=options, **settings), make_app(url)
        store_for(direct).read("key")
        wait_for(lambda: answers(behind))
        return link, behind, direct

    return make


def answers(app):
    try:
        return store_for(app).read("key")
    except StoreUnavailable:
        return None


def held(app):
    return [status.key for status in Locks(app).list() if status.holders]


@on_servers
@pytest.mark.parametrize("connected", [True, False])
def test_no_operation_hangs_on_a_silent_peer(kind, connected, linked):
    link, app, _ = linked(kind, dblock_timeout=1)
    if not connected:
        store_for(app).pool.close_idle()
    link.mode = "silent"
    with pytest.raises(StoreUnavailable, match="unavailable"):
        store_for(app).read("key")
    link.mend()
    assert wait_for(lambda: answers(app))


@on_servers
def test_an_acquire_whose_reply_is_lost_holds_the_lock_once(kind, linked):
    link, app, direct = linked(kind, dblock_timeout=30)
    link.lose_reply_to = WRITE
    with lock("key", app=app, rate="2/h"):
        assert link.lose_reply_to is None
        assert held(direct) == ["key"]
    with lock("key", app=direct, rate="2/h") as second:
        assert second.token


@on_servers
def test_a_release_that_failed_is_repeated_in_the_background(kind, linked):
    link, app, direct = linked(kind, dblock_timeout=2)
    with lock("key", app=app, ttl=3600, wait=30):
        link.break_link()
    assert held(direct) == ["key"]
    link.mend()
    wait_for(lambda: not held(direct))


@on_servers
def test_a_holder_that_is_cut_off_until_another_takes_over_learns_of_it(kind, linked, heard):
    link, app, direct = linked(kind)
    losses = heard("lock_lost")
    with lock("key", app=app, ttl=1) as first:
        link.break_link()
        with lock("key", app=direct, wait=30) as second:
            assert second.token > first.token
            assert first.lost
        link.mend()
        wait_for(lambda: losses)
        with pytest.raises(LeaseLost):
            first.check()
    assert [loss["token"] for loss in losses] == [first.token]


@on_servers
def test_a_lease_that_lapsed_while_nobody_took_it_is_renewed(kind, linked, heard):
    link, app, direct = linked(kind)
    losses = heard("lock_lost")
    with lock("key", app=app, ttl=3) as lease:
        link.break_link()
        wait_for(lambda: not held(direct))
        link.mend()
        wait_for(lambda: not lease.lost)
        with pytest.raises(LockBusy), lock("key", app=direct):
            pass
    assert losses == []


def test_one_stuck_renewal_costs_no_other_lease(linked):
    link, app, direct = linked("redis", dblock_timeout=60)
    with lock("slow", app=app, ttl=600) as slow, lock("quick", app=app, ttl=3) as quick:
        # This renewal is given half a minute, which is ten of the other's leases.
        link.stall_at = b"lock:slow"
        heartbeat.schedule(slow._keeper._on_heartbeat, 0)
        wait_for(lambda: link.stall_at is None)
        until = time.monotonic() + 4
        while time.monotonic() < until:
            assert sorted(held(direct)) == ["quick", "slow"]
            time.sleep(0.1)
        assert not quick.lost
    # Let the stuck renewal end while the store can still be reached.
    link.cut()
    wait_for(lambda: not heartbeat._busy, "the stuck renewal to end")


def test_failed_releases_that_pile_up_cost_no_lease_and_few_connections(servers, make_app):
    url = servers.url("postgresql")
    app, patient = make_app(url), store_for(make_app(url, dblock_timeout=60))
    with lock("stuck", app=app, interval=600):
        pass
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text("SELECT * FROM celery_dblock FOR UPDATE"))
        with lock("quick", app=app, ttl=3):
            waits = [change_later(patient, "stuck", inspection.clear, True) for _ in range(40)]
            until = time.monotonic() + 5
            while time.monotonic() < until:
                assert held(app) == ["quick"]
                time.sleep(0.1)
        waiting = "datname = current_database() AND wait_event_type = 'Lock'"
        assert connection.scalar(sa.text(f"SELECT count(*) FROM pg_stat_activity WHERE {waiting}")) <= 2
    for wait in waits:
        assert wait.wait(120)


def test_a_call_that_never_got_a_connection_leaves_nothing_to_tidy(make_app, monkeypatch):
    app, tidied = make_app(f"redis://127.0.0.1:{free_port()}", dblock_timeout=0.1), []
    monkeypatch.setattr(reservation, "change_later", lambda *arguments: tidied.append(arguments))
    answer = acquisition.acquire(store_for(app), "key", Attempt(Limits(), "drop", "call"), None)
    assert isinstance(answer, StoreUnavailable)
    assert tidied == []


def test_an_acquire_that_was_written_but_given_up_is_released_in_the_background(linked, monkeypatch):
    # The only write that gets through must succeed, however late a busy machine makes it.
    monkeypatch.setattr("celery_dblock.stores.store.CLOCK_ERROR", 10 * SECOND)
    link, app, direct = linked("postgresql", dblock_timeout=5)
    link.lose_reply_to, link.mode = WRITE, "refuse"
    with pytest.raises(StoreUnavailable), lock("key", app=app, ttl=3600):
        pass
    assert held(direct) == ["key"]
    link.mend()
    wait_for(lambda: not held(direct))


def test_sqlite_gives_up_on_a_locked_file_whatever_its_own_timeout(tmp_path, make_app):
    a_day = {"connect_args": {"timeout": 86400}}
    app = make_app(f"sqlite:///{tmp_path}/db", dblock_timeout=1, dblock_backend_options=a_day)
    wait_for(lambda: answers(app))
    with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable), lock("key", app=app):
            pass


def test_a_store_that_comes_back_empty_is_told_of_live_leases(servers, make_app):
    app = make_app("redis")
    with lock("key", app=app, ttl=3) as lease:
        servers["redis"].client(db=int(app.conf.dblock_backend.rpartition("/")[2])).flushdb()
        wait_for(lambda: held(app))
        assert not lease.lost


def test_a_lasting_outage_is_logged_once_and_so_is_its_end(linked, caplog, heard):
    link, app, _ = linked("redis", dblock_timeout=1)
    caplog.clear()
    caplog.set_level(logging.INFO, "celery_dblock")
    failures = heard("store_failed")
    link.break_link()
    assert [answers(app) for _ in range(3)] == [None] * 3
    link.mend()
    wait_for(lambda: answers(app))
    label = store_for(app).backend.label
    assert [record.action for record in caplog.records if vars(record).get("store") == label] == [
        "store_failed",
        "store_recovered",
    ]
    assert len([failure for failure in failures if failure["store"] == label]) >= 3


@pytest.mark.parametrize("mode", ["refuse", "silent"])
def test_once_a_store_is_known_to_be_down_calls_leave_it_to_the_probe(mode, linked, heard):
    link, app, _ = linked("redis", dblock_timeout=1)
    store, tried, recoveries = store_for(app), [], heard("store_recovered")
    link.cut()
    link.mode = mode
    wait_for(lambda: not answers(app) and store._retrier.outage.cause)
    connect = store.backend.connect
    store.backend.connect = lambda deadline: tried.append(Timer.is_running_a_job()) or connect(deadline)
    assert [answers(app) for _ in range(5)] == [None] * 5
    assert wait_for(lambda: tried) and all(tried)
    link.mend()
    wait_for(lambda: recoveries, "the probe to notice by itself")
    assert answers(app)


def test_pruning_says_nothing_of_a_store_that_has_gone_away(linked, monkeypatch, heard):
    monkeypatch.setattr(pruning, "EVERY", SECOND // 10)
    link, app, _ = linked("postgresql", dblock_timeout=1)
    backend, tried = store_for(app).backend, []
    connect = backend.connect
    backend.connect = lambda deadline: tried.append(deadline) or connect(deadline)
    # A round that was under way may still report its failure.
    link.break_link()
    wait_for(lambda: len(set(tried)) > 2)
    failures = heard("store_failed")
    wait_for(lambda: len(set(tried)) > 6)
    assert failures == []
