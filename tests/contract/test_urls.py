"""Every form of URL against a real server."""

import importlib.util
import ssl
from urllib.parse import quote

import pytest

from celery_dblock import ConfigurationError, LockBusy, StoreUnavailable, lock
from celery_dblock.control.locks import Locks
from celery_dblock.stores.connect import store_for
from tests.support.drivers import assert_locks, borrowing
from tests.support.processes import free_port, wait_for
from tests.support.racing import app_on, race
from tests.support.servers import PASSWORD, QUOTED, MissingServer, Redis
from tests.support.topologies import PgBouncer, Sentinel, TlsRedis, redis_cluster


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("mysql", "mysql"),
        ("mysql", "db+mysql+pymysql"),
        ("mariadb", "mariadb"),
        ("mariadb", "sqla+mysql"),
        ("mariadb", "mysql+mysqldb"),
        ("postgresql", "postgres"),
        ("postgresql", "db+postgresql"),
        ("postgresql", "postgresql+psycopg2"),
        ("postgresql", "postgresql+pg8000"),
        ("sqlite", "db+sqlite"),
        ("valkey", "valkey"),
    ],
)
def test_a_lock_can_be_taken_with_each_scheme_and_driver(kind, scheme, servers, make_app):
    if "mysqldb" in scheme and not importlib.util.find_spec("MySQLdb"):
        raise MissingServer("mysqlclient is not installed: apt install libmariadb-dev pkg-config, and tox -r")
    assert_locks(make_app(f"{scheme}://{servers.url(kind).partition('://')[2]}"))


@pytest.mark.parametrize("kind", ["mysql", "mariadb", "postgresql"])
def test_a_sql_password_may_have_special_characters(kind, servers, make_app):
    server, password = servers[kind], PASSWORD.replace("é", "e")
    database = server.new_url().rpartition("/")[2]
    spelled = password.replace(":", "\\:")
    if kind == "postgresql":
        server.execute(f"CREATE USER {database} SUPERUSER PASSWORD '{spelled}'")
    else:
        user = f"{database}@'127.0.0.1'"
        server.execute(f"CREATE USER {user} IDENTIFIED BY '{spelled}'", f"GRANT ALL ON {database}.* TO {user}")
    scheme = server.scheme.partition("://")[0]
    assert_locks(make_app(f"{scheme}://{database}:{quote(password, safe='')}@127.0.0.1:{server.port}/{database}"))


def test_locks_work_through_pgbouncer_in_transaction_mode(servers, cleanup):
    bouncer = cleanup.enter_context(PgBouncer(servers["postgresql"]))
    app = app_on(
        servers.url("postgresql").replace(str(servers["postgresql"].port), str(bouncer.port)), dblock_timeout=60
    )

    def use(*_):
        tokens = []
        for _ in range(20):
            with lock("key", app=app, wait=120) as lease:
                tokens.append(lease.token)
        return tokens

    assert len({token for tokens in race(4, use) for token in tokens}) == 80
    assert "prepared statement" not in servers["postgresql"].process.log


def test_a_unix_socket_url_keeps_its_password_and_database(cleanup, make_app):
    server = cleanup.enter_context(Redis("--unixsocket", "socket", "--requirepass", PASSWORD))
    assert_locks(make_app(f"redis+socket://:{QUOTED}@{server.folder}/socket?virtual_host=3"))
    assert server.client(db=3, password=PASSWORD).keys() == [b"dblock::lock:key"]


def test_tls_trusts_a_private_ca_that_is_named_or_inherited_and_no_other(cleanup, make_app):
    server = cleanup.enter_context(TlsRedis("--requirepass", PASSWORD))
    url, tls = (
        f"rediss://:{QUOTED}@127.0.0.1:{server.port}/0",
        {"ssl_ca_certs": server.ca, "ssl_cert_reqs": ssl.CERT_REQUIRED},
    )
    assert_locks(make_app(f"{url}?ssl_cert_reqs=CERT_REQUIRED&ssl_ca_certs={quote(server.ca)}"))
    assert_locks(make_app(url, dblock_backend_options=tls))
    assert_locks(borrowing(broker_url=url.replace("rediss", "redis"), broker_use_ssl=tls))
    assert_locks(borrowing(broker_url="amqp://", result_backend=url, redis_backend_use_ssl=tls))
    with pytest.raises(StoreUnavailable, match="certificate"):
        store_for(make_app(url)).read("key")


def test_a_borrowed_store_keeps_the_brokers_key_prefix(servers):
    url = servers.url("redis")
    assert_locks(
        borrowing(broker_url=url, broker_transport_options={"global_keyprefix": "[app]*", "fanout_prefix": True})
    )
    assert servers["redis"].client(db=int(url.rpartition("/")[2])).keys() == [b"[app]*dblock::lock:key"]


def test_a_lease_outlives_a_sentinel_failover(cleanup):
    secured = ("--requirepass", PASSWORD, "--masterauth", PASSWORD, "--repl-diskless-sync-delay", 0)
    master = cleanup.enter_context(Redis(*secured))
    replica = cleanup.enter_context(Redis(*secured, "--replicaof", "127.0.0.1", master.port))
    wait_for(lambda: replica.client(password=PASSWORD).info()["master_link_status"] == "up")
    sentinel = cleanup.enter_context(Sentinel(master, PASSWORD))
    wait_for(
        lambda: [known for known in sentinel.client().sentinel_slaves("main") if known["master-link-status"] == "ok"]
    )
    url = ";".join(f"sentinel://:{QUOTED}@127.0.0.1:{port}/1" for port in (free_port(), sentinel.port))
    app = borrowing(broker_url=url, broker_transport_options={"master_name": "main"})
    assert_locks(app)
    with lock("kept", app=app, ttl=600) as lease:
        wait_for(lambda: replica.client(db=1, password=PASSWORD).exists("dblock::lock:kept"))
        master.process.kill()
        wait_for(lease._keeper.renew, timeout=120)
        with pytest.raises(LockBusy), lock("kept", app=app):
            pass
    assert_locks(app)


def test_a_cluster_spreads_locks_over_its_nodes_and_lists_them_all(cleanup, make_app):
    nodes = cleanup.enter_context(redis_cluster())
    app = make_app(f"redis+cluster://127.0.0.1:{nodes[0].port}", dblock_timeout=30)
    assert_locks(app)
    for number in range(30):
        with lock(f"spread {number}", app=app, interval=600):
            pass
    assert all(node.client().dbsize() for node in nodes)
    assert len(list(Locks(app).list())) == 30
    assert store_for(app).retrying(lambda connection: connection.warnings()) == []


@pytest.mark.parametrize(
    "url",
    [
        "redis://:hunter2/x@127.0.0.1:PORT",
        "redis://:x#hunter2@127.0.0.1:PORT",
        "redis://127.0.0.1:PORT/zero?password=hunter2",
        "mysql://app:x@hunter2@127.0.0.1:PORT/db",
        "postgres://app:hunter2@127.0.0.1:port/db",
        "mysql://127.0.0.1:port/db?ssl-key-password=hunter2",
        "mongodb://app:hunter2@127.0.0.1:PORT",
        "app:hunter2@127.0.0.1",
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url, make_app):
    with pytest.raises(ConfigurationError) as caught:
        store_for(make_app(dblock_backend=url.replace("PORT", str(free_port()))))
    assert "hunter2" not in str(caught.value)
    assert caught.value.__suppress_context__ or not caught.value.__context__
