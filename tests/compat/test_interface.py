"""A program that was written for the first release keeps working. A later one may only add to the interface."""

import base64
import importlib.metadata
import pickle
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

import celery_dblock
from celery_dblock import SingletonTask, lock
from tests.compat import interface
from tests.compat.record import load
from tests.support.commands import run_json
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest

SETTINGS = {
    "dblock_backend_options": {"connect_args": {}},
    "dblock_namespace": "shop",
    "dblock_table": "main.locks",
    "dblock_create_table": True,
    "dblock_ttl": "2m",
    "dblock_timeout": 30,
    "dblock_on_store_error": "fail",
    "dblock_max_delay": "1m",
    "dblock_catchup": "all",
}
OPTIONS = {
    "lock_concurrency": [1, 1000, None],
    "lock_interval": [600, "10m", None],
    "lock_rate": ["100/m", 5, None],
    "lock_key": ["*", "tenant", ["tenant"], (), lambda tenant: tenant],
    "lock_name": ["shared", None],
    "lock_on_conflict": ["drop", "return_none", "defer", "coalesce"],
    "lock_ttl": [1, "1h", None],
    "lock_on_store_error": ["defer", "run", "fail", None],
    "lock_unique": [False, True, "raise"],
    "lock_unique_ttl": [60],
    "lock_debounce": [5, None],
}


def assert_offers(today, released, where):
    """Everything that was there is still there, and a new parameter is optional and moves no old one."""
    if where.endswith("parameters"):
        old_names = [parameter["name"] for parameter in released]
        assert [parameter for parameter in today if parameter["name"] in old_names] == released, where
        positional = [parameter for parameter in released if parameter["kind"].startswith("POSITIONAL")]
        assert today[: len(positional)] == positional, where
        new = [parameter for parameter in today if parameter["name"] not in old_names]
        assert all(parameter["default"] or parameter["kind"].startswith("VAR") for parameter in new), where
    elif isinstance(released, dict):
        for name, part in released.items():
            assert name in today, f"{where} has lost {name}"
            assert_offers(today[name], part, f"{where} {name}")
    elif isinstance(released, list):
        assert set(today) >= set(released), where
    else:
        assert today == released, where


@pytest.mark.parametrize("part", ["names", "signals", "commands"])
def test_all_that_was_released_is_still_offered(part):
    assert_offers(getattr(interface, f"describe_{part}")(), load(part), part)


@pytest.mark.parametrize(
    "change",
    [
        lambda names: names.pop("celery_dblock:lock"),
        lambda names: names["celery_dblock:lock"]["parameters"].pop(),
        lambda names: names["celery_dblock:lock"]["parameters"][-1].update(default="1"),
        lambda names: names["celery_dblock:lock"]["parameters"].append({"name": "x", "kind": "", "default": None}),
        lambda names: names["celery_dblock:SingletonTask"]["members"].update(lock_concurrency="2"),
        lambda names: names["celery_dblock:TaskDropped"]["bases"].remove("TaskRevokedError"),
    ],
)
def test_the_comparison_notices_a_break(change):
    change(broken := load("names"))
    with pytest.raises(AssertionError):
        assert_offers(broken, load("names"), "names")


@pytest.mark.parametrize("name", load("errors"))
def test_an_error_that_was_stored_as_a_result_still_opens(name, make_app):
    stored, backend = load("errors")[name], make_app(result_backend="cache+memory://").backend
    for error in (backend.exception_to_python(stored["json"]), pickle.loads(base64.b64decode(stored["pickle"]))):
        assert type(error) is getattr(celery_dblock.errors, name)
        assert (str(error), vars(error)) == ("why", stored["attributes"])
    today = interface.store_errors()[name]["json"]
    assert today | {"exc_message": list(today["exc_message"])} == stored["json"]


def test_every_released_setting_is_accepted(make_app):
    app = make_app("sqlite", **SETTINGS)
    assert run_json(app, "check")["problems"] == []
    with lock("key", app=app):
        [holder] = run_json(app, "show", "key")["holders"]
    assert datetime.fromisoformat(holder["expires"]) - datetime.fromisoformat(holder["since"]) == timedelta(minutes=2)


@pytest.mark.parametrize(("name", "value"), [(name, value) for name, values in OPTIONS.items() for value in values])
def test_every_released_task_option_is_accepted(app, dblock, name, value):
    options = {"lock_key": "tenant", "lock_on_conflict": "defer", "lock_rate": "1/s", "lock_interval": 1, name: value}
    if options.get("lock_debounce"):
        options["lock_debounce_max"] = "1m"
    assert as_task(app, lambda tenant: "ran", name="task", base=SingletonTask, **options)("acme") == "ran"


def test_the_entry_points_keep_their_names_and_targets():
    found = {
        (each.group, each.name, each.value) for each in importlib.metadata.distribution("celery-dblock").entry_points
    }
    assert found >= {
        ("celery.commands", "dblock", "celery_dblock.cli:dblock"),
        ("celery.beat_schedulers", "dblock", "celery_dblock.beat:Scheduler"),
        ("celery.beat_schedulers", "dblock-django", "celery_dblock.beat.django:DatabaseScheduler"),
        ("pytest11", "celery_dblock", "celery_dblock.testing"),
    }


def test_the_django_scheduler_imports_from_its_documented_path():
    script = """
import django.conf
django.conf.settings.configure(INSTALLED_APPS=["django_celery_beat"])
django.setup()
from celery_dblock.beat import Scheduler
from celery_dblock.beat.django import DatabaseScheduler
print(issubclass(DatabaseScheduler, Scheduler))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120) == "True\n"
