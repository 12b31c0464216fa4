"""Each Python example in the manual's guides and reference runs, and each ``celery dblock`` command parses."""

import asyncio
import functools
import inspect
import json
import re
import subprocess
import sys
from datetime import datetime
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from celery import Task

import celery_dblock
from celery_dblock import Limit, Schedules, SingletonTask, lock, signals
from celery_dblock.settings import read_settings
from tests.docs.manual_commands import commands_in, problem_with
from tests.support.project import ROOT
from tests.support.racing import as_task

PAGES = [
    *("README", "beat", "dashboard", "glossary", "guarantees", "history", "limits", "migrating", "operations"),
    *("reference", "rows", "schedules", "stores", "testing", "upgrading", "waiting"),
]
RUN_ELSEWHERE = {
    ("beat", "from pathlib import Path"): "tests/unit/test_scheduler_hooks.py",
    ("beat", "from celery_dblock.beat import Scheduler"): "tests/unit/test_scheduler_hooks.py",
    ("dashboard", "# urls.py"): "tests/docs/test_manual.py",
    ("dashboard", "from werkzeug.middleware.dispatcher import DispatcherMiddleware"): (
        "tests/integration/test_dashboard_hosts.py"
    ),
    ("limits", "# llm_tasks.py"): "tests/integration/test_example.py",
    ("limits", "# test_llm_tasks.py"): "tests/integration/test_example.py",
    ("migrating", "# from_redbeat.py"): "tests/integration/test_schedules.py",
    ("testing", "# shop_tasks.py"): "tests/integration/test_example.py",
    ("testing", "# test_locks.py"): "tests/integration/test_example.py",
}
"""The examples that need more than `surroundings`, by page and first line, and the file of the test that runs each."""


def examples_of(page):
    """Yield each example's line number, first line and code."""
    text = (ROOT / f"docs/{page}.md").read_text(encoding="utf-8")
    for match in re.finditer(r"```python\n(.*?)```", text, re.DOTALL):
        yield text.count("\n", 0, match.start(1)) + 1, match[1].partition("\n")[0], match[1]


EXAMPLES = [
    pytest.param(page, line, code, id=f"{page}.md:{line}")
    for page in PAGES
    for line, first_line, code in examples_of(page)
    if (page, first_line) not in RUN_ELSEWHERE
]
COMMANDS = [
    (page.relative_to(ROOT), words, must_be_complete)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    for words, must_be_complete in commands_in(page.read_text(encoding="utf-8"))
]


def with_session(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function("session", *args, **kwargs)

    return wrapper


@pytest.fixture
def tables(tmp_path):
    """The database of the examples for `claim_rows`, with one row to claim in each table."""
    engine, schema = sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool), sa.MetaData()
    outbox = sa.Table(
        "outbox", schema, sa.Column("id", sa.Integer, primary_key=True), sa.Column("sent_at", sa.DateTime)
    )
    columns = sa.Column("priority", sa.Integer), sa.Column("due", sa.DateTime)
    jobs = sa.Table("jobs", schema, sa.Column("id", sa.Integer, primary_key=True), *columns)
    schema.create_all(engine)
    with engine.begin() as connection:
        connection.execute(outbox.insert().values(id=1))
        connection.execute(jobs.insert().values(id=1, priority=1, due=datetime(2000, 1, 1)))
    return {"engine": engine, "outbox": outbox, "jobs": jobs, "send": print, "run": lambda job: [{"priority": 2}]}


@pytest.fixture
def surroundings(app, dblock, tables):
    """The names that the examples take for granted."""
    app.conf.task_always_eager = True
    sync = as_task(app, lambda tenant: tenant, name="tasks.sync", base=SingletonTask)
    as_task(app, lambda customer: customer, name="tasks.report")
    # As written, the examples would share their tasks with the apps of later tests.
    app.task = functools.partial(app.task, shared=False)
    return {
        **{name: getattr(celery_dblock, name) for name in celery_dblock.__all__},
        **tables,
        "__name__": "tasks",
        "app": app,
        "sync": sync,
        "with_session": with_session,
        "Encoder": json.JSONEncoder,
        "ledger": SimpleNamespace(write=lambda account, token: None),
        "http": SimpleNamespace(get=lambda url: SimpleNamespace(status_code=200, text="")),
    }


