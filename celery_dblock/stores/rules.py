"""A rule is a pure function that the store applies to one record atomically."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from celery_dblock.stores.base import Record

T = TypeVar("T")
P = ParamSpec("P")

Data = dict[str, Any]
"""A record's body, as decoded from JSON."""

Rule = Callable[[Data, int], tuple[T, Data | None, int]]
"""Takes a record's data and the time. Returns a result, the new data or None to write nothing, and when that expires.

A rule may run many times for one update. If the reply to its write is lost, it runs again on what it wrote. Its time
is the store's clock, which can step back.
"""

Revision = Callable[[Data, Record, int], tuple[T, Data | None, int, int]]
"""A rule that also sees the stored record, and also returns the version of its write, which must be a higher one."""


class Decoded(Protocol):
    """A record's data as an object. A change must replace an attribute, and never alter one in place."""

    def encode(self, now: int) -> tuple[Data, int]:
        """Return the data, and when it expires."""


D = TypeVar("D", bound=Decoded)


def as_rule(
    decode: Callable[[Data, int], D], change: Callable[Concatenate[D, int, P], T], *args: P.args, **kwargs: P.kwargs
) -> Rule[T]:
    """Make a rule of ``change(decoded, now, *args)``. The rule writes only if that has changed the decoded object."""

    def rule(data: Data, now: int) -> tuple[T, Data | None, int]:
        decoded = decode(data, now)
        before = vars(decoded).copy()
        result = change(decoded, now, *args, **kwargs)
        return (result, None, 0) if vars(decoded) == before else (result, *decoded.encode(now))

    return rule
