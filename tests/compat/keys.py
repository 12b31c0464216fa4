"""Calls of many kinds, and the keys that the code gives them."""

import dataclasses
import enum
import uuid
from datetime import date, datetime, timezone
from decimal import Decimal

import pydantic

from celery_dblock import SingletonTask
from tests.support.racing import app_on, as_task


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int


class Login(pydantic.BaseModel):
    name: str
    secret: pydantic.SecretStr


VALUES = {
    "word": "acme",
    "address": "a.b-c@d/e",
    "word that is JSON": "null",
    "digits": "42",
    "empty text": "",
    "punctuation": 'a,b "c"',
    "not ASCII": "é\0\ud800😀",
    "long text": "é" * 300,
    "whole number": 42,
    "huge number": 10**30,
    "fraction": 1.5,
    "infinity": float("inf"),
    "true": True,
    "none": None,
    "list": [1, (2, "a")],
    "dict": {"b": 1, "a": None, "$c": 2},
    "dict by number": {1: "a"},
    "set": {"b", "a"},
    "bytes": b"\xff",
    "date": date(2030, 1, 2),
    "time": datetime(2030, 1, 2, 3, 4, tzinfo=timezone.utc),
    "uuid": uuid.UUID(int=1),
    "decimal": Decimal("1.10"),
    "enum": Colour.RED,
    "object": Point(1),
    "class": Point,
    "model": Login(name="a", secret="b"),
}
WAYS = {
    "all arguments": {"lock_key": "*"},
    "none": {"lock_key": []},
    "one name": {"lock_key": "tenant"},
    "two names": {"lock_key": ["region", "tenant"]},
    "function": {"lock_key": lambda tenant, **_: (tenant, 1)},
    "named, with pickle": {"lock_key": "tenant", "lock_name": "shared", "serializer": "pickle"},
}


def spell_keys():
    def sync(tenant, region="eu", *rest, force=False, **more):
        pass

    keys = {}
    for way, options in WAYS.items():
        task = as_task(app_on("memory://"), sync, name="sync", base=SingletonTask, lock_on_conflict="drop", **options)
        keys[way] = {name: task.lock_status(value).key for name, value in VALUES.items()}
    return keys
