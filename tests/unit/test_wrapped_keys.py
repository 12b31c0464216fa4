"""Keys come from what was sent, whatever lies between the message and the function."""

import asyncio
import contextlib
import contextvars  # noqa: F401 (the decorators below use it)
import functools
import inspect
import itertools
import json
import linecache
import subprocess
import types

import pydantic
import pytest
import tenacity

from celery_dblock import ConfigurationError, SingletonTask
from celery_dblock.tasks.options import options_of
from celery_dblock.util.text import digest
from tests.support.racing import app_on, as_task

pytestmark = pytest.mark.oldest


APP = app_on("memory://")
_numbers = itertools.count()


def keys(function, **options):
    options = {"base": SingletonTask, "lock_name": "sync", "lock_on_conflict": "drop", **options}
    task = as_task(APP, function, name=f"task{len(APP.tasks)}", **options)
    return lambda *args, **kwargs: options_of(APP.tasks[task.name]).main_key(args, kwargs)


def digest_of(**arguments):
    return f"sync:#{digest(json.dumps(arguments, separators=(',', ':'), sort_keys=True))}"


def never(*_, **__):
    raise AssertionError("making a key ran a decorator")


def call_it(function, *args, **kwargs):
    return function(*args, **kwargs)


def call_with_session(function, args, kwargs):
    return function(never(), *args, **kwargs)


def decorator(body, parameters="*args, **kwargs", wraps="@functools.wraps(f)", has_source=True):
    lines = "".join(f"  {line}\n" for line in body.split("\n"))
    source = f"def decorate(f):\n {wraps}\n def wrapper({parameters}):\n{lines} return wrapper\n"
    # This is how doctest lets ``inspect`` find source that is in no file.
    name = f"<decorator {next(_numbers)}>"
    if has_source:
        linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    exec(compile(source, name, "exec"), globals(), made := {})
    return made["decorate"]


class Supplying:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, *args, **kwargs):
        return self.__wrapped__(never(), *args, **kwargs)


class KeepingFirst(Supplying):
    def __call__(self, previous, *args, **kwargs):
        return self.__wrapped__(*args, **kwargs)


class Posing:
    """A proxy like wrapt's, which claims to be the function inside it."""

    __class__ = types.FunctionType

    def __init__(self, function):
        self.__wrapped__ = function

    def __getattr__(self, name):
        return getattr(self.__wrapped__, name)

    __call__ = print


def timed(function, is_on=False):
    if is_on:
        timer = never()

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        if is_on:
            timer.start()
        return function(*args, **kwargs)

    return wrapper


