"""One call is one key, and different values never share one. Keys are stored, so their spelling may not change."""

import dataclasses
import enum
import pickle
import threading
import uuid
from datetime import date, datetime, timezone
from decimal import Decimal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils import json

from celery_dblock import ConfigurationError, SingletonTask
from tests.support.racing import app_on, as_task

pytestmark = pytest.mark.oldest


def sync(tenant, region="eu", *, force=False):
    pass


def keys(function=sync, **options):
    options = {"name": "sync", "base": SingletonTask, "lock_on_conflict": "drop", **options}
    task = as_task(app_on("memory://"), function, **options)
    return lambda *args, **kwargs: task.lock_status(*args, **kwargs).key


@pytest.mark.parametrize("lock_key", ["*", ["tenant", "region"], lambda tenant, region, force: (tenant, region)])
def test_positional_keyword_and_default_are_one_key(lock_key):
    key = keys(lock_key=lock_key)
    assert key("a") == key("a", "eu") == key(region="eu", tenant="a") == key("a", force=False) != key("a", "us")


@pytest.mark.parametrize(
    ("lock_key", "args", "spelled"),
    [
        ([], ["a"], "sync"),
        ("tenant", ["acme"], "sync:acme"),
        (["tenant", "region"], [42], "sync:42,eu"),
        ("tenant", ["42"], 'sync:"42"'),
        ("tenant", ["a,b"], 'sync:"a,b"'),
        ("tenant", [{"b": 1, "a": None}], 'sync:{"a":null,"b":1}'),
        ("tenant", [date(2030, 1, 2)], 'sync:{"$date":"2030-01-02"}'),
        (lambda tenant, **rest: tenant.lower(), ["ACME"], "sync:acme"),
        ("*", ["secret"], "sync:#7bb946c7ab0dac89290fecd3ed840533"),
    ],
)
def test_keys_are_spelled_as_documented(lock_key, args, spelled):
    assert keys(lock_key=lock_key)(*args) == spelled


def test_long_values_are_shortened_and_stay_distinct():
    key = keys(lock_key="tenant")
    assert key("x" * 5000 + "a") != key("x" * 5000 + "b")
    assert key("x" * 5000).startswith("sync:xxx")
    assert len(key("é" * 5000).encode()) <= 200


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
scalars |= st.dates() | st.datetimes() | st.uuids() | st.decimals(allow_nan=False)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@pytest.fixture
def by_value_and_by_all():
    return keys(lock_key="tenant"), keys()


@given(values)
def test_a_key_is_the_same_after_the_serializer(by_value_and_by_all, value):
    for key in by_value_and_by_all:
        assert key(value) == key(json.loads(json.dumps(value)))


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Point:
    x: int


def test_values_that_look_alike_have_different_keys():
    one = uuid.UUID(int=1)
    alike = [1, 1.0, True, "1", "true", "True", b"1", Decimal(1), None, "null", "", [], {}, [1], [[1]], ["1"], {1}]
    alike += [one, str(one), date(2030, 1, 1), "2030-01-01", {"$date": "2030-01-01"}, datetime(2030, 1, 1)]
    alike += [datetime(2030, 1, 1, tzinfo=timezone.utc), Colour.RED, Colour.BLUE, Point(1), Point(2), {"x": 1}]
    alike += [{1: 1}, {"1": 1}, "a", "A", "a ", '"a"']
    key = keys(lock_key="tenant", serializer="pickle")
    assert len({key(value) for value in alike}) == len(alike)
    assert [key(pickle.loads(pickle.dumps(value))) for value in alike] == [key(value) for value in alike]
    pair = keys(lock_key=["tenant", "region"])
    assert pair("a,b", "c") != pair("a", "b,c")


class Order(pydantic.BaseModel):
    number: int
    due: date | None = None


def test_a_pydantic_model_and_its_dict_are_one_key():
    def ship(order: Order):
        pass

    for key in (keys(ship, pydantic=True), keys(ship, pydantic=True, lock_key=lambda order: order.number)):
        assert key(Order(number=1)) == key({"number": "1"}) != key({"number": 2})


class Login(pydantic.BaseModel):
    secret: pydantic.SecretStr
    roles: set[str] = pydantic.Field(default_factory=set)
    trace: uuid.UUID = pydantic.Field(default_factory=uuid.uuid4)


def test_a_models_secrets_count_unseen_and_its_random_defaults_do_not():
    def enter(login: Login):
        pass

    key = keys(enter, pydantic=True, lock_key="login")
    assert key({"secret": "hunter2"}) == key({"secret": "hunter2", "roles": []}) != key({"secret": "other"})
    assert "hunter2" not in key({"secret": "hunter2"})


def test_bound_and_autoretry_tasks_have_the_same_keys():
    bound = keys(lambda self, tenant, region="eu", *, force=False: None, bind=True, autoretry_for=[OSError])
    assert bound("a") == keys()("a")


def test_an_argument_that_cannot_be_a_key_is_named_with_the_remedy():
    with pytest.raises(ConfigurationError, match="leave it out with lock_key"):
        keys()(threading.Lock())
