"""Works out the keys of a task's call, and its limits at each of them."""

from collections.abc import Callable, Sequence
from typing import Any

from celery_dblock.locks.limit import Limit
from celery_dblock.locks.needs import Caps, Needs, OfCall, SharedLimit, needs_of
from celery_dblock.policy.model import Limits
from celery_dblock.tasks import Args, CeleryTask, Kwargs
from celery_dblock.tasks.arguments import ArgumentFunction, Parameters
from celery_dblock.tasks.keys import KeyMaker
from celery_dblock.util.text import digest


class NeedsMaker:
    """Call it with a call's args and kwargs. That calls the user's functions, and raises what they do.

    `limits` are the task's own, without its `functions`. `own_key` is None for a task that only has shared limits.
    """

    def __init__(
        self,
        task: CeleryTask,
        limits: Limits,
        functions: dict[str, Callable[..., object]],
        own_key: KeyMaker | None,
        listed: Sequence[Limit],
    ) -> None:
        self._about, self.own_key = f"Task {task.name}: ", own_key

        def bind(option: str, function: Callable[..., object]) -> OfCall:
            (bound := ArgumentFunction(Parameters(task), option, function)).check()
            return bound

        def key_maker(option: str, limit: Limit) -> KeyMaker:
            if callable(limit.key):
                bind(option, limit.key)
            return KeyMaker(task, limit.name, limit.key, option)

        self.shared = [SharedLimit.checked(self._about, limit, limits, bind, key_maker) for limit in listed]
        self.own = Caps(self._about, "lock_", limits, functions, bind)
        self.has_functions = self.own.has_functions or any(each.caps.has_functions for each in self.shared)
        self.main_key: Callable[[Args, Kwargs], str] = own_key or self.shared[0].key
        described = (
            self.own,
            bool(own_key),
            [(each.limit.name, _spelling(each.limit.key), each.caps) for each in self.shared],
        )
        self.limits = limits._replace(definition=digest(repr(described))[:8]) if listed or functions else limits
        """What is known of the limits without a call."""

    def __call__(self, args: Args, kwargs: Kwargs) -> Needs:
        if not self.limits.definition:
            return Needs(self.main_key(args, kwargs), self.limits)
        own = (self.own_key(args, kwargs), self.own(args, kwargs)) if self.own_key else None
        return needs_of(self._about, own, self.shared, args, kwargs)

    def keys(self, args: Args, kwargs: Kwargs) -> list[str]:
        """Return a call's keys, the main one first. This calls no function other than those for keys."""
        return list(dict.fromkeys([self.main_key(args, kwargs), *(each.key(args, kwargs) for each in self.shared)]))


def _spelling(key: Any) -> object:
    return "a function" if callable(key) else key
