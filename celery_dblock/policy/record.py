"""What a lock's record holds. Each part is stored as a JSON array, and is forgotten when it expires.

This is format 1, which workers of earlier releases share. A release may add parts, but no field to these.
"""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from celery_dblock.util.units import HOUR

KEEP_EXPIRED_LEASE = HOUR
"""An expired lease stays in the record for this long, so that its holder can learn whether anybody took over."""


class Holder(NamedTuple):
    """A run that has the lock. One that weighs more than 1 is listed that many times, for older workers to count."""

    expires: int
    owner: str
    """The id of its `Owner`."""
    token: int
    """The fencing token, which is also the time of the start."""
    task_id: str | None
    attempt: str
    """The number of its `Attempt`."""
    host: str
    pid: int
    limit: int | None
    """The concurrency under which it was admitted."""
    has_duplicate: bool = False
    """Whether a duplicate of its message is waiting to learn how it ends."""


class Start(NamedTuple):
    """The latest start, for ``lock_interval``."""

    expires: int
    at: int
    interval: int
    task_id: str | None


class Window(NamedTuple):
    """Recent starts, for ``lock_rate``."""

    expires: int
    starts: int
    period: int
    buckets: list[list[int]]
    """Each is the time of its latest start, and its number of starts."""


class Line(NamedTuple):
    """A summary of the deferred calls. It only advises them when to come back, and never admits or refuses one."""

    expires: int
    opened: int
    next_turn: int
    last_active: int
    """When a deferred call last came back for its turn, or when the first one is due to."""
    last_joined: int
    probes_left: int
    """How many more new calls are to come back early, to check that the calls ahead of them still exist."""
    run_time: int
    """How long recent runs took."""


class Waiter(NamedTuple):
    """A lane that waits for the lock. See `policy.lanes`."""

    expires: int
    lane: str
    """Its name, or the id of a call that waits as a lane of its own."""
    route: str | None
    """Names the workers that can serve it. It is None for such a call."""
    reason: str
    """Why it was last refused."""
    turn_ends: int = 0
    """Zero, unless the lock has come free and the lane has yet to take it."""
    extra_time: int = 0
    """How much longer than usual its next turn is."""
    ticket: int = 0
    """When its first call began to wait. Lanes go in this order, which is the same at each of their locks."""
    cost: int = 1
    weight: int = 1
    concurrency: int | None = None
    """These three are from the `Limits` of its first call."""
    role: str = "waits"
    """One of the roles in `policy.waiters`."""
    due: int = 0
    """When the rate or interval that has refused it will allow it. Until then it holds back no other limit."""


class Overflow(NamedTuple):
    """More lanes of a route wait for the lock than the record lists."""

    expires: int
    route: str
    grown_at: int
    """When the last of them came."""


class Pause(NamedTuple):
    """A time in which nothing starts."""

    expires: int
    since: int


class Done(NamedTuple):
    """The run that has succeeded, for ``lock_done_for``."""

    expires: int
    at: int
    task_id: str | None


class Mark(NamedTuple):
    """A call that has not started yet."""

    expires: int
    task_id: str


class Burst(NamedTuple):
    """Debounced calls that have followed each other without a pause."""

    expires: int
    task_id: str
    """The latest call, which is the one that will run."""
    began: int
    """Zero once that call has started or has been revoked."""
    due: int


class Finished(NamedTuple):
    """An attempt that has finished. It is remembered so that duplicates of its message do not run."""

    expires: int
    task_id: str
    attempt: str
    result_at: int
    """When it began to store its result, or zero if it had none to store."""


class Eviction(NamedTuple):
    """The largest token whose lease has been taken away."""

    expires: int
    token: int


class Unfinished(NamedTuple):
    """A run that has started, and whose message the broker hands back if it is cut short."""

    expires: int
    task_id: str | None
    """None stands for any runs that the record has no room to name."""


class Origin(NamedTuple):
    """What ``lock_unique`` must know of a call, before it merges another into it."""

    task: str | None = None
    """The task's name, or None if that is the lock's name."""
    has_result: bool = True


USUAL_ORIGIN = Origin()

_LISTS: dict[str, Any] = {"holders": Holder, "endings": Finished, "windows": Window, "unfinished": Unfinished}
_LISTS |= {"also_queued": Mark, "candidates": Burst, "resent": Mark, "lanes": Waiter}
_LISTS |= {"overflows": Overflow, "adjustments": Mark}
_SINGLES = {"start": Start, "line": Line, "burst": Burst, "ousted": Eviction, "back_off": Pause, "done": Done}
_SINGLES |= dict.fromkeys(["queued", "pending", "overdue", "older_worker"], Mark)
PARTS = frozenset({*_LISTS, *_SINGLES, "origins"})


