"""What the rules are told about a call, and what they decide."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from celery_dblock.policy.record import USUAL_ORIGIN, Holder, Origin, Pause, Start
from celery_dblock.util.units import HOUR, MINUTE, Rate

MOST_HOLDERS = 1000


def parse_concurrency(value: object, least: int = 1) -> int | None:
    if value is None or (type(value) is int and least <= value <= MOST_HOLDERS):
        return value
    raise ValueError(f"give a whole number from {least} to {MOST_HOLDERS}, or None for no limit")


class Limits(NamedTuple):
    """All that one call must keep to at one key: its task's ``lock_*`` options, or shared limits, or both."""

    concurrency: int | None = 1
    interval: int | None = None
    rate: Rate | None = None
    ttl: int = MINUTE
    debounce: int | None = None
    debounce_max: int | None = None
    unique_ttl: int = HOUR
    max_delay: int = 5 * MINUTE
    done_for: int | None = None
    other_rates: tuple[Rate, ...] = ()
    """Those of further limits that have the same key. No two rates have the same period."""
    cost: int = 1
    """How many starts the call counts as, against each rate."""
    weight: int = 1
    """How many holders it counts as, against the concurrency."""
    spaces_repeats: bool = False
    """A shared limit's interval applies to every start. A task's own lets its retries pass."""
    is_computed: bool = False
    """A function gave the concurrency or a rate, and may give another at the next attempt."""
    own: "Limits | None" = None
    """The task's own part, if shared limits have its key too. ``lock_on_conflict`` covers only that."""
    pause: Pause | None = None
    """An operator's pause, by the store's clock."""
    definition: str = ""
    """A digest of a task's shared limits and functions. It is empty if the task alone tells what its calls need."""

    @property
    def rates(self) -> tuple[Rate, ...]:
        return (self.rate, *self.other_rates) if self.rate else ()

    @property
    def closed_by(self) -> str | None:
        """The reason for which the call could not start even on a key that nobody else uses, if there is one."""
        if self.concurrency is not None and (self.weight or 1) > self.concurrency:
            return "held"
        return "rate" if self.cost > 1 and any(self.cost > rate.starts for rate in self.rates) else None


class Arrival(enum.Enum):
    """Why a call is here. For any reason but the first, it may wait for a busy lock whatever its task's policy."""

    FIRST = enum.auto()
    RETRY = enum.auto()
    REDELIVERED = enum.auto()
    """The broker handed the message back under ``acks_late``, so it may have started before. The record may tell."""
    CATCH_UP = enum.auto()
    """It is a slot of an entry whose ``dblock_catchup`` is "all", or an operator has sent it."""
    DUPLICATE = enum.auto()
    """Another message with the same task id has been seen running, or has finished."""
    DEFERRED_REPEAT = enum.auto()
    """It was one of the above when it was deferred. Its header does not say which."""
    RESULT_LOST = enum.auto()
    """It is a duplicate whose original finished but stored no result, so it must run again."""


class Turn(NamedTuple):
    """A deferred call's place in the line. It travels in a header, so the record does not grow with the backlog."""

    line: int
    """When the line was opened. A turn in any other line is void."""
    at: int
    probing_since: int
    """Zero, unless the call is to come back early and check that the calls ahead of it still exist."""


class Parking(NamedTuple):
    """Where a call waits in the store, or will if it is refused."""

    lane: str
    route: str
    is_parked: bool = False
    """It has come from that lane, and so is no newcomer."""
    lateness: int = 0
    """How long it then had to wait for room in its worker."""
    is_joint: bool = False
    """The lane has several keys. Only a review, which sees them all, decides at which of them it waits."""


WAKES_LANES = "a1a2"
"""An owner's id ends in this, to tell it from one of an earlier release, which wakes no lane when it releases."""


class Owner(NamedTuple):
    """Who will hold the lock if a call is admitted."""

    id: str
    """Random for each request to the store, so that a request whose reply was lost can recognise its own write."""
    host: str
    pid: int


@dataclass(frozen=True, slots=True)
class Run:
    """The call is admitted."""

    holder: Holder
    recorded: bool
    """False if the holder weighs nothing, or there is no concurrency limit and the record has no room for it."""
    start_before: Start | None = None
    """The latest start before this one, for putting it back."""
    evicted: tuple[Holder, ...] = ()
    """The holders whose leases had lapsed, and whose place it has taken."""


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why a call cannot start now."""

    reason: str
    """One of the reasons in docs/reference.md, such as "held" or "rate"."""
    holder: str | None = None
    """The id of the task that is in the way, if there is one."""
    retry_after: int = 0
    """How long the reason will last, unless a lease is renewed."""
    key: str | None = field(default=None, kw_only=True)
    """The key that has refused the call, unless that is its main one."""


@dataclass(frozen=True, slots=True)
class Drop(Refusal):
    """The call ends without running."""


@dataclass(frozen=True, slots=True)
class Wait(Refusal):
    """The call is to try again after `delay`."""

    delay: int = 0
    turn: Turn | None = None
    may_drop_later: bool = field(default=False, kw_only=True)
    """The call waits although its policy is to drop. That still applies, if its own limits refuse it later."""

    @property
    def is_timed(self) -> bool:
        """Whether a rate or an interval itself refuses the call, and not only the lanes that are ahead of it."""
        return self.reason in ("interval", "rate") and self.delay == self.retry_after

    @property
    def is_for_a_limit(self) -> bool:
        """Otherwise it concerns this one call, which must not hold up a lane."""
        return self.reason in ("held", "interval", "rate", "order", "paused")


@dataclass(frozen=True, slots=True)
class Discard(Refusal):
    """The message is a duplicate of one that has finished. It must neither run nor touch the result."""

    result_age: int = 0
    """How long ago the original began to store its result, or zero if it had none to store."""
    may_be_needed: bool = True
    """False for a new call that only has the same id. It must not run, even if the original's result is missing."""
    drop_reason: str = "interval"
    """Why it is dropped then."""


