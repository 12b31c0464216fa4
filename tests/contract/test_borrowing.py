"""Without ``dblock_backend``, the store connects the way that Celery's own broker or result backend does."""

import sqlite3
import ssl
import time

import celery
import pytest
import redis
import sqlalchemy as sa

from celery_dblock import ConfigurationError, LockBusy, StoreUnavailable, lock
from celery_dblock.stores.connect import store_for
from tests.support.commands import failure
from tests.support.drivers import assert_locks, borrowing
from tests.support.processes import free_port
from tests.support.servers import PASSWORD, QUOTED, Redis
from tests.support.topologies import TlsRedis

PROVIDER = f"{__name__}.Login"


class Login(redis.CredentialProvider):
    def get_credentials(self):
        return "app", PASSWORD


class BrokenLogin(redis.CredentialProvider):
    def get_credentials(self):
        raise RuntimeError("the vault is sealed")


@pytest.fixture(scope="module")
def secured():
    with Redis("--requirepass", "another", "--user", "app", "on", f">{PASSWORD}", "~*", "&*", "+@all") as server:
        yield f"127.0.0.1:{server.port}"


@pytest.fixture(scope="module")
def tls():
    with TlsRedis() as server:
        yield server


def assert_shares_locks(app, explicit):
    with lock("shared", app=app), pytest.raises(LockBusy), lock("shared", app=explicit):
        pass


def test_a_credential_provider_takes_the_place_of_the_username_and_password(secured):
    assert_locks(borrowing(broker_url=f"redis://app@{secured}/0?credential_provider={PROVIDER}"))
    assert_locks(borrowing(broker_url=f"redis://{secured}/0?credential_provider={PROVIDER}", broker_password="old"))
    settings = {"redis_username": "app", "redis_backend_credential_provider": Login()}
    assert_locks(borrowing(broker_url="amqp://", result_backend=f"redis://{secured}/0", **settings))


def test_a_credential_provider_that_cannot_be_loaded_is_named(secured):
    app = borrowing(broker_url=f"redis://{secured}/0?credential_provider=missing.Login")
    with pytest.raises(ConfigurationError, match=r"credential_provider .*No module named 'missing'"):
        store_for(app)


def test_a_credential_provider_that_fails_is_an_outage(secured):
    app = borrowing(broker_url=f"redis://{secured}/0?credential_provider={__name__}.BrokenLogin", dblock_timeout=1)
    with pytest.raises(StoreUnavailable, match="the vault is sealed"):
        store_for(app).read("key")


@pytest.mark.parametrize("query", ["connect_timeout=5", "heartbeat=10", "login_method=PLAIN", "insist=1"])
def test_a_brokers_url_may_have_kombus_own_parameters(query, servers, make_app):
    url = servers.url("redis")
    assert_shares_locks(borrowing(broker_url=f"{url}?{query}"), make_app(url))


def test_a_bare_rediss_broker_is_not_verified_unless_the_stores_own_settings_ask(tls, make_app):
    url = tls.new_url().replace("redis", "rediss")
    assert_locks(borrowing(broker_url=url))
    verifying = [
        make_app(url),
        borrowing(broker_url=url, dblock_backend_options={"ssl_ca_path": str(tls.folder)}),
        borrowing(broker_url=f"{url}?ssl_check_hostname=true"),
        borrowing(broker_url=url, broker_use_ssl={"ssl_check_hostname": True}),
    ]
    for app in verifying:
        with pytest.raises(redis.ConnectionError, match="certificate verify failed"):
            store_for(app).backend.connect(deadline=time.monotonic() + 60)


def test_the_urls_parameters_win_over_celerys_settings(tls, secured):
    url, strict = tls.new_url().replace("redis", "rediss"), {"ssl_cert_reqs": ssl.CERT_REQUIRED}
    lax = f"{url}?ssl_cert_reqs=none&ssl_check_hostname=false"
    assert_locks(borrowing(broker_url=lax, broker_use_ssl=strict | {"ssl_ca_certs": "/missing"}))
    assert_locks(borrowing(broker_url="amqp://", result_backend=lax, redis_backend_use_ssl=strict))
    url = f"redis://{secured}/0?username=app&password={QUOTED}"
    assert_locks(borrowing(broker_url="amqp://", result_backend=url, redis_password="old"))


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({"broker_url": "redis://:secret@broker/1", "broker_port": 7000}, "redis://:***@broker:7000/1"),
        ({"broker_url": "redis://broker:7001/1", "broker_port": 7000}, "redis://broker:7001/1"),
        ({"broker_url": "redis://[::1]", "broker_port": 7000}, "redis://[::1]:7000"),
        ({"broker_url": "redis+socket:///run/redis", "broker_port": 7000}, "redis+socket:///run/redis"),
        ({"result_backend": "redis://results/2", "redis_port": 7000}, "redis://results:7000/2"),
        ({"result_backend": "redis:///2", "redis_host": "results"}, "redis://results/2"),
        ({"result_backend": "redis", "redis_host": "results", "redis_db": 2}, "redis://results:6379/2"),
        ({"result_backend": "database", "database_url": "mysql://results/app"}, "mysql://results/app"),
        # The locks stay where they are when one of these settings appears, or two releases would not share them.
        ({"broker_url": "redis://broker", "broker_vhost": "3"}, "redis://broker"),
        (
            {
                "broker_url": "filesystem://",
                "broker_transport_options": {"data_folder_out": "/srv/out"},
                "result_backend": "redis",
            },
            "sqlite:////srv/celery-dblock.sqlite",
        ),
    ],
)
def test_celerys_settings_complete_the_address(settings, label):
    assert store_for(borrowing(**{"broker_url": "amqp://", **settings})).backend.label == label


def test_a_broker_on_a_socket_has_only_the_login_in_its_url(cleanup):
    server = cleanup.enter_context(Redis("--unixsocket", "socket"))
    assert_locks(borrowing(broker_url=f"redis+socket://{server.folder}/socket", broker_password="unused"))


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="database_engine_callback is new in Celery 5.7")
def test_the_result_backends_engine_callback_can_log_in(servers):
    url = servers.url("postgresql")

    def log_in(engine):
        sa.event.listen(engine, "do_connect", lambda _, __, ___, arguments: arguments.update(user="postgres"))

    results = "db+" + url.replace("postgres@", "nobody@")
    assert_locks(borrowing(broker_url="amqp://", result_backend=results, database_engine_callback=log_in))


def test_the_result_backends_isolation_level_leaves_no_lock_uncommitted(servers, make_app):
    url, options = servers.url("postgresql"), {"execution_options": {"isolation_level": "REPEATABLE READ"}}
    app = borrowing(broker_url="amqp://", result_backend=f"db+{url}", database_engine_options=options)
    assert_shares_locks(app, make_app(url))


def test_a_sql_broker_connects_through_its_creator(tmp_path, make_app):
    def creator():
        return sqlite3.connect(tmp_path / "real", check_same_thread=False)

    options = {"creator": creator, "queue_tablename": "queues", "max_retries": 3, "pool_size": 2}
    app = borrowing(broker_url=f"sqla+sqlite:///{tmp_path}/missing/db", broker_transport_options=options)
    assert_shares_locks(app, make_app(f"sqlite:///{tmp_path}/real"))


def test_a_broker_that_lists_several_databases_is_refused():
    urls = [f"sqla+mysql://127.0.0.1:{free_port()}/app" for _ in range(2)]
    assert "set dblock_backend to one of them" in failure(borrowing(broker_url=urls), "check")
