"""Wrong options and settings, the default store, and the errors."""

import pickle
from datetime import timedelta
from decimal import Decimal
from functools import partial

import pytest
from celery import Celery

import celery_dblock
from celery_dblock import ConfigurationError, LockBusy, SingletonTask, TaskDropped, ThrottledTask, lock
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import SECOND
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest

RATE = {"lock_rate": "1/s"}


def define(app, base, options):
    return as_task(app, lambda tenant, payload=None: "ran", name="sync", base=base, **options)


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        (SingletonTask, {"lock_interval": "soon"}, "lock_interval='soon' is not valid: give a number of seconds"),
        (SingletonTask, {"lock_interval": 0}, "above zero"),
        (SingletonTask, {"lock_ttl": 0.5}, "lock_ttl=0.5 is not valid: give at least 1 s"),
        (SingletonTask, {"lock_concurrency": 1001}, "from 1 to 1000"),
        (SingletonTask, {"lock_concurrency": True}, "from 1 to 1000"),
        (SingletonTask, {"lock_on_conflict": "skip"}, "give one of 'drop', 'return_none'"),
        (SingletonTask, {"lock_on_store_error": "ignore"}, "give one of 'defer', 'run', 'fail'"),
        (SingletonTask, {"lock_unique": 1}, "give one of False, True, 'raise'"),
        (SingletonTask, {"lock_name": ""}, "give the lock a name"),
        (SingletonTask, {"lock_timeout": 5}, "no option lock_timeout"),
        (SingletonTask, {"lock_keys": lambda tenant: 1}, "did you mean lock_key"),
        (SingletonTask, {"lock_key": "tennant"}, "'tennant' is no parameter of the task, which has tenant, payload"),
        (SingletonTask, {"lock_key": None}, "a list of names, or a function"),
        (SingletonTask, {"lock_key": "tenant"}, "leaves out an argument.*set lock_on_conflict"),
        (SingletonTask, {"lock_key": lambda *_: 1}, "leaves out an argument"),
        (SingletonTask, {"lock_name": "shared"}, "lock_name shares the lock.*set lock_on_conflict"),
        (SingletonTask, {"lock_debounce": 1}, "lock_debounce must be told.*set lock_key"),
        (SingletonTask, {"lock_debounce": 1, "lock_unique": True, "lock_key": []}, "remove one of them"),
        (SingletonTask, {"lock_debounce_max": 1}, "set lock_debounce"),
        (SingletonTask, {"lock_debounce": 2, "lock_debounce_max": 1, "lock_key": []}, "shorter than"),
        (SingletonTask, {"once": {"graceful": True}}, "celery-once: use lock_unique"),
        (SingletonTask, {"unique_on": ["tenant"]}, "celery-singleton: use lock_key"),
        (SingletonTask, {"raise_on_duplicate": True}, 'lock_unique="raise"'),
        (SingletonTask, {"lock_expiry": 60}, "lock_ttl"),
        (ThrottledTask, {}, "limits nothing"),
        (ThrottledTask, {"lock_rate": "fast"}, "100/m"),
        (ThrottledTask, {**RATE, "lock_unique": True}, "lock_unique must be told"),
        (ThrottledTask, {**RATE, "lock_on_conflict": "coalesce"}, 'coalesce" must be told'),
    ],
)
def test_a_wrong_option_names_the_task_and_the_remedy_on_each_use(app, base, options, message):
    task = define(app, base, options)
    for use in (task, task.delay, task.lock_status):
        with pytest.raises(ConfigurationError, match=f"Task sync: .*{message}"):
            use("acme")


