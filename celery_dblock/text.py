"""Users' text, made fit for a key or a terminal."""

import hashlib

_LONGEST_KEY = 200


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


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