def commented(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        """Its second line has no
indentation."""  # fmt: skip
        return function(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def atomic():
    yield never()


PASSING = {
    "plain": decorator("return f(*args, **kwargs)"),
    "logging": decorator("print(f.__name__, *args, kwargs.get('page'))\nreturn f(*args, **kwargs)"),
    "loop": decorator("for _ in range(3):\n try:\n  return f(*args, **kwargs)\n except OSError:\n  never(args[1:])"),
    "branches": decorator("if never():\n return f(*args, **kwargs)\nwith never():\n return f(*args, **kwargs)"),
    "nested": decorator("return never(lambda: f(*args, **kwargs))"),
    "helper": decorator("return call_it(f, *args, **kwargs)"),
    "context": decorator("return contextvars.copy_context().run(f, *args, **kwargs)"),
    "first by name": decorator("return f(first, *args, **kwargs)", "first, *args, **kwargs"),
    "converted": decorator("return f(never(a), never(b), *args, **kwargs)", "a, b, *args, **kwargs"),
    "spelled out": decorator("return f(region, tenant, page=page)", "region, tenant, page=1"),
    "own option": decorator("return f(*args, **kwargs)", "*args, verbose=False, **kwargs"),
    "context manager": atomic(),
    "tenacity": tenacity.retry,
    "pydantic": pydantic.validate_call,
    "cache": lambda function: PASSING["plain"](functools.cache(function)),
    "adapted for async": decorator("return async_to_sync(f)(*args, **kwargs)"),
    "all by keyword": decorator("return f(region=region, tenant=tenant, page=page)", "region, tenant, page=1"),
    "looked up": decorator("found = never(number)\nreturn f(found, *args, **kwargs)", "number, *args, **kwargs"),
    "another dict": decorator("extra = {}\nextra['page'] = never()\nreturn f(*args, **kwargs)"),
    "less indented text": commented,
    "variable never set": timed,
}
SUPPLYING = {
    "plain": decorator("with never() as session:\n return f(session, *args, **kwargs)"),
    "nested": decorator("def attempt():\n return f(never(), *args, **kwargs)\nreturn never(attempt)"),
    "spelled out": decorator("return f(never(), tenant, page)", "tenant, page=1"),
    "converting": decorator("return f(never(), never(tenant), page)", "tenant, page=1"),
    "by keyword": decorator("return f(session=never(), tenant=tenant, page=page)", "tenant, page=1"),
    "class": Supplying,
}
UNCLEAR = {
    "added": decorator("args = (never(),) + args\nreturn f(*args, **kwargs)"),
    "at times": decorator("if never():\n args = (never(), *args)\nreturn f(*args, **kwargs)"),
    "two ways": decorator("if never():\n return f(*args, **kwargs)\nreturn f(never(), *args, **kwargs)"),
    "listed": decorator("given = [never(), *args]\nreturn f(*given, **kwargs)"),
    "several": decorator("return f(*never(), *args, **kwargs)"),
    "helper": decorator("return call_with_session(f, args, kwargs)"),
    "inner function": decorator("def go(*a, **k):\n return f(*a, **k)\nreturn go(never(), *args, **kwargs)"),
    "adapted": decorator("return never(f)(never(), *args, **kwargs)"),
    "partial": decorator("return functools.partial(f, never())(*args, **kwargs)"),
    "context": decorator("return contextvars.copy_context().run(f, never(), *args, **kwargs)"),
    "without source": decorator("return f(never(), *args, **kwargs)", has_source=False),
}


def each_of(decorators):
    return pytest.mark.parametrize("decorate", decorators.values(), ids=list(decorators))


def with_session():
    def sync(session, tenant, page=1):
        pass

    return sync


@each_of(PASSING)
def test_a_decorator_that_passes_the_arguments_on_changes_no_key(decorate):
    def sync(region, tenant, page=1):
        pass

    key = keys(decorate(sync))
    assert key("eu", "a") == key("eu", "a", 1) == key("eu", tenant="a") == digest_of(region="eu", tenant="a", page=1)
    for lock_key in ("tenant", lambda tenant, **_: tenant, lambda r, t, p: t):
        assert keys(decorate(sync), lock_key=lock_key, autoretry_for=[OSError])("eu", "a") == "sync:a"
    assert keys(decorate(sync), lock_key="page")("eu", "a") == "sync:1"


@each_of(SUPPLYING)
@pytest.mark.parametrize("lock_key", ["tenant", lambda tenant, **_: tenant, lambda t, page=1: t, lambda *a, **_: a[0]])
def test_a_supplied_first_parameter_does_not_make_the_page_the_tenant(decorate, lock_key):
    key = keys(decorate(with_session()), lock_key=lock_key)
    assert key("a") == key("a", 2) == key("a", page=2) == key(tenant="a") == "sync:a"


@each_of(SUPPLYING)
def test_the_default_key_is_made_of_what_was_sent(decorate):
    key = keys(decorate(with_session()))
    assert key("a") == key("a", 1) == key(tenant="a") != key("b")
    assert key("a", page=2) == key("a", 2) == digest_of(session="a", tenant=2, page=1)


@each_of({"supplying": SUPPLYING["plain"], **UNCLEAR})
def test_a_value_is_not_mistaken_for_the_default_of_its_neighbour(decorate):
    def sync(session, tenant, page=1, size=10, sort=None):
        pass

    key = keys(decorate(sync))
    assert len({key("a"), key("a", 2), key("a", 2, 1), key("a", 2, 1, 10), key("a", size=2), key("b")}) == 6


@each_of(UNCLEAR)
def test_a_name_that_cannot_be_told_is_an_error_with_remedies_that_work(decorate):
    key = keys(decorate(with_session()), lock_key="tenant")
    for args in (["a"], ["a", 2]):
        with pytest.raises(ConfigurationError, match=r"lock_key names 'tenant'.*by keyword.*a function"):
            key(*args)
    assert key(tenant="a", page=2) == "sync:a"
    by_function = keys(decorate(with_session()), lock_key=lambda tenant, page=1: tenant)
    assert by_function("a") == by_function("a", 2) == by_function(tenant="a") == "sync:a"


def test_a_key_function_that_asks_for_a_supplied_parameter_is_an_error():
    key = keys(SUPPLYING["plain"](with_session()), lock_key=lambda session, tenant, page=1: tenant)
    with pytest.raises(ConfigurationError, match="none that a decorator or a base class supplies"):
        key("a", 2)


@each_of(
    {
        "rebuilt": decorator("return f(*[str(each) for each in args], **kwargs)"),
        "helper with options": decorator("return never(f, 3, *args, **kwargs)"),
        "without source": decorator("return f(*args, **kwargs)", has_source=False),
        "proxy": lambda function: PASSING["plain"](Posing(function)),
    }
)
def test_an_unclear_decorator_changes_no_key_where_it_cannot_have_added_an_argument(decorate):
    assert keys(decorate(lambda tenant, page=1: None), lock_key="tenant")("a") == "sync:a"
    assert keys(decorate(lambda tenant, page=1: None), lock_key=lambda tenant, page: page)("a") == "sync:1"
    assert keys(decorate(lambda region, tenant: None), lock_key="tenant")("eu", "a") == "sync:a"
    assert keys(decorate(lambda tenant, page=1: None))("a", 1) == digest_of(tenant="a", page=1)


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("return f(*args, never(), **kwargs)", lambda tenant, session: None),
        ("return f(*args, session=never(), **kwargs)", lambda tenant, *, session: None),
        ("kwargs['session'] = never()\nreturn f(*args, **kwargs)", lambda tenant, session: None),
    ],
)
def test_a_last_or_keyword_parameter_may_be_supplied(body, function):
    wrapped = decorator(body)(function)
    assert keys(wrapped)("a") == keys(wrapped)(tenant="a") != keys(wrapped)("b")
    assert keys(wrapped, lock_key="tenant")("a") == keys(wrapped, lock_key=lambda tenant: tenant)("a") == "sync:a"