@pytest.mark.parametrize(
    ("base", "options"),
    [
        (SingletonTask, {"lock_key": ["payload", "tenant"]}),
        (SingletonTask, {"lock_key": "tenant", "lock_on_conflict": " Drop"}),
        (SingletonTask, {"lock_key": "tenant", "lock_unique": True}),
        (ThrottledTask, {**RATE, "lock_key": (), "lock_unique": "raise"}),
        (ThrottledTask, {**RATE, "lock_name": "shared"}),
    ],
)
def test_options_that_say_what_they_want_are_accepted(app, base, options):
    assert define(app, base, options)("acme") == "ran"


def test_unique_cannot_share_a_result_over_rpc(make_app):
    with pytest.raises(ConfigurationError, match="rpc://"):
        define(make_app(result_backend="rpc://"), SingletonTask, {"lock_unique": True}).delay("acme")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dblock_ttl": 0}, "dblock_ttl=0 is not valid"),
        ({"dblock_catchup": "some"}, "give one of 'latest'"),
        ({"dblock_table": "locks; DROP TABLE x"}, "a plain name"),
        ({"dblock_create_table": "no"}, "True or False"),
        ({"dblock_backnd": "x"}, "did you mean dblock_backend"),
        ({"dblock_backend": "mongodb://localhost"}, "give a mysql, postgresql"),
        ({"dblock_backend": "sqlite://"}, "needs a file"),
        ({"dblock_backend": "postgresql+psycopg2cffi://localhost/x"}, "psycopg2cffi is not installed"),
        ({"dblock_backend": "sentinel://localhost"}, "master_name"),
        ({"dblock_backend": "redis://localhost:1/zero"}, "must be numbers"),
        ({"dblock_backend": "redis://localhost:1;redis://localhost:2"}, "cannot share locks"),
        ({"dblock_backend": "redis://localhost:1", "dblock_backend_options": {"colour": 1}}, "colour"),
        ({"dblock_backend": "sqlite:///x", "dblock_backend_options": {"colour": 1}}, "colour"),
    ],
)
def test_a_wrong_setting_is_named(make_app, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        store_for(make_app(**settings))


@pytest.mark.parametrize(
    "wrong", [{"name": ""}, {"ttl": 0}, {"wait": -1}, {"concurrency": None}, {"rate": "x"}], ids=str
)
def test_a_wrong_argument_to_lock_is_named(app, wrong):
    with pytest.raises(ConfigurationError, match=next(iter(wrong))), lock(**{"name": "key", "app": app, **wrong}):
        pass


def chosen(**settings):
    app = Celery(set_as_current=False)
    app.conf.update(settings)
    return store_for(app)


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({"broker_url": "redis://broker/1", "task_always_eager": True}, "memory://"),
        ({"broker_url": "memory://"}, "memory://"),
        ({"broker_url": "redis://broker/1", "result_backend": "redis://results"}, "redis://broker/1"),
        ({"broker_url": "sqla+mysql://broker/app"}, "mysql://broker/app"),
        ({"broker_url": "amqp://", "result_backend": "redis://results/2"}, "redis://results/2"),
        ({"broker_url": "amqp://", "result_backend": "redis://", "redis_host": "results"}, "redis://results:6379/0"),
        ({"broker_url": "amqp://", "result_backend": "db+postgresql://results/app"}, "postgresql://results/app"),
        (
            {"broker_url": "filesystem://", "broker_transport_options": {"data_folder_out": "/srv/mail/out"}},
            "sqlite:////srv/mail/celery-dblock.sqlite",
        ),
    ],
)
def test_the_default_store_is_one_that_the_app_already_has(settings, label):
    assert chosen(**settings).backend.label == label


@pytest.mark.parametrize("results", [None, "rpc://", "db+sqlite:///results.db"])
def test_no_store_is_chosen_that_would_not_lock_across_hosts(results):
    with pytest.raises(ConfigurationError, match="Set dblock_backend"):
        chosen(broker_url="amqp://", result_backend=results)


def test_the_environment_overrides_the_setting(monkeypatch):
    monkeypatch.setenv("CELERY_DBLOCK_BACKEND", "redis://from-the-environment")
    assert chosen(dblock_backend="memory://").backend.label == "redis://from-the-environment"


