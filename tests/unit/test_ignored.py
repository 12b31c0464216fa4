"""Options and settings that have no effect get a warning, and those that are in use get none."""

import functools
import types

import pytest
from celery import Celery, Task

from celery_dblock import SingletonTask
from celery_dblock.worker.bootstep import ignored_options, uses_dblock
from tests.support.commands import run_json
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest


def define(app, base=SingletonTask, **options):
    return as_task(app, lambda tenant=None: "ran", name="sync", base=base, **options)


def cost_of(tenant):
    return 1


def without_wraps(method):
    def wrapper(*args, **kwargs):
        return method(*args, **kwargs)

    return wrapper


def lock_rows(self):
    pass


class Costly(SingletonTask):
    lock_cost = staticmethod(lambda tenant: 1)


class WithMethods(SingletonTask):
    lock_rows = lock_rows

    def lock_order(self, order):
        pass

    def lock_table(task):
        pass

    @without_wraps
    def lock_items(self):
        pass

    @staticmethod
    def lock_file(path):
        pass

    @classmethod
    def lock_all(cls):
        pass


@pytest.mark.parametrize(
    "options",
    [{"lock_cost": lambda tenant: 1}, {"lock_cost": cost_of}, {"lock_cost": len}, {"base": Costly}],
    ids=["lambda", "function", "built-in", "in a class"],
)
def test_a_function_that_is_no_option_is_reported_and_the_task_still_runs(app, options):
    assert define(app, **options)() == "ran"
    [problem] = run_json(app, "check")["problems"]
    assert "Task sync sets lock_cost, which is no option" in problem
    assert "remove it" in problem


def test_a_users_own_methods_are_neither_a_warning_nor_an_error(app):
    assert define(app, WithMethods, lock_key=lambda tenant: tenant, lock_on_conflict="drop")() == "ran"
    assert run_json(app, "check")["problems"] == []


@pytest.mark.parametrize(
    ("option", "remedy"),
    [("once", "use lock_unique"), ("lock_key", "set it on the task"), ("lock_expiry", "remove it")],
)
def test_an_option_of_a_call_is_logged_once(app, caplog, option, remedy):
    task = define(app)
    task.apply_async(countdown=1)
    for _ in range(3):
        task.apply_async(**{option: {"graceful": True}})
    [record] = [record for record in caplog.records if getattr(record, "action", None) == "ignored_option"]
    assert (record.levelname, option in record.message, remedy in record.message) == ("WARNING", True, True)


def test_check_finds_such_an_option_in_an_entry(make_app):
    entries = {name: {"task": name, "schedule": 5, "options": {"once": {}}} for name in ("sync", "plain")}
    define(app := make_app(beat_schedule=entries)).lock_status()
    [problem] = run_json(app, "check")["problems"]
    assert "Entry sync passes once" in problem


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("ONCE", "dblock_backend"),
        ("once", "dblock_backend"),
        ("singleton_backend_url", "dblock_backend"),
        ("SINGLETON_RAISE_ON_DUPLICATE", 'lock_unique="raise"'),
        ("singleton_json_encoder_class", "lock_key"),
        ("singleton_other", "remove it"),
        ("redbeat_redis_url", "dblock_backend"),
    ],
)
@pytest.mark.parametrize("namespace", [None, "CELERY"])
def test_a_setting_of_another_library_is_reported_without_its_value(make_app, name, remedy, namespace):
    app, key = make_app(beat_scheduler="dblock"), f"CELERY_{name.upper()}" if namespace else name
    if namespace:
        app = Celery(set_as_current=False, broker="memory://")
        settings = {key: "secret", "CELERY_BEAT_SCHEDULER": "dblock", "SINGLETON_OF_THE_SITE": 1}
        app.config_from_object(types.SimpleNamespace(**settings), namespace=namespace)
    else:
        app.conf[key] = "secret"
    define(app)
    [warning] = ignored_options(app)
    assert (key in warning, remedy in warning, "secret" in warning) == (True, True, False)


@pytest.mark.parametrize(("module", "setting"), [("celery_once.tasks", "ONCE"), ("celery_singleton", "singleton_x")])
def test_a_setting_of_a_library_that_is_still_in_use_is_not_reported(make_app, module, setting):
    define(app := make_app(**{setting: {}}, redbeat_redis_url="for a beat that is started with -S"))
    as_task(app, lambda: None, name="old", base=type("Old", (Task,), {"__module__": module}))
    assert list(ignored_options(app)) == []


def test_an_app_that_uses_nothing_of_ours_is_left_alone():
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.update(ONCE={}, singleton_lock_expiry=1, redbeat_lock_timeout=1)
    define(app, Task, lock_cost=lambda: 1)
    assert (list(ignored_options(app)), uses_dblock(app)) == ([], False)


def listing(function):
    @functools.wraps(function)
    def wrapper():
        return list(function())

    return wrapper


def logging_its_end(function):
    @functools.wraps(function)
    def wrapper():
        result = function()
        print("done")
        return result

    return wrapper


@pytest.mark.parametrize(("decorate", "warnings"), [(listing, 0), (logging_its_end, 1)])
def test_a_generator_gets_no_warning_if_its_decorator_iterates_it(app, decorate, warnings):
    def rows():
        yield 1

    as_task(app, decorate(rows), base=SingletonTask, autoretry_for=[OSError])
    assert sum("is a generator" in warning for warning in ignored_options(app)) == warnings
