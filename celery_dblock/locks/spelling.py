"""Spells a value as text that is the same before and after the serializer. Keys are stored, so this must not change."""

import inspect
import json
import re
from collections.abc import Mapping
from typing import Any

from kombu.utils.json import JSONEncoder

from celery_dblock.util.text import digest, shorten

SCALARS = frozenset({str, int, float, bool, type(None)})
# A word that cannot be mistaken for another JSON value needs no quotes, which keeps keys easy to type.
_BARE = re.compile(r"(?!(?:true|false|null|NaN|Infinity)\Z)[A-Za-z_][\w.@/-]*", re.ASCII)
spell = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def worded_key(name: str, values: list[Any]) -> str:
    """Make a key of plain values, for people to read."""
    words = (value if isinstance(value, str) and _BARE.fullmatch(value) else spell(value) for value in values)
    return shorten(f"{name}:{','.join(words)}")


def digest_key(name: str, spelled: str) -> str:
    """Make a key of all of a call's arguments. It has only their digest, since they can be secret."""
    return shorten(f"{name}:#{digest(spelled)}")


def to_plain(value: Any, text_keys: bool) -> Any:
    """Convert a value to plain JSON. A type that JSON lacks becomes a dict such as {"$date": ...}.

    A real dict cannot look like that, because `_dict_key` escapes the "$". With `text_keys`, a dict's keys become text,
    as they do in the JSON serializer.
    """
    if type(value) in SCALARS:
        return value
    if isinstance(value, dict | Mapping):
        return {_dict_key(key, text_keys): to_plain(item, text_keys) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item, text_keys) for item in value]
    if isinstance(value, str | int | float):
        return json.loads(spell(value))
    if isinstance(value, set | frozenset):
        return {"$set": sorted(spell(to_plain(item, text_keys)) for item in value)}
    if isinstance(value, type) or inspect.isroutine(value):
        return {"$name": f"{value.__module__}.{value.__qualname__}"}
    if hasattr(value, "model_dump"):
        # Not model_dump(), which makes all secrets look equal, and lists a set in any order.
        return to_plain(dict(value), text_keys)
    if hasattr(value, "get_secret_value"):
        return {"$secret": digest(spell(to_plain(value.get_secret_value(), text_keys)))}
    try:
        encoded = JSONEncoder().default(value)
    except TypeError:
        # Only pickle can send this value, so tell it from others by what pickle would keep.
        recipe = value.__reduce_ex__(4)
        parts = recipe if isinstance(recipe, str) else [*recipe[:3], *(list(rest or ()) for rest in recipe[3:5])]
        return {"$object": to_plain(parts, text_keys=False)}
    if isinstance(encoded, dict) and encoded.keys() == {"__type__", "__value__"}:
        return {f"${encoded['__type__']}": to_plain(encoded["__value__"], text_keys)}
    return to_plain(encoded, text_keys)


def _dict_key(key: object, text_keys: bool) -> str:
    plain = key if type(key) is str else to_plain(key, text_keys)
    if isinstance(plain, str):
        return f"${plain}" if plain.startswith("$") else plain
    return spell(plain) if text_keys else f"$key:{spell(plain)}"