@pytest.mark.parametrize(
    "body",
    [
        "kwargs.setdefault('region', never())\nreturn f(*args, **kwargs)",
        "if 'region' not in kwargs:\n kwargs['region'] = never()\nreturn f(*args, **kwargs)",
        "return f(*args, **{'region': never(), **kwargs})",
        "kwargs.update({'region': never()})\nreturn f(*args, **kwargs)",
        "kwargs = dict(kwargs, region=never())\nreturn f(*args, **kwargs)",
        "given = {'region': never()} | kwargs\nreturn f(*args, **given)",
    ],
)
def test_a_default_that_a_decorator_replaces_is_not_trusted(body):
    wrapped = decorator(body)(lambda tenant, page=1, region="eu": None)
    key = keys(wrapped)
    assert digest_of(tenant="a", page=1, region="eu") == key("a") == key("a", page=1) != key("a", region="eu")
    assert keys(wrapped, lock_key="tenant")("a") == "sync:a"
    with pytest.raises(ConfigurationError, match="send it by keyword"):
        keys(wrapped, lock_key="region")("a")


@each_of(
    {
        "named": decorator("return f(*args, **kwargs)", "trace, *args, **kwargs"),
        "sliced": decorator("return f(*args[1:], **kwargs)"),
        "popped": decorator("args = list(args)\nargs.pop(0)\nreturn f(*args, **kwargs)"),
        "split": decorator("_, *args = args\nreturn f(*args, **kwargs)"),
        "deleted": decorator("rest = list(args)\ndel rest[0]\nreturn f(*rest, **kwargs)"),
        "picked": decorator("return f(args[1], **kwargs)"),
        "class": lambda function: PASSING["plain"](KeepingFirst(function)),
    }
)
def test_a_consumed_first_argument_is_not_the_tenant(decorate):
    wrapped = decorate(lambda tenant=None, page=1: None)
    with pytest.raises(ConfigurationError, match="send it by keyword"):
        keys(wrapped, lock_key="tenant")("t", "a")
    assert keys(wrapped, lock_key="tenant")("t", tenant="a") == "sync:a"
    assert keys(wrapped, lock_key=lambda trace, tenant, page=1: tenant)("t", "a", 2) == "sync:a"
    key = keys(wrapped)
    assert len({key("t", 2), key("t", page=2), key("u", 2), key("t", 2, 3)}) == 4


@pytest.mark.parametrize("change", ["kwargs[never()] = 1", "kwargs.update(never())", "kwargs |= never()"])
def test_no_default_is_trusted_if_any_keyword_may_be_supplied(change):
    key = keys(decorator(f"{change}\nreturn f(*args, **kwargs)")(lambda user, tenant=None: None), lock_key="tenant")
    assert key("u", "a") == "sync:a"
    with pytest.raises(ConfigurationError, match="send it by keyword"):
        key("u")


