"""Lets a rule be a plain function that changes an object."""

from collections.abc import Callable
from typing import Any, TypeVar

from celery_dblock.stores.store import Data, Rule

T = TypeVar("T")


class Draft:
    """A rule's private copy of a record. A change replaces an attribute, and never alters one in place."""

    def __init__(self, data: Data, now: int) -> None:
        raise NotImplementedError

    def encode(self, now: int) -> tuple[Data, int]:
        """The data, and when it expires."""
        raise NotImplementedError

    @classmethod
    def rule(cls, change: Callable[..., T], *arguments: Any) -> Rule[T]:
        """Make a store's rule of ``change(draft, now, *arguments)``. It writes only if the draft was changed."""

        def rule(data: Data, now: int) -> tuple[T, Data | None, int]:
            draft = cls(data, now)
            before = draft.__dict__.copy()
            verdict = change(draft, now, *arguments)
            return (verdict, None, 0) if draft.__dict__ == before else (verdict, *draft.encode(now))

        return rule