def test_deferrals_stay_under_half_the_visibility_timeout():
    assert (
        chosen(broker_url="memory://", broker_transport_options={"visibility_timeout": 20}).settings.max_delay
        == 10 * SECOND
    )


def test_each_app_has_its_own_store(make_app):
    with lock("key", app=make_app()) as first, lock("key", app=make_app()) as second:
        assert first.token
        assert second.token


@pytest.mark.parametrize(
    "name", [name for name in celery_dblock.__all__ if name.endswith(("Error", "Busy", "Lost", "able", "Dropped"))]
)
@pytest.mark.parametrize("serializer", ["json", "pickle"])
def test_errors_survive_pickle_and_the_result_backend(make_app, name, serializer):
    kind = getattr(celery_dblock, name)
    error = kind("why", "key", "held", "id", 1.5) if kind in (LockBusy, TaskDropped) else kind("why")
    app = make_app(result_backend="cache+memory://", result_serializer=serializer, accept_content=[serializer])
    app.backend.mark_as_failure(name + serializer, error)
    for copy in (pickle.loads(pickle.dumps(error)), app.AsyncResult(name + serializer).result):
        assert isinstance(copy, celery_dblock.DblockError)
        assert (type(copy), str(copy), vars(copy)) == (kind, "why", vars(error))


ABSURD = {
    "too big for a float": 10**400,
    "too big to print": 10**5000,
    "far below zero": -(10**5000),
    "infinity": float("inf"),
    "not a number": float("nan"),
    "huge Decimal": Decimal("1e999999"),
    "signalling Decimal": Decimal("sNaN"),
    "many digits": "9" * 10**6,
    "many digits a second": "9" * 5000 + "/s",
    "many terms": "1s" * 10**5 + "!",
    "next to nothing a second": "0." + "0" * 50 + "1/s",
    "longest timedelta": timedelta.max,
    "list of huge numbers": [10**5000],
}


@pytest.mark.parametrize("value", ABSURD.values(), ids=list(ABSURD))
def test_an_absurd_value_is_a_short_error_with_a_remedy(make_app, value):
    def refusal(name, use):
        with pytest.raises(ConfigurationError, match=f"{name}.* is not valid: .*(give|no parameter)") as raised:
            use()
        assert len(str(raised.value)) < 700

    app = make_app()
    for name in ("lock_interval", "lock_rate", "lock_concurrency", "lock_ttl", "lock_on_conflict", "lock_key"):
        refusal(name, as_task(app, lambda: None, name=name, base=SingletonTask, **{name: value}))
    for name in ("dblock_ttl", "dblock_timeout", "dblock_max_delay", "dblock_table"):
        refusal(name, partial(store_for, make_app(**{name: value})))
    refusal("visibility_timeout", partial(store_for, make_app(broker_transport_options={"visibility_timeout": value})))


@pytest.mark.parametrize("name", ["interval", "rate", "ttl", "wait", "concurrency"])
@pytest.mark.parametrize("value", [10**400, "9" * 10**6], ids=["number", "text"])
def test_an_absurd_argument_to_lock_is_a_short_error(app, name, value):
    with pytest.raises(ConfigurationError, match=name) as raised, lock("key", app=app, **{name: value}):
        pass
    assert len(str(raised.value)) < 700


def test_a_timeout_that_no_socket_can_take_is_refused():
    with pytest.raises(ConfigurationError, match="give at most 24 days"):
        chosen(broker_url="memory://", dblock_timeout="52 weeks")


@pytest.mark.parametrize("seconds", ["3600", 2**63 - 1, 0, None])
def test_a_visibility_timeout_may_be_text_or_stand_for_never(seconds):
    options = {"visibility_timeout": seconds}
    assert chosen(broker_url="memory://", broker_transport_options=options).settings.max_delay == 300 * SECOND