def test_a_keyword_that_the_decorator_was_told_is_the_only_one_that_it_supplies():
    def provide(function, name="db"):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            kwargs[name] = never()
            return function(*args, **kwargs)

        return wrapper

    assert keys(provide(lambda tenant, page=1, db=None: None), lock_key="page")("a") == "sync:1"
    with pytest.raises(ConfigurationError, match="send it by keyword"):
        keys(provide(lambda tenant, page=1, db=None: None), lock_key="db")("a")


def test_a_wrappers_own_default_is_not_taken_for_the_functions():
    key = keys(decorator("return f(tenant, page)", "tenant, page=5")(lambda tenant, page=1: None))
    assert key("a") != key("a", 1)


def test_a_parameter_may_be_supplied_in_the_middle_or_at_the_end():
    middle = decorator("return f(tenant, never(tenant), *args, **kwargs)", "tenant, *args, **kwargs")
    wrapped = middle(lambda tenant, db=None, page=1: None)
    assert keys(wrapped, lock_key=["tenant", "page"])("a", 2) == "sync:a,2"
    assert keys(wrapped)("a") == keys(wrapped)("a", 1) == digest_of(tenant="a", db=None, page=1)
    end = decorator("return f(region.lower(), tenant.lower(), never())", "region, tenant")
    assert keys(end(lambda region, tenant, db=None: None), lock_key="tenant")("eu", "a") == "sync:a"


def test_arguments_that_change_places_are_not_taken_for_each_other():
    swapped = decorator("return f(tenant, page)", "page, tenant")(lambda tenant, page: None)
    with pytest.raises(ConfigurationError, match="send it by keyword"):
        keys(swapped, lock_key="tenant")(2, "a")


def test_the_task_is_no_consumed_argument_whatever_a_wrapper_calls_it():
    outer = decorator("return f(task, *args, **kwargs)", "task, *args, **kwargs")
    wrapped = outer(UNCLEAR["helper"](lambda self, tenant, page=1: None))
    assert keys(wrapped, bind=True, lock_key="tenant")("a") == "sync:a"


@pytest.mark.parametrize(
    ("decorate", "lock_key"),
    [
        (UNCLEAR["helper"], lambda **named: named.get("tenant")),
        (UNCLEAR["helper"], lambda *args: args),
        (UNCLEAR["helper"], lambda *, full, page=None: page),
        (lambda function: function, lambda customer=None: customer),
    ],
)
def test_a_key_function_is_never_called_without_the_arguments_that_it_asks_for(decorate, lock_key):
    key = keys(decorate(lambda tenant, page=1, size=1, full=False: None), lock_key=lock_key)
    with pytest.raises(ConfigurationError, match="take the arguments as they are sent"):
        key("a", 2, full=True)


def test_a_consumed_keyword_counts():
    consuming = decorator("never(kwargs.pop('shard', 0))\nreturn f(*args, **kwargs)")
    key = keys(consuming(lambda: None))
    assert len({key(), key(shard=1), key(shard=2)}) == 3
    assert key() == "sync"
    for lock_key in ("tenant", lambda tenant: tenant):
        assert keys(consuming(lambda tenant: None), lock_key=lock_key)("a", shard=2) == "sync:a"


def test_behind_a_decorator_without_wraps_only_a_function_can_pick_an_argument():
    wrapped = decorator("return f(0, *args, **kwargs)", wraps="")(with_session())
    assert keys(wrapped)("a", page=2) == digest_of(args=["a"], kwargs={"page": 2})
    assert keys(wrapped, lock_key=lambda tenant, page=1: tenant)("a", 2) == "sync:a"
    with pytest.raises(ConfigurationError, match=r"give it functools\.wraps"):
        keys(wrapped, lock_key="tenant")("a")


def test_the_parameters_that_collect_arguments_can_be_named_behind_a_decorator():
    key = keys(SUPPLYING["plain"](lambda session, tenant, *ids, **more: None), lock_key=["ids", "more"])
    assert key("a", 1, 2, x=3) == 'sync:[1,2],{"x":3}'


def test_a_stated_signature_is_believed():
    wrapped = UNCLEAR["added"](with_session())
    wrapped.__signature__ = inspect.signature(lambda tenant, page=1: None)
    assert keys(PASSING["plain"](wrapped), lock_key="page", typing=False)("a") == "sync:1"


