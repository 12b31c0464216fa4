"""Each driver and URL parameter either works and keeps to the deadline, or gets a message that names the cause."""

import contextlib
import os
import time
import traceback

import pymysql
import pytest
import sqlalchemy as sa

from celery_dblock import ConfigurationError, StoreUnavailable
from celery_dblock.stores.connect import log_store, store_for
from tests.support.commands import failure, run
from tests.support.drivers import assert_locks, run_python, url_with_driver
from tests.support.processes import free_port, wait_for
from tests.support.project import ROOT
from tests.support.servers import PASSWORD, QUOTED, MissingServer, Redis
from tests.support.topologies import Sentinel, TlsRedis, redis_cluster

enforces_tls = pytest.mark.skipif(pymysql.VERSION < (1, 2), reason="PyMySQL can insist on TLS from 1.2 on")
mysql_drivers = pytest.mark.parametrize("driver", [pytest.param("pymysql", marks=enforces_tls), "mysqldb"])


@pytest.fixture(scope="module")
def cluster():
    with redis_cluster() as nodes:
        yield nodes


def connect(app):
    """Try once, and raise the driver's own error."""
    store_for(app).backend.connect(deadline=time.monotonic() + 60).close()


def uses_tls(app):
    statement = sa.text("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
    [(_, cipher)], _ = store_for(app).retrying(lambda link: link._session.execute(statement, {}, link.deadline))
    return bool(cipher)


@mysql_drivers
def test_a_mysql_url_works_as_hosting_providers_spell_it(driver, servers, make_app):
    url = url_with_driver(servers, f"mysql+{driver}")
    assert_locks(make_app(f"{url}?reconnect=true", dblock_timeout=60))
    connect(make_app(f"{url}?ssl-mode=PREFERRED"))
    for query in ("ssl-mode=REQUIRED", "ssl_mode=REQUIRED", "sslMode=required"):
        assert uses_tls(make_app(f"{url}?{query}", dblock_timeout=60))


@enforces_tls
def test_ssl_mode_verifies_as_much_as_it_says(servers, make_app):
    url, ca = servers.url("mysql"), str(servers["mysql"].folder / "data/ca.pem")
    assert not uses_tls(make_app(f"{url}?ssl-mode=DISABLED", dblock_timeout=60))
    connect(make_app(f"{url}?ssl-mode=VERIFY_CA&ssl-ca={ca}"))
    in_options = {"dblock_backend_options": {"connect_args": {"ssl_ca": ca}}}
    connect(make_app(f"{url}?ssl-mode=VERIFY_CA", **in_options))
    # The server has made its own CA, and its certificate names no host.
    for mode, settings in [("VERIFY_CA", {}), ("VERIFY_IDENTITY", {}), ("VERIFY_IDENTITY", in_options)]:
        with pytest.raises(sa.exc.OperationalError, match="certificate verify failed"):
            connect(make_app(f"{url}?ssl-mode={mode}", **settings))


@pytest.mark.oldest
@pytest.mark.parametrize("driver", ["pymysql", "mysqldb"])
@pytest.mark.parametrize("mode", ["REQUIRED", "VERIFY_IDENTITY"])
def test_a_server_without_tls_is_refused_when_ssl_mode_requires_it(driver, mode, servers, make_app):
    url = url_with_driver(servers, f"mariadb+{driver}")
    with pytest.raises((sa.exc.OperationalError, ConfigurationError), match=r"SSL is required|upgrade PyMySQL|no TLS"):
        connect(make_app(f"{url}?ssl-mode={mode}"))


@pytest.mark.parametrize(
    ("place", "query", "named"),
    [
        ("mariadb", "useSSL=true", "useSSL"),
        ("mariadb", "ssl=true", "ssl"),
        ("mariadb", "charset=klingon", "charset"),
        ("mariadb", "read_timeout=soon", "read_timeout"),
        ("mariadb", "ssl-mode=maybe", "VERIFY_IDENTITY"),
        ("mariadb", "ssl-mode=REQUIRED&ssl-mode=DISABLED", "VERIFY_IDENTITY"),
        pytest.param("mariadb", "ssl-mode=REQUIRED&ssl_disabled=1", "ssl_disabled", marks=enforces_tls),
        pytest.param("mariadb", "ssl-mode=VERIFY_CA&ssl-ca=/missing", "ssl_ca", marks=enforces_tls),
        ("mariadb+mysqldb", "sslaccept=strict", "sslaccept"),
        ("postgresql", "pgbouncer=true", "pgbouncer"),
        ("postgresql+psycopg2", "schema=public", "schema"),
        ("postgresql+pg8000", "sslmode=require", "sslmode"),
        ("sqlite", "timeout=soon", "timeout"),
        ("redis", "colour=red", "colour"),
    ],
)
def test_a_parameter_that_the_driver_cannot_take_is_named(place, query, named, servers, make_app):
    url = url_with_driver(servers, place).replace("@", f":{QUOTED.replace('%C3%A9', '')}@")
    app = make_app(f"{url}?{query}", dblock_timeout=60)
    with pytest.raises(ConfigurationError, match=named) as caught:
        store_for(app).read("key")
    assert named in (output := failure(app, "check"))
    assert "hunter2" not in output + "".join(traceback.format_exception(caught.value))


def test_a_driver_that_hides_its_socket_keeps_to_the_deadline(servers, proxy, make_app):
    link = proxy(url_with_driver(servers, "postgresql+pg8000"))
    # With no timeout of its own, the driver would wait for ever.
    app = make_app(link.url, dblock_timeout=1, dblock_backend_options={"connect_args": {"timeout": None}})

    def answers():
        with contextlib.suppress(StoreUnavailable):
            return store_for(app).read("key")

    for fault in (lambda: setattr(link, "mode", "silent"), link.break_link):
        wait_for(answers)
        fault()
        assert not answers()
        link.mend()
    wait_for(answers)


_CONNECT_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import re, socket, sys, time
import gevent, gevent.threadpool, pytest
from celery_dblock.stores.connect import store_for
from tests.support.racing import app_on

def check(url):
    store = store_for(app_on(url, dblock_timeout=3600))
    assert store.read("key")[0] == {}
    store.pool.close_idle()
    # This peer never answers. The driver would wait for an hour, and only a greenlet of this thread can accept.
    with socket.create_server(("127.0.0.1", 0)) as peer:
        silent = re.sub(r":\\d+/.*", f":{peer.getsockname()[1]}/1", url)
        backend = store_for(app_on(silent, dblock_timeout=3600)).backend
        waiting = gevent.spawn(pytest.raises, Exception, backend.connect, time.monotonic() + 3600)
        peer.accept()[0].close()
        with pytest.raises(TimeoutError):
            backend.connect(time.monotonic() + 0.1)
    waiting.get()

for url in sys.argv[1:]:
    check(url)
    gevent.threadpool.ThreadPool(1).apply(check, [url])
"""


def test_under_gevent_connecting_keeps_to_the_deadline_and_lets_other_greenlets_run(servers):
    places = ["postgresql+psycopg2", "mariadb+mysqldb", "postgresql", "postgresql+pg8000", "mariadb", "redis"]
    run_python(_CONNECT_UNDER_GEVENT, *(url_with_driver(servers, place) for place in places))


_GIVE_UP_UNDER_GEVENT = """
from gevent import monkey; monkey.patch_all()
import gc, re, socket, sys
import psutil
from celery_dblock.stores.connect import store_for
from tests.support.processes import wait_for
from tests.support.racing import app_on

def sockets_to(port):
    gc.collect()
    return [each for each in psutil.Process().net_connections() if each.raddr and each.raddr.port == port]

for url in sys.argv[1:]:
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        store = store_for(app_on(re.sub(r":\\d+/.*", f":{port}/1", url), dblock_timeout=0.3))
        assert not any(store.answers() for _ in range(3))
        wait_for(lambda: not sockets_to(port), f"the sockets of {url} to close", timeout=20)
"""


def test_under_gevent_a_connect_that_is_given_up_leaves_no_socket_behind(servers):
    places = ["postgresql", "postgresql+pg8000", "mariadb", "redis"]
    run_python(_GIVE_UP_UNDER_GEVENT, *(url_with_driver(servers, place) for place in places))


_LOCK_WITH_OLD_REDIS = """
import sys, redis
from tests.support.drivers import assert_locks
from tests.support.racing import app_on

assert redis.VERSION < (5,)
for url in sys.argv[1:]:
    assert_locks(app_on(url, dblock_timeout=60))
"""


@pytest.mark.oldest
def test_a_redis_store_works_with_the_redis_py_that_celery_still_allows(cluster, cleanup):
    if not (folder := os.environ.get("OLD_REDIS_PY")):
        raise MissingServer("redis-py 4.6 is not installed: run tox, or name a folder that has it in OLD_REDIS_PY")
    server = cleanup.enter_context(Redis("--requirepass", PASSWORD, "--unixsocket", "socket"))
    sentinel, tls = cleanup.enter_context(Sentinel(server, PASSWORD)), cleanup.enter_context(TlsRedis())
    urls = [
        f"redis://:{QUOTED}@127.0.0.1:{server.port}/1",
        f"sentinel://:{QUOTED}@127.0.0.1:{sentinel.port}/3?master_name=main",
        f"rediss://127.0.0.1:{tls.port}?ssl_ca_certs={tls.ca}",
        f"redis+cluster://127.0.0.1:{cluster[0].port}",
        f"redis+socket://:{QUOTED}@{server.folder}/socket?virtual_host=2",
    ]
    run_python(_LOCK_WITH_OLD_REDIS, *urls, first_on_path=folder)


RIGHTS = ["eval", "evalsha", "get", "set", "time", "scan", "mget"]
CLUSTER_RIGHTS = [*RIGHTS, "cluster|slots", "command"]


def url_with_rights(nodes, rights):
    user = f"user{os.urandom(4).hex()}"
    for node in nodes:
        allowed = (f"+{right}" for right in rights)
        node.client().execute_command("ACL", "SETUSER", user, "on", f">{PASSWORD}", "~dblock:*", *allowed)
    return f"{'redis+cluster' if len(nodes) > 1 else 'redis'}://{user}:{QUOTED}@127.0.0.1:{nodes[0].port}"


def until_patient(condition):
    """The store tries until its timeout. On a busy machine, a short one can pass before the server has refused."""
    assert any(condition(timeout) for timeout in (0.3, 1, 3, 3, 10, 30))


def assert_remedy(make_app, url, remedy):
    until_patient(
        lambda timeout: remedy in run(make_app(url, dblock_timeout=timeout), "check").stderr.partition("Remedy")[2]
    )


def test_the_documented_rights_are_enough_on_a_cluster(cluster, make_app):
    documented = (ROOT / "docs/stores.md").read_text().partition("## Rights")[2]
    assert [right for right in CLUSTER_RIGHTS if f"`{right.upper().replace('|', ' ')}`" not in documented] == []
    app = make_app(url_with_rights(cluster, CLUSTER_RIGHTS), dblock_timeout=60)
    assert_locks(app)
    assert "works" in run(app, "check").stdout


@pytest.mark.parametrize("missing", CLUSTER_RIGHTS)
def test_check_names_the_remedy_for_each_missing_right_on_a_cluster(missing, cluster, make_app):
    # The first check leaves the script in Redis's cache, where it can hide that EVAL is missing.
    run(make_app(url_with_rights(cluster, CLUSTER_RIGHTS), dblock_timeout=60), "check")
    url = url_with_rights(cluster, [right for right in CLUSTER_RIGHTS if right != missing])
    assert_remedy(make_app, url, "grant the Redis user")


def test_the_log_has_the_same_remedy_as_check(cluster, make_app, caplog):
    url = url_with_rights(cluster, RIGHTS)
    until_patient(lambda timeout: log_store(store_for(make_app(url, dblock_timeout=timeout))) or "grant" in caplog.text)
    assert "CLUSTER SLOTS" in caplog.text
    assert "hunter2" not in caplog.text


def test_check_names_the_remedy_for_other_mistakes_in_a_redis_url(cluster, servers, make_app):
    server = f"127.0.0.1:{servers['redis'].port}"
    remedies = {
        f"redis+cluster://{server}": "is not a cluster",
        f"redis://127.0.0.1:{cluster[0].port}": "is part of a cluster",
        f"redis://{server}/5000": "correct its name or number",
        f"rediss://{server}?ssl_ca_certs=/missing": "correct the path",
        f"sentinel://127.0.0.1:{free_port()}?master_name=main": "master_name",
    }
    for url, remedy in remedies.items():
        assert_remedy(make_app, url, remedy)