@pytest.mark.parametrize(("page", "line", "code"), EXAMPLES)
def test_each_example_runs(page, line, code, surroundings, app):
    given = dict(surroundings)
    # The padding makes a traceback name the line of the page.
    exec(compile("\n" * (line - 1) + code, str(ROOT / f"docs/{page}.md"), "exec"), surroundings)
    defined = {name: value for name, value in surroundings.items() if value is not given.get(name)}
    # An example may only define things, so use what it has defined.
    if claim := defined.get("claim"):
        assert len(claim.rows) == 1
    for name, value in defined.items():
        if isinstance(value, Task):
            assert_runs(value)
        elif name.lower().startswith(("dblock_", "beat_", "celery_")):
            assert_is_valid_setting(app, name.lower().removeprefix("celery_"), value)
        elif isinstance(value, Limit) or (isinstance(value, list) and value and isinstance(value[0], Limit)):
            with lock(value, app=app, arguments={"tenant": "acme", "source": 1, "target": 1}) as lease:
                assert lease.token
        elif inspect.iscoroutinefunction(value):
            asyncio.run(value())
        elif inspect.isfunction(value) and "sender" in inspect.signature(value).parameters:
            assert_receives_a_drop(value, given["sync"])


def assert_runs(task):
    # A value for each parameter that a caller sends.
    arguments = [name for name in inspect.signature(task.run).parameters if name != "session"]
    if inspect.iscoroutinefunction(task.run):
        asyncio.run(task(*arguments))
    else:
        result = task.apply(arguments)
        assert result.successful(), result.traceback
    assert task.lock_status(*arguments).holders == []


def assert_is_valid_setting(app, name, value):
    app.conf[name] = value
    if name == "beat_schedule":
        assert [Schedules(app).get(entry).name for entry in value] == list(value)
    elif name == "beat_scheduler":
        # Compare it with the entry points, since Django's scheduler cannot be imported without Django's settings.
        assert re.search(rf'^{value} = |^dblock\S* = "{value}"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    else:
        assert getattr(read_settings(app), name.removeprefix("dblock_")) is not None


def assert_receives_a_drop(receiver, task):
    try:
        # Celery only logs what a receiver raises, but returns it too.
        answers = signals.task_dropped.send(task, key="key", task_id="id", reason="held", holder=None)
    finally:
        signals.task_dropped.disconnect(receiver)
    assert (receiver, None) in answers


def test_the_django_urls_lead_to_the_dashboard():
    """This has a process of its own, since Django's settings cannot be undone."""
    [code] = [code for _, first_line, code in examples_of("dashboard") if first_line == "# urls.py"]
    before = "import django.conf, django.urls; django.conf.settings.configure(ROOT_URLCONF='__main__')"
    after = "print(django.urls.resolve('/dblock/locks').func.__module__)"
    command = [sys.executable, "-c", f"{before}\n{code}\n{after}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.stdout == "celery_dblock.web.django\n", done.stderr


def test_each_example_that_is_left_to_another_test_exists_and_is_read_by_it():
    for (page, first_line), test in RUN_ELSEWHERE.items():
        assert [each for _, each, _ in examples_of(page)].count(first_line) == 1
        assert re.search(rf'docs/{page}\.md|examples_of\("{page}"\)', (ROOT / test).read_text())


def test_each_command_in_the_docs_is_accepted():
    problems = [(str(page), " ".join(words), problem_with(words, is_whole)) for page, words, is_whole in COMMANDS]
    assert [each for each in problems if each[2]] == []
    assert len(problems) > 20


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("```sh\ncelery -A proj dblock lst\n```", "No such command"),
        ("```sh\ncelery --ap proj dblock list\n```", "No such option"),
        ("```sh\ncelery -A proj dblock show  # Which key?\n```", "Missing argument"),
        ("```sh\ncelery -A proj dblock entry\n```", "Missing command"),
        ("```console\n$ celery -A proj dblock entry backfill a \\\n  --from 2030-01-01 | wc\n```", "Missing option"),
        ("```yaml\ncommand: [celery, -A, proj, dblock, health, --yes]\n```", "No such option"),
        ("```yaml\ncommand: [sh, -c, 'celery -A proj dblock check now']\n```", "unexpected extra argument"),
        ("Run `celery dblock waiting a --limit 0`.", "not in the range"),
    ],
)
def test_a_wrong_command_is_noticed(text, problem):
    [command] = commands_in(text)
    assert problem in problem_with(*command)