@pytest.mark.parametrize("options", [{}, {"autoretry_for": [OSError]}, {"pydantic": True}], ids=str)
def test_celerys_own_wrappers_change_no_key(options):
    def sync(self, region, tenant, page=1):
        pass

    assert keys(sync, bind=True, lock_key="tenant", **options)("eu", "a") == "sync:a"
    supply = decorator("return f(self, never(), *args, **kwargs)", "self, *args, **kwargs")
    assert keys(supply(sync), bind=True, lock_key="tenant", **options)("a", 2) == "sync:a"


class SupplyingToRun(SingletonTask):
    def __call__(self, *args, **kwargs):
        return self.run("session", *args, **kwargs)


class SupplyingToSuper(SingletonTask):
    def __call__(self, *args, **kwargs):
        call_it(print, self.name, self.run, *args)
        return super().__call__("session", *args, **kwargs)


class PassingToSupplying(SupplyingToSuper):
    def __call__(self, *args, **kwargs):
        return SupplyingToSuper.__call__(self, *args, **kwargs)


class Stripping(SingletonTask):
    def __call__(self, trace, *args, user=None, **kwargs):
        return super().__call__(*args, **kwargs)


class RunningALoop(SingletonTask):
    def __call__(self, *args, **kwargs):
        return asyncio.run(self.run(*args, **kwargs))


class RunningAProgram(SingletonTask):
    def __call__(self, *args, **kwargs):
        subprocess.run([never()], check=True)
        return super().__call__(*args, **kwargs)


@pytest.mark.parametrize("base", [RunningALoop, RunningAProgram])
def test_only_the_tasks_own_run_counts_as_a_call_of_it(base):
    assert keys(lambda region, tenant, page=1: None, base=base, lock_key="tenant")("eu", "a") == "sync:a"


@pytest.mark.parametrize("base", [SupplyingToRun, SupplyingToSuper, PassingToSupplying])
def test_a_base_class_may_supply_an_argument(app, base):
    def sync(session, tenant, page=1):
        return task.lock_status(tenant=tenant).key, len(task.lock_status(tenant=tenant).holders)

    task = as_task(app, sync, name="sync", base=base, typing=False, lock_key="tenant", lock_on_conflict="drop")
    assert task("a") == task.apply(["a", 2]).get() == ("sync:a", 1)


def test_a_base_class_may_strip_arguments():
    key = keys(lambda tenant, page=1: None, base=Stripping, lock_key="tenant")
    assert key("t", tenant="a", user="u") == "sync:a"
    with pytest.raises(ConfigurationError, match="send it by keyword"):
        key("t", "a")


def test_a_class_based_task_may_have_a_decorated_run(app):
    class Sync(SingletonTask):
        name, lock_key = "sync", ("tenant", "page")

        @decorator("return f(self, never(), *args, **kwargs)", "self, *args, **kwargs")
        def run(self, session, tenant, page=1):
            pass

    assert app.register_task(Sync()).lock_status("a").key == "sync:a,1"


def test_a_call_that_cannot_fit_an_undecorated_task_is_still_a_type_error():
    with pytest.raises(TypeError, match="tenant"):
        keys(lambda tenant: None)()


class ByMethod(SingletonTask):
    def lock_key(self, *args):
        return f"{self.lock_name}-{args[0]}"


class ByMethodOfTask(SingletonTask):
    def lock_key(this, tenant, **_):
        return f"{this.lock_name}-{tenant}"


class ByFunction(SingletonTask):
    def lock_key(first, page):
        return f"sync-{first}"


class ByStaticMethod(SingletonTask):
    lock_key = staticmethod(lambda *args: f"sync-{args[0]}")


class ByClassMethod(SingletonTask):
    @classmethod
    def lock_key(cls, tenant, page):
        return f"{cls.lock_name}-{tenant}"


class ByPartial(SingletonTask):
    lock_key = functools.partial("{}-{}".format, "sync")


@pytest.mark.parametrize("base", [ByMethod, ByMethodOfTask, ByFunction, ByStaticMethod, ByClassMethod, ByPartial])
def test_a_key_method_is_bound_and_other_functions_are_not(base):
    key = keys(lambda tenant, page=1: None, base=base)
    assert key("a") == key(tenant="a", page=2) == "sync:sync-a"


def test_a_key_method_may_take_only_the_positional_arguments():
    assert keys(lambda tenant, *, full=False: None, base=ByMethod)("a") == "sync:sync-a"
