"""Makes users' text safe to use as a key, or to print."""

import hashlib

_LONGEST_KEY = 200


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def digest(text: str) -> str:
    return hashlib.blake2b(to_bytes(text), digest_size=16).hexdigest()


def shorten(key: str) -> str:
    """Return a short key as it is. A long one is cut, and ends in a digest of the whole."""
    encoded = to_bytes(key)
    if len(encoded) <= _LONGEST_KEY:
        return key
    return f"{encoded[: _LONGEST_KEY - 40].decode('utf-8', 'ignore')}...#{digest(key)}"


def sentence(text: str) -> str:
    """Errors have no full stop. Their first letter stays as it is, since it may belong to a key."""
    return text if text.endswith((".", "?")) else f"{text}."


def printable(text: str) -> str:
    """Escape control characters, so that the text cannot forge a log line or control a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
