"""A store that works but is crowded is told from one that is down, by the type of the error."""

import contextlib
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from celery_dblock import StoreUnavailable, lock
from celery_dblock.errors import Contended
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.crowding import FileLocked, LostRace, PoolBusy, ServerFull, SlowAnswer
from celery_dblock.stores.store import Store
from tests.contract.test_outages import answers, held
from tests.support.drivers import run_python
from tests.support.processes import wait_for
from tests.support.servers import Redis


def cause_of_failing(app):
    with pytest.raises(Contended) as caught, lock("key", app=app):
        pass
    return type(caught.value.__cause__)


def test_a_busy_pool_is_no_outage(make_app, cleanup):
    app, inside, done = make_app("redis", dblock_timeout=1), [], threading.Event()

    def occupy():
        store_for(app).pool.use(lambda _: inside.append(1) or done.wait(60), (), time.monotonic() + 60, 60)

    cleanup.callback(done.set)
    for _ in range(8):
        threading.Thread(target=occupy).start()
    wait_for(lambda: len(inside) == 8)
    assert cause_of_failing(app) is PoolBusy


def test_losing_every_race_is_no_outage(make_app):
    store = store_for(make_app(dblock_timeout=0.5))
    rival = Store(store.backend, store.settings)

    def overtaken(data, now):
        rival.update("key", lambda *_: (None, {"by": "rival"}, now + 10**9))
        return None, {"by": "me"}, now + 10**9

    with pytest.raises(Contended) as caught:
        store.update("key", overtaken)
    assert type(caught.value.__cause__) is LostRace


@pytest.mark.parametrize("statements", [["BEGIN IMMEDIATE"], ["PRAGMA locking_mode=EXCLUSIVE", "BEGIN EXCLUSIVE"]])
def test_a_locked_sqlite_file_is_no_outage(statements, tmp_path, make_app):
    app = make_app(f"sqlite:///{tmp_path}/db", dblock_timeout=1)
    wait_for(lambda: answers(app))
    store_for(app).pool.close_idle()
    with contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as other:
        for statement in statements:
            other.execute(statement)
        assert cause_of_failing(app) is FileLocked


def test_a_row_that_stays_locked_is_no_outage(servers, make_app):
    app = make_app(url := servers.url("postgresql"), dblock_timeout=4)
    with lock("key", app=app, wait=30):
        pass
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text("SELECT * FROM celery_dblock FOR UPDATE"))
        assert cause_of_failing(app) is SlowAnswer


@pytest.mark.parametrize(
    ("kind", "connect_args"),
    [
        ("postgresql", {"options": "-c lock_timeout=100ms"}),
        ("postgresql", {"options": "-c statement_timeout=300ms"}),
        ("mariadb", {"init_command": "SET max_statement_time=0.3"}),
    ],
)
def test_a_locked_row_is_no_outage_either_if_the_server_ends_the_wait(kind, connect_args, servers, make_app):
    with lock("key", app=make_app(url := servers.url(kind)), wait=30):
        pass
    app = make_app(url, dblock_timeout=3, dblock_backend_options={"connect_args": connect_args})
    wait_for(lambda: answers(app))
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        connection.execute(sa.text("SELECT * FROM celery_dblock FOR UPDATE"))
        assert cause_of_failing(app) is SlowAnswer