class LockRecord:
    """A decoded record. Each attribute has the name under which it is stored. Unknown parts are kept as they are."""

    holders: Sequence[Holder] = ()
    endings: Sequence[Finished] = ()
    start: Start | None = None
    windows: Sequence[Window] = ()
    """One for each period in use, since tasks that share a lock may have different rates. The latest used is last."""
    line: Line | None = None
    queued: Mark | None = None
    """The call that ``lock_unique`` merges others into."""
    also_queued: Sequence[Mark] = ()
    """The same for further tasks that share the lock."""
    origins: Mapping[str, Sequence[Any]] = MappingProxyType({})
    """The `Origin` of each queued or started call, by its id, unless it is the usual one."""
    pending: Mark | None = None
    """The one call that "coalesce" lets wait."""
    burst: Burst | None = None
    candidates: Sequence[Burst] = ()
    """The burst as its last calls left it, since the last that is known to be sent. Empty if that is the latest."""
    overdue: Mark | None = None
    """The last call of a burst that reached ``lock_debounce_max``. Later calls do not supersede it."""
    ousted: Eviction | None = None
    unfinished: Sequence[Unfinished] = ()
    resent: Sequence[Mark] = ()
    """Calls that may have two messages, because the broker did not confirm one in time."""
    lanes: Sequence[Waiter] = ()
    overflows: Sequence[Overflow] = ()
    adjustments: Sequence[Mark] = ()
    """The ids of the latest refunds and extra charges, so that none is made twice."""
    back_off: Pause | None = None
    done: Done | None = None
    older_worker: Mark | None = None
    """A worker of the first release has held this busy lock lately. See `policy.shortcuts`."""
    _unknown: dict[str, Any] | None = None

    # These two are no parts, and `encode` leaves them out.
    skew = 0
    """How far the lock's time is ahead of the store's clock. See `locks.records`."""
    must_be_written = False
    """Setting this counts as a change."""

    def __init__(self, data: dict[str, Any], now: int) -> None:
        for name, value in data.items():
            if name in _LISTS:
                kept_for = KEEP_EXPIRED_LEASE if name == "holders" else 0
                setattr(self, name, [_LISTS[name](*item) for item in value if item[0] + kept_for > now])
            elif name in ("origins", "skew"):
                setattr(self, name, value)
            elif name not in _SINGLES:
                self._unknown = {**(self._unknown or {}), name: value}
            elif value[0] > now:
                setattr(self, name, _SINGLES[name](*value))

    def encode(self, now: int) -> tuple[dict[str, Any], int]:
        """Return the data to store, and when the last of its known parts expires."""
        data, expires = {}, 0
        for name, part in vars(self).items():
            if part and name == "_unknown":
                data.update(part)
            elif name == "origins":
                named = {each.task_id for each in (*self.holders, *self.queued_marks, self.start) if each}
                if origins := {task_id: origin for task_id, origin in part.items() if task_id in named}:
                    data[name] = origins
            elif part and name in PARTS:
                data[name], latest = part, max(each.expires for each in part) if name in _LISTS else part.expires
                expires = max(expires, latest + (KEEP_EXPIRED_LEASE if name == "holders" else 0))
        return data, expires

    @property
    def is_empty(self) -> bool:
        return vars(self).keys() <= {"skew"}

    @property
    def queued_marks(self) -> list[Mark]:
        return [self.queued, *self.also_queued] if self.queued else [*self.also_queued]

    def set_queued_marks(self, marks: Sequence[Mark]) -> None:
        """The first goes where workers of earlier releases look for it."""
        if list(marks) != self.queued_marks:
            self.queued, self.also_queued = marks[0] if marks else None, marks[1:]

    def origin_of(self, task_id: str) -> Origin:
        return Origin(*self.origins.get(task_id, ()))

    def note_origin(self, task_id: str, origin: Origin) -> None:
        if origin != self.origin_of(task_id):
            self.origins = {**self.origins, task_id: origin}

    def live_holders(self, now: int) -> list[Holder]:
        return [holder for holder in self.holders if holder.expires > now]

    def live_runs(self, now: int) -> list[Holder]:
        """Return each live holder once, whatever its weight."""
        return list({holder.owner: holder for holder in self.live_holders(now)}.values())

    def holder(self, owner_id: str) -> Holder | None:
        return next((holder for holder in self.holders if holder.owner == owner_id), None)

    def replace_holder(self, old: Holder, new: Holder) -> None:
        self.holders = [new if holder.owner == old.owner else holder for holder in self.holders]