Decision = Run | Drop | Wait | Discard


class Attempt(NamedTuple):
    """A call that asks to start."""

    limits: Limits
    on_conflict: str
    """One of "drop", "defer" and "coalesce"."""
    call_id: str
    """The task id, or a random one for a direct call and for `lock()`, which have none."""
    task_id: str | None = None
    retries: int = 0
    replacements: int = 0
    """How many times ``replace()`` has passed this task id on."""
    slot: int | None = None
    """The scheduled time, for a call that a beat sent."""
    arrival: Arrival = Arrival.FIRST
    joined_burst: bool = False
    """Whether debouncing has already counted this call."""
    waits_in_broker: bool = False
    """If so, it is given a turn when it is deferred. Other calls are parked, or wait in their own process."""
    turn: Turn | None = None
    parking: Parking | None = None
    is_broadcast: bool = False
    """Each queue gets a message with this task id, and none of them is a duplicate of another."""
    counts_as_start: bool = True
    """False only for the test fixture's ``hold``, which uses up no interval or rate, and ignores pauses."""
    leaves_trace: bool = False
    """Whether the record remembers this call's run until it finishes. See `policy.redelivery`."""
    may_run_unlocked: bool = False
    """If so, an earlier run of this call may have left no trace."""
    origin: Origin = USUAL_ORIGIN
    back_offs: int = 0
    """How many times this attempt has run and backed off."""
    ticket: int = 0
    """As in `Waiter`, or zero for a call that has none yet."""
    others: tuple[tuple[str, Limits], ...] = ()
    """The call's further keys in their order, with its limits there. `limits` are those at its main key."""
    is_main: bool = True
    """Marks and duplicates are only kept track of at a call's main key."""
    has_own_key: bool = True
    """Whether the main key is the task's own. Otherwise it is that of the first shared limit."""
    is_manual: bool = False
    """An operator has run or backfilled an entry. The task's own interval does not count this call."""

    @property
    def number(self) -> str:
        """Tells the runs of one task id apart. It is stored, as "retries.replacements" and then any slot."""
        return f"{self.retries}.{self.replacements}" + ("" if self.slot is None else f".{self.slot}")

    @property
    def is_repeat(self) -> bool:
        return self.arrival is not Arrival.FIRST

    @property
    def is_parked(self) -> bool:
        return self.parking is not None and self.parking.is_parked

    @property
    def passes_interval(self) -> bool:
        return bool(self.retries or self.back_offs or self.is_manual) and not self.limits.spaces_repeats

    def at_each_key(self, main_key: str) -> dict[str, "Attempt"]:
        """Return what the call asks of each of its keys, the main one last. No shared limit drops a task's call."""
        on_conflict = "defer" if self.has_own_key else self.on_conflict
        other = self._replace(on_conflict=on_conflict, others=(), is_main=False, leaves_trace=False)
        return {key: other._replace(limits=limits) for key, limits in self.others} | {main_key: self}

    def after(self, refusal: Refusal) -> "Attempt":
        """Return this call's next attempt, which knows what the refusal has told it."""
        arrival = Arrival.DUPLICATE if refusal.reason == "copy" and not self.is_repeat else self.arrival
        turn = refusal.turn if isinstance(refusal, Wait) else None
        return self._replace(arrival=arrival, joined_burst=True, turn=turn)


class Outcome(enum.Enum):
    """How a run ended."""

    SUCCESS = enum.auto()
    """It returned, and Celery is about to store that."""
    RESULT = enum.auto()
    """It failed, and Celery is about to store that. This is also for a holder that is no task."""
    RETRY = enum.auto()
    IGNORED = enum.auto()
    """It raised ``Ignore``, as ``replace()`` does, or was killed for good. It stores no result of its own."""
    UNFINISHED = enum.auto()
    """It was killed and a copy may follow, or it put its message back. Only after this may a duplicate run."""


class Submission(NamedTuple):
    """A unique or debounced call that is about to be published."""

    limits: Limits
    task_id: str
    countdown: int = 0
    may_merge: bool = False
    """Whether its caller may be given an earlier call's result instead."""
    on_conflict: str = "defer"
    raises: bool = False
    """Whether its caller gets an error, and not the earlier call's result."""
    origin: Origin = USUAL_ORIGIN
