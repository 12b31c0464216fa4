"""Works out what one call needs: its keys, and its limits at each."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks.limit import Limit
from celery_dblock.policy.model import Attempt, Limits, parse_concurrency
from celery_dblock.util.units import brief, parse_duration, parse_rate

MOST_LIMITS = 8
_HIGHEST_COST = 2**53

OfCall = Callable[[Sequence[Any], Any], Any]
"""A function of a call's args and kwargs."""

Binder = Callable[[str, Callable[..., object]], OfCall]
"""Takes the name of an option and the user's function for it."""


class Needs(NamedTuple):
    key: str
    """The main key: the task's own, or else that of its first limit."""
    limits: Limits
    others: tuple[tuple[str, Limits], ...] = ()
    """The other keys in their order, with the limits at each."""
    listed: tuple[tuple[Limit, str], ...] = ()
    """Each shared limit, with its key."""

    @classmethod
    def of(cls, key: str, attempt: Attempt) -> "Needs":
        return cls(key, attempt.limits, attempt.others)

    @property
    def keys(self) -> list[str]:
        return [self.key, *(key for key, _ in self.others)]

    @property
    def at_each_key(self) -> list[tuple[str, Limits]]:
        return [(self.key, self.limits), *self.others]

    def key_of(self, limit: object) -> str:
        for listed, key in self.listed:
            if listed == limit:
                return key
        shown = f"The limit {limit.name}" if isinstance(limit, Limit) else brief(limit)
        raise ConfigurationError(f"{shown} is none that this call holds: give one of the Limits that it lists")


def parse_cost(value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not 0 <= operator.index(value) <= _HIGHEST_COST:
        raise ValueError("give a whole number from 0")
    return operator.index(value)


def parse_limits(value: object) -> tuple[Limit, ...]:
    limits = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(limit, Limit) for limit in limits):
        raise ValueError('give a list of Limits, such as [Limit("api", rate="60/m")]')
    if len(limits) > MOST_LIMITS:
        raise ValueError(
            f"give at most eight limits, not {len(limits)}. One Limit can have a concurrency, a rate and an interval"
        )
    return limits


_PARSERS: dict[str, Callable[[object], Any]] = {
    "concurrency": lambda value: parse_concurrency(value, least=0),
    "rate": lambda value: None if value is None else parse_rate(value),
    "interval": lambda value: None if value is None else parse_duration(value),
    "cost": parse_cost,
}


class Caps:
    """The checked values of one limit. Call it with a call's args and kwargs, to get its `Limits`.

    `about` and `option` begin a message about one of the values, as in "Task sync: " and "lock_".
    """

    def __init__(self, about: str, option: str, base: Limits, given: dict[str, Any], bind: Binder) -> None:
        self._about = about + option
        functions = {name: value for name, value in given.items() if callable(value) and name != "interval"}
        self._functions = {name: bind(option + name, function) for name, function in functions.items()}
        fixed = {name: self._parsed(name, value) for name, value in given.items() if name not in functions}
        self._cost_field = "weight" if given.get("rate") is None else "cost"
        self.fixed = self._with(base._replace(is_computed=bool(functions.keys() - {"cost"})), fixed)
        """The limits without what the functions give."""
        self.has_functions = bool(functions)
        self.caps = tuple(
            functions.get(name) or getattr(self.fixed, name) for name in ("concurrency", "rate", "interval")
        )
        """What all who share the limit should agree on."""

    def __call__(self, args: Sequence[Any], kwargs: Any) -> Limits:
        if not self._functions:
            return self.fixed
        results = {name: function(args, kwargs) for name, function in self._functions.items()}
        return self._with(self.fixed, {name: self._parsed(name, each) for name, each in results.items()})

    def __repr__(self) -> str:
        """This is the same in every process that has the same code."""
        fixed = self.fixed
        return repr((fixed.concurrency, fixed.rate, fixed.interval, fixed.cost, fixed.weight, *self._functions))

    def _parsed(self, name: str, value: object) -> Any:
        try:
            return _PARSERS[name](value)
        except ValueError as error:
            shown = f" returned {brief(value)}, which" if name in self._functions else f"={brief(value)}"
            raise ConfigurationError(f"{self._about}{name}{shown} is not valid: {error}") from None

    def _with(self, limits: Limits, values: dict[str, Any]) -> Limits:
        return limits._replace(**{self._cost_field if name == "cost" else name: each for name, each in values.items()})


class SharedLimit(NamedTuple):
    limit: Limit
    key: OfCall
    caps: Caps

    @classmethod
    def checked(
        cls, about: str, limit: Limit, base: Limits, bind: Binder, key_maker: Callable[[str, Limit], OfCall]
    ) -> "SharedLimit":
        """`key_maker` takes the name of the option, and the limit."""
        option = f"Limit({brief(limit.name)}) "
        if not isinstance(limit.name, str) or not limit.name:
            raise ConfigurationError(f"{about}{option}is not valid: give the limit a name, as text")
        if limit.concurrency is None and limit.rate is None and limit.interval is None:
            raise ConfigurationError(f"{about}{option}limits nothing: give it a concurrency, a rate or an interval")
        base = Limits(
            concurrency=None, ttl=base.ttl, unique_ttl=base.unique_ttl, max_delay=base.max_delay, spaces_repeats=True
        )
        caps = Caps(about, option, base, {name: getattr(limit, name) for name in _PARSERS}, bind)
        check_fits(about, limit.name, caps.fixed)
        return cls(limit, key_maker(f"{option}key", limit), caps)


def needs_of(
    about: str, own: tuple[str, Limits] | None, shared: Sequence[SharedLimit], args: Sequence[Any], kwargs: Any
) -> Needs:
    """Call the limits' functions, and put together the limits that have one key."""
    at_key = dict([own] if own else [])
    listed = tuple((each.limit, each.key(args, kwargs)) for each in shared)
    for (_, key), each in zip(listed, shared, strict=True):
        limits = each.caps(args, kwargs)
        if key in at_key:
            limits = _together(at_key[key], limits)._replace(own=own[1] if own and key == own[0] else None)
        check_fits(about, key, limits)
        at_key[key] = limits
    main, *others = at_key.items()
    return Needs(*main, tuple(sorted(others)), listed)


def check_fits(about: str, key: str, limits: Limits) -> None:
    """A call whose cost is more than its limit in the code would wait for ever."""
    caps = [
        (limits.weight, limits.concurrency, "concurrency"),
        *((limits.cost, r.starts, "rate") for r in limits.rates),
    ]
    for cost, cap, name in caps:
        if cap and cost > cap:
            problem = f"a cost of {cost} can never fit {key}, whose {name} allows {cap}"
            raise ConfigurationError(f"{about}{problem}: raise the limit, or split the work into cheaper calls")


def _together(first: Limits, second: Limits) -> Limits:
    """Every cap applies, and the call is charged once, at the larger cost."""
    both = (first, second)
    rates = {rate.period: rate for rate in sorted([*first.rates, *second.rates], reverse=True)}
    rate, *other_rates = rates.values() or [None]
    return first._replace(
        concurrency=min((each.concurrency for each in both if each.concurrency is not None), default=None),
        interval=max(first.interval or 0, second.interval or 0) or None,
        rate=rate,
        other_rates=tuple(filter(None, other_rates)),
        cost=max(each.cost for each in [each for each in both if each.rate] or both),
        weight=max(each.weight for each in [each for each in both if each.concurrency is not None] or both),
        spaces_repeats=any(each.spaces_repeats for each in [each for each in both if each.interval] or both),
        is_computed=first.is_computed or second.is_computed,
    )
