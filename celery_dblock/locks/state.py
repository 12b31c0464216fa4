"""What a lock's record holds. Each part is stored as a JSON array, and is forgotten when it expires.

Times are microseconds by the store's clock. A later release may add parts, but no field to these.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from celery_dblock.stores.rules import Draft
from celery_dblock.stores.store import Data, Store
from celery_dblock.util.units import HOUR

T = TypeVar("T")

PREFIX = "lock:"

LINGER = HOUR
"""How long a lapsed lease is remembered, so that its holder can learn whether anybody took over."""


class Holder(NamedTuple):
    expires: int
    owner: str
    """Random for each attempt to acquire."""
    token: int
    """The fencing number, which is also the time of the start."""
    task_id: str | None
    attempt: str
    host: str
    pid: int
    limit: int | None
    watched: bool = False
    """Whether a copy of the message waits to learn how this attempt ends."""


class Start(NamedTuple):
    """The latest start, for ``lock_interval``."""

    expires: int
    at: int
    interval: int
    task_id: str | None


class Window(NamedTuple):
    """Recent starts, for ``lock_rate``. A bucket is the time of its latest start, and its number of starts."""

    expires: int
    starts: int
    period: int
    buckets: list[list[int]]


class Line(NamedTuple):
    """The deferred calls, as a whole. It is advice on when to come back, and never admits or refuses a call."""

    expires: int
    opened: int
    next_turn: int
    heard: int
    """When a waiting call last came for its turn, or the first is due to."""
    joined: int
    scouts: int
    """How many more newcomers are to come back early, to see whether the line is still alive."""
    run_time: int


class Mark(NamedTuple):
    expires: int
    task_id: str


class Burst(NamedTuple):
    expires: int
    task_id: str
    """The latest call."""
    began: int
    """Zero once that call has started or was revoked."""
    due: int


class Ending(NamedTuple):
    """An attempt that finished, kept for copies of its message."""

    expires: int
    task_id: str
    attempt: str
    result_at: int
    """When it began to store its result, or zero if it had none, having handed its id on."""


class Ousted(NamedTuple):
    """The largest token whose lease was taken away."""

    expires: int
    token: int


_LISTS: dict[str, Any] = {"endings": Ending, "windows": Window}
_PARTS: dict[str, Any] = {
    "start": Start,
    "line": Line,
    "queued": Mark,
    "pending": Mark,
    "burst": Burst,
    "overdue": Mark,
    "ousted": Ousted,
}


class LockState(Draft):
    """Parts that it has no name for are kept as they are."""

    holders: Sequence[Holder] = ()
    endings: Sequence[Ending] = ()
    start: Start | None = None
    windows: Sequence[Window] = ()
    """One for each period in use, since tasks that share a lock may differ. The latest in use is last."""
    line: Line | None = None
    queued: Mark | None = None
    """The call that ``lock_unique`` merges others into."""
    pending: Mark | None = None
    """The call that "coalesce" keeps."""
    burst: Burst | None = None
    overdue: Mark | None = None
    """The last call of a burst that reached ``lock_debounce_max``, which later calls do not supersede."""
    ousted: Ousted | None = None
    _unknown: Data | None = None

    def __init__(self, data: Data, now: int) -> None:
        for name, value in data.items():
            if name == "holders":
                self.holders = [Holder(*holder) for holder in value if holder[0] + LINGER > now]
            elif name in _LISTS:
                setattr(self, name, [_LISTS[name](*item) for item in value if item[0] > now])
            elif name not in _PARTS:
                self._unknown = {**(self._unknown or {}), name: value}
            elif value[0] > now:
                setattr(self, name, _PARTS[name](*value))

    def encode(self, now: int) -> tuple[Data, int]:
        data: Data = {}
        expires = 0
        for name, part in vars(self).items():
            if not part:
                continue
            if name == "holders":
                data[name], until = part, max(part).expires + LINGER
            elif name in _LISTS:
                data[name], until = part, max(part).expires
            elif name == "_unknown":
                data.update(part)
                until = now + LINGER
            else:
                data[name], until = part, part.expires
            expires = max(expires, until)
        return data, expires

    def live_holders(self, now: int) -> list[Holder]:
        return [holder for holder in self.holders if holder.expires > now]

    def holder(self, owner: str) -> Holder | None:
        for holder in self.holders:
            if holder.owner == owner:
                return holder
        return None

    def replace_holder(self, old: Holder, new: Holder) -> None:
        self.holders = [new if holder is old else holder for holder in self.holders]


def change_lock(store: Store, key: str, change: Callable[..., T], *arguments: Any) -> T:
    """Apply ``change(state, now, *arguments)`` to a lock atomically, and return its verdict."""
    return store.update(PREFIX + key, LockState.rule(change, *arguments))[0]
