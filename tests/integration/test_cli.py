"""``celery dblock`` on real stores, and as a real command."""

import signal
import subprocess
import sys
import tracemalloc
from datetime import datetime, timedelta

import pytest

from celery_dblock import lock
from celery_dblock.control.locks import Locks
from celery_dblock.stores.connect import store_for
from tests.support.commands import failure, run, run_json
from tests.support.processes import free_port
from tests.support.project import job
from tests.support.servers import REAL_STORES, Redis


@pytest.mark.oldest
@pytest.mark.parametrize("kind", ["redis", "sqlite"])
def test_list_shows_the_locks_in_force(kind, make_app):
    app = make_app(kind)
    assert (run_json(app, "list"), run(app, "list").stdout) == ([], "No lock is in force.\n")
    with lock("over", app=app), lock("bill:1", app=app, interval=600):
        pass
    with lock("bill:2", app=app, ttl=100), lock("other", app=app):
        limited, held = run_json(app, "list", "bill")
        assert [line.split()[0] for line in run(app, "list").stdout.splitlines()] == [
            "Key",
            "bill:1",
            "bill:2",
            "other",
        ]
    assert (limited["holders"], held["key"], held["next_start"]) == ([], "bill:2", None)
    assert limited["next_start"].endswith("+00:00")
    [holder] = held["holders"]
    assert list(holder) == ["task_id", "host", "pid", "since", "expires"]
    assert datetime.fromisoformat(holder["expires"]) - datetime.fromisoformat(holder["since"]) == timedelta(seconds=100)


def test_listing_needs_no_more_memory_for_more_keys(make_app):
    app, peaks = make_app("redis"), []
    for count in (1000, 5000):
        for number in range(count):
            with lock(f"{count} {number}", app=app, interval=600):
                pass
        tracemalloc.start()
        assert sum(1 for _ in Locks(app).list()) >= count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0]


@pytest.mark.parametrize("kind", REAL_STORES)
def test_check_passes_prune_runs_and_the_schema_serves(kind, servers, make_app):
    app = make_app(kind, dblock_create_table=False)
    if kind == "redis":
        assert "needs no schema" in failure(app, "schema")
    else:
        assert "run the DDL of `dblock schema`" in failure(
            make_app(app.conf.dblock_backend, dblock_create_table=False, dblock_timeout=3), "check"
        )
        engine = store_for(app).backend._sessions._engine()
        with engine.connect() as connection:
            connection.exec_driver_sql(run(app, "schema").stdout)
    assert "works" in run(app, "check").stdout
    assert run_json(app, "prune") == {"deleted": 0}


@pytest.mark.parametrize("arguments", [["list"], ["list", "--json"], ["show", "key"], ["check"]], ids=" ".join)
def test_an_unreachable_store_is_one_line(make_app, arguments):
    assert "is unavailable" in failure(make_app(f"redis://127.0.0.1:{free_port()}", dblock_timeout=0.3), *arguments)


def test_check_names_a_password_that_the_report_would_show(servers, make_app):
    assert "move it to dblock_backend_options" in failure(make_app(f"{servers.url('postgresql')}?password=x"), "check")


@pytest.mark.parametrize("rights", ["SELECT", "SELECT, INSERT", "SELECT, INSERT, UPDATE"])
def test_check_names_missing_rights(servers, make_app, rights):
    url = servers.url("mariadb")
    store_for(make_app(url)).read("create the table")
    name = url.rpartition("/")[2]
    servers["mariadb"].execute(f"CREATE USER {name}@'127.0.0.1'", f"GRANT {rights} ON {name}.* TO {name}@'127.0.0.1'")
    assert "grant SELECT, INSERT" in failure(make_app(url.replace("root", name), dblock_timeout=2), "check")


def test_check_names_a_read_only_replica(servers, make_app, cleanup):
    url = servers.url("postgresql")
    servers["postgresql"].execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET default_transaction_read_only = on")
    replica = cleanup.enter_context(Redis("--replicaof", "127.0.0.1", free_port()))
    for place in (url, replica.new_url()):
        assert "point dblock_backend at the primary" in failure(make_app(place, dblock_timeout=2), "check")


def test_check_and_the_worker_name_an_evicting_redis(make_app, cleanup, project):
    url = cleanup.enter_context(Redis("--maxmemory", "100mb", "--maxmemory-policy", "volatile-lru")).new_url()
    assert "set maxmemory-policy to noeviction" in failure(make_app(url), "check")
    project(job(), store=url).start_worker(pool="solo").wait_for_log("set maxmemory-policy to noeviction")


@pytest.mark.oldest
def test_celery_finds_the_command_and_watch_ends_quietly(project):
    p = project(job())
    watcher = p.start("dblock", "list", "--watch")
    watcher.wait_for_log("No lock is in force")
    with lock("appears", app=p.app):
        watcher.wait_for_log("appears")
    watcher.signal(signal.SIGINT)
    assert watcher.popen.wait(60) == 0


def test_an_unrelated_celery_command_loads_next_to_nothing():
    script = "import sys, celery.bin.celery; print(*sorted(m for m in sys.modules if m.startswith(PREFIXES)))"
    script = script.replace("PREFIXES", "('celery_dblock', 'sqlalchemy', 'redis', 'rich', 'pymysql', 'psycopg')")
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120).split()
    assert loaded == [
        "celery_dblock",
        "celery_dblock.cli",
        "celery_dblock.errors",
        "celery_dblock.worker",
        "celery_dblock.worker.patches",
    ]
