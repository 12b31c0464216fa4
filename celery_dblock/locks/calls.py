"""What the rules are told about a call, and what they answer. Times and durations are microseconds."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from celery_dblock.locks.state import Holder
from celery_dblock.util.units import HOUR, MINUTE, Rate

_MOST_HOLDERS = 1000


def parse_concurrency(value: object) -> int | None:
    if value is None or (type(value) is int and 1 <= value <= _MOST_HOLDERS):
        return value
    raise ValueError(f"give a whole number from 1 to {_MOST_HOLDERS}, or None for no limit")


@dataclass(frozen=True, slots=True)
class Limits:
    concurrency: int | None = 1
    interval: int | None = None
    rate: Rate | None = None
    ttl: int = MINUTE
    debounce: int | None = None
    debounce_max: int | None = None
    unique_ttl: int = HOUR
    max_delay: int = 5 * MINUTE


class Turn(NamedTuple):
    """A deferred call's place in the line. It travels with the call, so the record does not grow with the backlog."""

    line: int
    at: int
    scouting_since: int


@dataclass(slots=True)
class Call:
    """One call, across its tries to start."""

    limits: Limits
    policy: str
    """One of "drop", "defer" and "coalesce"."""
    owner: str
    task_id: str | None = None
    attempt: str = "0.0"
    """Tells the runs of one task id apart: its retries, its replacements and its slot if any, joined by dots."""
    is_retry: bool = False
    resumed: bool = False
    """The work may have started before, so no limit drops it."""
    rerun: bool = False
    """Run even if this attempt is known to have finished, because its result never arrived."""
    slot: int | None = None
    noted: bool = False
    """The call has been entered in its burst."""
    queues: bool = False
    """The call waits in the broker, and so takes turns."""
    turn: Turn | None = None
    patience: int = 0
    """How much longer it may wait in place."""
    outages: int = 0
    """How many times in a row it has found the store unavailable."""
    reached_store: bool = False
    """It has been judged under its present owner, so a record may have that as a holder."""
    counts: bool = True
    """Its start counts for the interval and the rate."""

    @property
    def name(self) -> str:
        return self.task_id or self.owner


class Grant(NamedTuple):
    holder: Holder
    recorded: bool


class Refusal(NamedTuple):
    action: Literal["drop", "defer", "discard"]
    reason: str
    holder: str | None
    retry_after: int
    """When the obstacle will be gone, unless it is renewed."""
    delay: int = 0
    """When a deferred call should try again."""
    turn: Turn | None = None
    result_age: int = 0
    """For a discarded copy, how long ago its original began to store a result, if it had one."""


class Obstacle(NamedTuple):
    reason: str
    holder: str | None
    until: int
    """When it will be gone, unless it is renewed."""
    opening: int
    """When it is worth looking again."""
