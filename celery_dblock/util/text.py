"""Users' text, made fit for a key or a terminal."""

import hashlib
import json
from collections.abc import Callable

_LONGEST_KEY = 200


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def json_encoder(sort_keys: bool) -> Callable[[object], str]:
    """Compact, in ASCII. `json.dumps` sets its C encoder up anew for each call, which costs more than a record does."""
    plain = json.JSONEncoder(separators=(",", ":"), sort_keys=sort_keys, check_circular=False)
    try:
        make, quote = vars(json.encoder)["c_make_encoder"], json.encoder.encode_basestring_ascii
        encode = make(None, plain.default, quote, None, ":", ",", sort_keys, False, True)
    except (KeyError, TypeError):
        return plain.encode
    return lambda value: "".join(encode(value, 0))


def digest(text: str) -> str:
    return hashlib.blake2b(to_bytes(text), digest_size=16).hexdigest()


def shorten(key: str) -> str:
    """The key itself, or if it is long, its start and a digest of all of it."""
    encoded = to_bytes(key)
    if len(encoded) <= _LONGEST_KEY:
        return key
    return f"{encoded[: _LONGEST_KEY - 40].decode('utf-8', 'ignore')}...#{digest(key)}"


def printable(text: str) -> str:
    """Text with control characters spelled out, so that it can forge no log line and steer no terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
