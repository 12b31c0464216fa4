"""The demo, the examples, and the README's code."""

import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
import sqlalchemy as sa
from celery import Celery

from example.demo import report
from example.paid_api import server
from tests.support.http import Client, url_printed_by
from tests.support.processes import Process, wait_for
from tests.support.project import ROOT


@pytest.fixture
def demo(tmp_path, cleanup):
    def start(*arguments):
        process = Process([sys.executable, "-m", "example", *arguments], tmp_path / "log", cwd=ROOT)
        cleanup.callback(process.kill)
        return process

    return start


def assert_gone(processes, at_least=5):
    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert len(processes) >= at_least
    wait_for(lambda: not any(map(is_running, processes)))


@pytest.mark.parametrize("on_servers", [False, True])
def test_the_demo_keeps_its_promises_and_leaves_no_process(demo, servers, on_servers):
    process = demo(*(["--backend", servers.url("mariadb"), "--broker", servers.url("redis")] if on_servers else []))
    process.wait_for_log("Triggering")
    children = process.children()
    assert process.popen.wait(180) == 0, process.log
    assert process.log.count("kept  ") == 5
    assert_gone(children)


def test_ctrl_c_leaves_no_process(demo):
    process = demo()
    process.wait_for_log("Triggering")
    children = process.children()
    process.signal(signal.SIGINT)
    assert process.popen.wait(60) == 130
    assert "Traceback" not in process.log
    assert_gone(children)


def test_the_demo_keeps_a_dashboard_busy_until_it_is_interrupted(demo):
    process = demo("--web")
    url = url_printed_by(process)
    wait_for(lambda: "plan:bigcorp" in Client().ask(url)[1] and "succeeded" in Client().ask(f"{url}history")[1])
    assert "Europe/Paris" in Client().ask(f"{url}schedules")[1]
    children = process.children()
    process.signal(signal.SIGINT)
    assert process.popen.wait(60) == 0
    assert_gone(children)


def test_the_demo_notices_broken_promises():
    runs = [("started", 0), ("started", 1), ("ended", 2)]
    notes = [{"event": e, "task": "rebuild_index", "id": at, "at": at, "token": at * 1e6} for e, at in runs]
    notes += [{"event": "started", "task": "export", "id": 9, "at": 2}]
    notes += [{"event": "killed", "task": task, "id": 9, "at": 3} for task in ("export", "beat")]
    notes += [{"event": "billed", "task": "bill", "at": 4, "slot": "2030-01-01T00:00:00+00:00"}] * 2
    assert [kept for _, kept in report.promises(notes, triggers=3)] == [False] * 5


@pytest.fixture
def run_example(servers, tmp_path, cleanup):
    """The examples are never imported here, where each would become the current app and share its tasks."""

    def start(name, kind, rows):
        database, broker = servers.url(kind), servers.url("redis")
        env = os.environ | {"EXAMPLE_DATABASE": database, "EXAMPLE_BROKER": broker, "CELERY_RESULT_BACKEND": broker}
        create = f"from example.{name} import engine, metadata; metadata.create_all(engine)"
        subprocess.run([sys.executable, "-c", create], cwd=ROOT, env=env, check=True, timeout=120)
        with sa.create_engine(database, poolclass=sa.NullPool).begin() as connection:
            connection.execute(sa.Table(name, sa.MetaData(), autoload_with=connection).insert(), rows)
        command = [sys.executable, "-m", "celery", "-A", f"example.{name}", "worker", "-c", 4, "--without-mingle"]
        cleanup.callback(Process(command, tmp_path / "log", cwd=ROOT, env=env).kill)
        return Celery(set_as_current=False, broker=broker, backend=broker)

    return start


def test_the_outbox_example_sends_each_message_once(run_example):
    client = run_example("outbox", "postgresql", [{"text": str(number)} for number in range(200)])
    results = [client.send_task("example.outbox.send_pending") for _ in range(4)]
    assert sum(result.get(timeout=90) for result in results) == 200


def test_the_accounts_example_uses_each_account_once_for_each_job(run_example):
    client = run_example("accounts", "mysql", [{"id": number, "last_used": 0} for number in range(1, 11)])
    results = {job: [client.send_task("example.accounts.work_on", [job]) for _ in range(10)] for job in (1, 2)}
    for calls in results.values():
        assert sorted(result.get(timeout=90) for result in calls) == list(range(1, 11))


@pytest.mark.parametrize("page", ["README.md", "docs/testing.md", "docs/limits.md"])
def test_the_code_in_the_docs_runs(page, pytester):
    """Each block that starts with a file's name is written to that file, and then the tests among them are run."""
    for name, code in re.findall(
        r"```python\n# (\w+)\.py\n(.*?)```", (ROOT / "README.md").read_text() + (ROOT / page).read_text(), re.DOTALL
    ):
        pytester.makepyfile(**{name: code})
    result = pytester.runpytest_subprocess()
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= 1


def test_the_paid_api_example_keeps_its_promises(servers, tmp_path, cleanup):
    urls = ["--backend", servers.url("postgresql"), "--broker", servers.url("redis")]
    process = Process([sys.executable, "-m", "example.paid_api", *urls], tmp_path / "log", cwd=ROOT)
    cleanup.callback(process.kill)
    process.wait_for_log("bigcorp has sent")
    children = process.children()
    assert process.popen.wait(180) == 0, process.log
    assert process.log.count("kept  ") == 4
    assert_gone(children)


@pytest.mark.parametrize(
    ("quota", "tokens", "allowed"), [("requests", 1, 60), ("tokens", 5000, 4), ("concurrency", 1, 5)]
)
def test_the_examples_api_enforces_its_quotas(quota, tokens, allowed, monkeypatch):
    monkeypatch.setattr(server, "AT_ONCE", 5 if quota == "concurrency" else 100)
    with server.Api() as api:
        assert [api.admit("acme", tokens) for _ in range(allowed + 1)] == [True] * allowed + [False]
    assert api.log[-1].refusal == quota


def test_the_reports_example_keeps_its_promises(tmp_path, cleanup):
    process = Process([sys.executable, "-m", "example.reports"], tmp_path / "log", cwd=ROOT)
    cleanup.callback(process.kill)
    process.wait_for_log("kept  ")
    children = process.children()
    assert process.popen.wait(180) == 0, process.log
    assert process.log.count("kept  ") == 3
    assert_gone(children, at_least=4)