def test_a_write_that_was_given_up_and_lands_later_leaves_no_holder(servers, make_app):
    app, patient = make_app(url := servers.url("postgresql"), dblock_timeout=2), make_app(url, dblock_timeout=60)
    with lock("key", app=app, wait=30):
        pass
    waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    engine = sa.create_engine(url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.execute(sa.text("SELECT * FROM celery_dblock FOR UPDATE"))
        cause_of_failing(app)
        # The clean-up reads the record while the write is still waiting.
        time.sleep(0.5)
    with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
        wait_for(lambda: connection.scalar(sa.text(waiting)) == 0)
    wait_for(lambda: held(patient) == [], timeout=30)


_WITHOUT_DESCRIPTORS = """
import resource, sys, pytest
from celery_dblock.errors import Contended
from celery_dblock.stores.connect import store_for
from tests.support.racing import app_on

stores = [store_for(app_on(url, dblock_timeout=1)) for url in sys.argv[1:]]
for store in stores:
    assert any(store.answers() for _ in range(30))
    store.pool.close_idle()
resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
for store in stores:
    with pytest.raises(Contended):
        store.read("key")
"""


def test_a_process_that_can_open_no_more_files_sees_no_outage(servers):
    run_python(_WITHOUT_DESCRIPTORS, *(servers.url(kind) for kind in ("redis", "mariadb", "postgresql")))


@pytest.fixture(params=["redis", "mariadb", "postgresql"])
def one_connection(request, servers, cleanup):
    """The URL of a store that takes a single connection."""
    if request.param == "redis":
        server = cleanup.enter_context(Redis())
        with server.client() as client:
            client.execute_command("CLIENT", "KILL", "TYPE", "normal")
            client.config_set("maxclients", 1)
        return server.new_url()
    server = servers[request.param]
    name = server.new_url().rpartition("/")[2]
    if request.param == "postgresql":
        server.execute(f"CREATE USER {name} PASSWORD 'x' CONNECTION LIMIT 1", f"ALTER DATABASE {name} OWNER TO {name}")
    else:
        server.execute(f"GRANT ALL ON {name}.* TO {name}@'127.0.0.1' IDENTIFIED BY 'x' WITH MAX_USER_CONNECTIONS 1")
    return f"{server.scheme.partition('://')[0]}://{name}:x@127.0.0.1:{server.port}/{name}"


def test_on_a_full_server_a_holder_renews_and_a_newcomer_sees_no_outage(one_connection, make_app):
    holder, newcomer = make_app(one_connection), make_app(one_connection, dblock_timeout=2)
    with lock("key", app=holder, ttl=3, wait=30) as lease:
        assert cause_of_failing(newcomer) is ServerFull
        renewed_at = lease._keeper._renewed_at
        wait_for(lambda: lease._keeper._renewed_at > renewed_at, timeout=20)
    assert held(holder) == []


def test_on_a_full_server_a_renewal_gets_the_next_connection_that_is_returned(one_connection, make_app):
    app, done = make_app(one_connection, dblock_timeout=20), threading.Event()

    def keep_it_in_use():
        while not done.is_set():
            with contextlib.suppress(Exception):
                store_for(app).pool.use(lambda _: time.sleep(0.05), (), time.monotonic() + 60, 60)

    with lock("key", app=app, ttl=6, wait=30) as lease, ThreadPoolExecutor() as threads:
        threads.submit(keep_it_in_use)
        try:
            renewed_at = lease._keeper._renewed_at
            wait_for(lambda: lease._keeper._renewed_at > renewed_at, timeout=20)
        finally:
            done.set()


def test_once_a_server_is_known_to_be_full_each_operation_tries_it_once(cleanup, make_app, monkeypatch):
    server = cleanup.enter_context(Redis())
    cleanup.enter_context(server.client()).config_set("maxclients", 1)
    store, tries = store_for(make_app(server.new_url(), dblock_timeout=3)), []
    connect = store.backend.connect
    monkeypatch.setattr(store.backend, "connect", lambda deadline: tries.append(1) or connect(deadline))
    for _ in range(2):
        tries.clear()
        with pytest.raises(Contended):
            store.read("key")
    assert len(tries) == 1


def test_a_full_redis_is_heard_although_it_hangs_up(cleanup, make_app):
    server = cleanup.enter_context(Redis())
    cleanup.enter_context(server.client()).config_set("maxclients", 1)
    store = store_for(make_app(server.new_url(), dblock_timeout=60))
    for _ in range(30):
        time.sleep(0.005)
        assert store.answers()


def test_a_store_that_refuses_writes_is_unavailable_but_can_still_be_read(cleanup, make_app):
    server = cleanup.enter_context(Redis("--min-replicas-to-write", 1))
    app = make_app(server.new_url(), dblock_timeout=2)
    with pytest.raises(StoreUnavailable, match="replicas") as caught, lock("key", app=app):
        pass
    assert type(caught.value) is StoreUnavailable
    assert answers(app)
