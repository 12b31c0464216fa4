"""The demo, the examples, and the code in the README and in docs/choosing.md."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import psutil
import pytest
import sqlalchemy as sa
from celery import Celery

from celery_dblock import Limit, SingletonTask, ThrottledTask
from example.demo import report
from example.paid_api import server
from tests.support.http import Client, url_printed_by
from tests.support.processes import Process, wait_for
from tests.support.project import ROOT
from tests.support.racing import as_task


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
def test_the_demo_keeps_its_promises_and_leaves_no_process(demo, servers, on_servers, tmp_path):
    urls = ["--backend", servers.url("mariadb"), "--broker", servers.url("redis")] if on_servers else []
    process = demo(*urls, "--svg", tmp_path / "demo.svg")
    process.wait_for_log("Triggering")
    children = process.children()
    assert process.popen.wait(180) == 0, process.log
    assert process.log.count("kept  ") == 9
    assert re.search(r"^  acme \(4\) +>.*#", process.log, re.MULTILINE)
    assert "older calls of bigcorp" in "".join(ElementTree.parse(tmp_path / "demo.svg").getroot().itertext())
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


def notes_of_tenants(turns):
    """bigcorp sends three calls and then acme two. They run for a second each, in the order of these initials."""
    notes = []
    for number, initial in enumerate(turns):
        call = {"task": "summarize", "id": number}
        tenant, sent = ("acme", 1) if initial == "a" else ("bigcorp", 0)
        notes += [call | {"event": "sent", "at": sent, "tenant": tenant}]
        notes += [call | {"event": "served", "at": number + 3, "began": number + 2, "ended": number + 3}]
    return sorted(notes, key=lambda note: note["at"])


def notes_of_failures():
    runs = [("started", 0), ("started", 1), ("ended", 2)]
    notes = [{"event": e, "task": "rebuild_index", "id": at, "at": at, "token": at * 1e6} for e, at in runs]
    notes += [{"event": "started", "task": "export", "id": 9, "at": 2}]
    notes += [{"event": "killed", "task": task, "id": 9, "at": 3} for task in ("export", "beat")]
    return notes + [{"event": "billed", "task": "bill", "at": 4, "slot": "2030-01-01T00:00:00+00:00"}] * 2


def test_the_demo_notices_broken_promises():
    tenants = notes_of_tenants("bbbaa")
    tenants[-1]["began"] -= 0.5
    assert [kept for _, kept in report.promises(notes_of_failures() + tenants, triggers=3)] == [False] * 8


@pytest.mark.parametrize(
    ("turns", "acme_passed", "bigcorp_ran"), [("babab", True, True), ("aabbb", True, False), ("abbba", False, True)]
)
def test_the_demo_notices_tenants_that_do_not_take_turns(turns, acme_passed, bigcorp_ran):
    promises = report.promises(notes_of_failures() + notes_of_tenants(turns), triggers=3)
    assert [kept for promise, kept in promises if "bigcorp" in promise] == [acme_passed, bigcorp_ran]


def test_the_timeline_shows_the_turns_in_80_columns_and_explains_every_mark():
    notes = notes_of_failures() + notes_of_tenants("babab")
    notes += [{"event": "dropped", "task": "export", "id": 10, "at": 2}]
    *lines, legend = (line.plain for line in report.timeline(sorted(notes, key=lambda note: note["at"])))
    assert max(map(len, [*lines, legend])) < 80
    rows = {line[:15].strip(): line[15:] for line in lines if re.match(r"  \w", line)}
    assert re.fullmatch(r">-+#+-+#+-+#+", rows["bigcorp (3)"])
    assert re.fullmatch(r" +>-+#+-+#+", rows["acme (2)"])
    assert ("#", "#") not in zip(rows["bigcorp (3)"], rows["acme (2)"], strict=False)
    marks = {mark for line in lines if re.match(r"  \w", line) for mark in line[15:].replace(" ", "")}
    assert marks == {item[0] for item in legend.split("   ")}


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


def files_in(page):
    """A block of Python is a file if its first line is a comment with the file's name."""
    return dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))


