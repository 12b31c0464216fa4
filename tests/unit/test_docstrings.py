"""Each public name has a docstring with its parameters and an example, and each example runs."""

import ast
import functools
import inspect
import re
import textwrap

import pytest
import sqlalchemy as sa
from celery.schedules import crontab

import celery_dblock
from celery_dblock import SingletonTask, signals, testing
from celery_dblock.beat import Scheduler
from celery_dblock.control.entries import EntryStatus
from celery_dblock.control.history import HistoryLine
from celery_dblock.locks.status import HolderStatus
from celery_dblock.rows import Claim
from celery_dblock.tasks.base import LockedTask
from celery_dblock.testing import LockTester, SentCall
from celery_dblock.waiting.status import WaitingCall
from celery_dblock.web import create_app
from tests.support.project import ROOT
from tests.support.racing import as_task

TOP = {name: getattr(celery_dblock, name) for name in celery_dblock.__all__}
PUBLIC = TOP | {kind.__name__: kind for kind in (Claim, HolderStatus, LockTester, Scheduler, SentCall, WaitingCall)}
PUBLIC |= {"EntryStatus": EntryStatus, "HistoryLine": HistoryLine, "create_app": create_app}
PUBLIC |= {"signals": signals, "dblock": inspect.unwrap(testing.dblock)}
PUBLIC |= {f"task.{name}": vars(LockedTask)[name] for name in ("lease", "lock_status", "unlock", "reset_lock")}
for kind in (celery_dblock.Lease, celery_dblock.Locks, celery_dblock.Schedules, LockTester):
    PUBLIC |= {f"{kind.__name__}.{name}": member for name, member in vars(kind).items() if not name.startswith("_")}


def example_of(docstring):
    _, found, example = inspect.cleandoc(docstring).partition("Example::\n")
    assert found, "the docstring has no example"
    return textwrap.dedent(example)


@pytest.fixture
def surroundings(app, dblock, tmp_path):
    """The names that the examples take for granted."""
    engine = sa.create_engine(f"sqlite:///{tmp_path}/db", poolclass=sa.NullPool)
    outbox = sa.Table("outbox", sa.MetaData(), sa.Column("id", sa.Integer, primary_key=True))
    outbox.create(engine)
    with engine.begin() as connection:
        connection.execute(outbox.insert().values(id=1))
    app.conf.task_always_eager = True
    app.conf.beat_schedule = {"nightly": {"task": "sync", "schedule": crontab(0, 3), "args": ["acme"]}}
    sync = as_task(app, lambda tenant: tenant, name="sync", base=SingletonTask)
    # As written, the examples would share their tasks with the apps of later tests.
    app.task = functools.partial(app.task, shared=False)
    return dict(PUBLIC, app=app, sync=sync, dblock=dblock, engine=engine, outbox=outbox, select=sa.select)


@pytest.mark.parametrize("name", PUBLIC)
def test_the_example_of_each_public_name_runs(name, surroundings):
    given = dict(surroundings)
    exec(compile(example_of(PUBLIC[name].__doc__), f"<example of {name}>", "exec"), surroundings)
    # An example may only define a test, a task or a receiver, so call what it has defined.
    for defined_name, defined in [item for item in surroundings.items() if item[0] not in {*given, "__builtins__"}]:
        if defined_name.startswith("test_"):
            defined(given["dblock"])
        elif hasattr(defined, "lock_status"):
            assert defined.apply(list(inspect.signature(defined.run).parameters)).successful()
        elif name == "signals":
            with given["dblock"].hold(given["sync"], "acme"):
                given["sync"].delay("acme")
            assert signals.task_dropped.disconnect(defined)


@pytest.mark.parametrize("name", PUBLIC)
def test_each_parameter_and_field_of_a_public_name_is_described(name):
    thing = PUBLIC[name]
    names = inspect.signature(thing).parameters if inspect.isfunction(thing) else getattr(thing, "__match_args__", ())
    described = " ".join(re.findall(r"^ +([\w, ]+): ", inspect.cleandoc(thing.__doc__), re.MULTILINE))
    assert set(names) - {"self"} <= set(re.findall(r"\w+", described))


def test_each_task_option_is_described():
    options = {name for name in dir(SingletonTask) if name.startswith("lock_")} - {"lock_status"}
    assert set(re.findall(r"^ +(lock_\w+): ", SingletonTask.__doc__, re.MULTILINE)) == options


def test_the_django_schedulers_example_names_it():
    """Its module cannot be imported without Django's settings, so this reads the source."""
    module = ast.parse((ROOT / "celery_dblock/beat/django.py").read_text())
    [scheduler] = [node for node in module.body if isinstance(node, ast.ClassDef)]
    exec(example_of(ast.get_docstring(scheduler)), settings := {})
    assert settings["CELERY_BEAT_SCHEDULER"] == f"celery_dblock.beat.django:{scheduler.name}"
