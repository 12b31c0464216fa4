"""What only SQL stores have to get right."""

import os
import time

import pytest
import sqlalchemy as sa

from celery_dblock import LockBusy, StoreUnavailable, lock
from celery_dblock.stores.connect import store_for
from tests.support.racing import app_on, race
from tests.support.servers import SQL_SERVERS


@pytest.mark.parametrize("kind", SQL_SERVERS)
def test_contention_inside_the_users_transaction_leaves_it_untouched(kind, make_app):
    app = make_app(kind)
    engine = sa.create_engine(app.conf.dblock_backend, poolclass=sa.NullPool)
    with engine.begin() as connection:
        connection.execute(sa.text("CREATE TABLE bills (id INTEGER)"))
    with engine.begin() as connection:
        connection.execute(sa.text("INSERT INTO bills VALUES (1)"))
        with lock("key", app=app), pytest.raises(LockBusy), lock("key", app=app):
            pass
        with engine.connect() as other:
            assert other.scalar(sa.text("SELECT COUNT(*) FROM bills")) == 0
    with engine.connect() as connection:
        assert connection.scalar(sa.text("SELECT COUNT(*) FROM bills")) == 1


@pytest.mark.parametrize("kind", [*SQL_SERVERS, "sqlite"])
def test_contenders_in_different_time_zones_agree(kind, servers):
    url = servers.url(kind)

    def contend(number, barrier):
        zone, offset = [("Pacific/Auckland", "+12:00"), ("America/Anchorage", "-09:00"), ("UTC", "+00:00")][number]
        os.environ["TZ"] = zone
        time.tzset()
        session = {"postgresql": {"options": f"-c timezone={zone}"}, "sqlite": {}}
        connect_args = session.get(kind, {"init_command": f"SET time_zone = '{offset}'"})
        app = app_on(url, dblock_backend_options={"connect_args": connect_args}, dblock_timeout=60)
        try:
            with lock("key", app=app, ttl=600):
                barrier.wait()
        except LockBusy as busy:
            barrier.wait()
            return busy.retry_after
        return None

    outcomes = race(3, contend)
    assert outcomes.count(None) == 1
    assert all(540 < left <= 600 for left in outcomes if left)


def test_a_postgresql_that_is_set_to_repeatable_read_raises_no_serialization_error(servers):
    url = servers.url("postgresql")
    name = url.rpartition("/")[2]
    servers["postgresql"].execute(f"ALTER DATABASE {name} SET default_transaction_isolation = 'repeatable read'")
    store = store_for(app_on(url, dblock_timeout=60))

    def add_one(data, now):
        return None, {"count": data.get("count", 0) + 1}, now + 10**9

    race(8, lambda *_: [store.update("key", add_one)[0] for _ in range(30)])
    assert store.read("key")[0] == {"count": 240}


@pytest.mark.parametrize("kind", ["mysql", "mariadb"])
def test_the_stores_statements_are_safe_to_replicate(kind, servers, make_app):
    options = {"connect_args": {"init_command": "SET SESSION binlog_format = 'STATEMENT'"}}
    with lock("key", app=make_app(kind, dblock_backend_options=options)) as lease:
        assert lease._keeper.renew()
    assert "Unsafe statement" not in servers[kind].process.log


def test_the_table_can_be_named_and_left_to_the_users_migrations(make_app):
    app = make_app("sqlite", dblock_table="locks", dblock_create_table=False, dblock_timeout=2)
    with pytest.raises(StoreUnavailable, match="no such table: locks"), lock("key", app=app):
        pass
    with sa.create_engine(app.conf.dblock_backend, poolclass=sa.NullPool).begin() as connection:
        connection.exec_driver_sql(store_for(app).backend.schema())
    with lock("key", app=make_app(app.conf.dblock_backend, dblock_table="locks", dblock_create_table=False)) as lease:
        assert lease.token