def assert_tests_pass(pytester, files):
    pytester.makepyfile(**files)
    result = pytester.runpytest_subprocess()
    assert result.ret == 0
    assert result.parseoutcomes()["passed"] >= 1


@pytest.mark.parametrize("page", ["README.md", "docs/testing.md", "docs/limits.md"])
def test_the_code_in_the_docs_runs(page, pytester):
    assert_tests_pass(pytester, files_in("README.md") | files_in(page))


# These test the blocks that their own page does not.
CHECKS = {
    "README.md": """
        from celery.utils.imports import symbol_by_name
        from celery_dblock import Locks, Schedules
        from tasks import app, call_api, summarize

        def test_the_scheduler(dblock):
            assert symbol_by_name(app.conf.beat_scheduler).__module__.startswith("celery_dblock.")

        def test_the_limits(dblock):
            with dblock.hold(summarize, "acme", ""), dblock.hold(summarize, "acme", ""):
                assert [dblock.send(summarize, each, "").has_waited for each in ("acme", "solo")] == [True, False]
                assert Locks(app).status("plan:acme").waiting == 1
            assert [dblock.send(call_api, "acme", {}).has_waited for _ in range(101)] == [False] * 100 + [True]

        def test_the_schedule(dblock):
            import subscribe
            assert Schedules(app).get("digest-acme").task == summarize.name
            dblock.advance("1 week")
            assert set(dblock.due_entries(app)) == {"digest-acme"}
    """,
    "docs/choosing.md": """
        from celery import Celery

        def test_the_annotation(dblock):
            app = Celery()
            app.config_from_object("celeryconfig")

            @app.task(name="vendor.tasks.sync", shared=False)
            def sync(): ...

            assert [dblock.send(sync).has_waited for _ in range(11)] == [False] * 10 + [True]

        def test_django(dblock, monkeypatch):
            monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "settings")
            app = Celery()
            app.config_from_object("django.conf:settings", namespace="CELERY")
            from shop_tasks import rebuild_index
            assert app.conf.dblock_backend.startswith("postgresql://")
            assert [rebuild_index.apply().state for _ in range(2)] == ["SUCCESS", "REVOKED"]

        def test_flask(dblock):
            from flask_tasks import rebuild_index
            assert rebuild_index.apply().get() == "rebuilt the index of shop"
            with dblock.hold(rebuild_index):
                assert rebuild_index.apply().state == "REVOKED"
    """,
}


@pytest.mark.parametrize("page", CHECKS)
def test_every_block_of_python_does_what_its_page_says(page, pytester):
    files, checks = files_in(page), textwrap.dedent(CHECKS[page])
    assert len(files) == (ROOT / page).read_text().count("```python")
    code = "".join([checks, *files.values()])
    for name in files:
        assert name.startswith("test_") or re.search(rf'(from|import) {name}\b|"{name}"', code), f"nothing runs {name}"
    assert_tests_pass(pytester, files | {"test_page": checks})


def test_every_choice_of_options_makes_a_task_that_runs(app, dblock):
    def body(customer, page, account, invoice, tenant, source, target):
        return "ran"

    bases = {"SingletonTask": SingletonTask, "ThrottledTask": ThrottledTask}
    rows = re.findall(r"\| `(\w+Task)` \| (?:`(.+)`|None are needed\.) \|", (ROOT / "docs/choosing.md").read_text())
    assert len(rows) > 10
    for number, (base, text) in enumerate(rows):
        options = eval(f"dict({text})", {"Limit": Limit})
        task = as_task(app, body, name=f"task{number}", base=bases[base], **options)
        assert task.apply([f"{number}{letter}" for letter in "abcdefg"]).get() == "ran", text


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
