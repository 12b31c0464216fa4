"""Lets the store itself add, renew or remove a holder, so that writers neither race nor send the whole record.

A swap can win only once in each round trip, and costs more with each holder. So a busy record is written *open*: in a
fixed layout that starts with a `Summary`. The store changes such a record by editing its text, and declines an edit
unless the summary shows that the rules in `policy/` would do the same. Everything else is left to a swap.

An open record is still format 1. The summary and the end of the holders look like entries that expired long ago, so
any release that decodes the record drops them, and its own write closes the record.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from celery_dblock.util.units import MILLISECOND, SECOND

T = TypeVar("T")

encode = json.JSONEncoder(separators=(",", ":")).encode

SUMMARY = "summary"
"""A rule opens a record by giving its data a `Summary` under this name."""

# Each of these has a quote where no JSON string could end, so no text of a user's can pass for one.
BEGINNING = '{"windows":[[0,'
AFTER_WINDOWS = ',"format":1,"origins":{'
END = '[0,"end"]]}'

BASE = 10**15
DIGITS = 16
"""Each number of the summary has this many digits, and so a fixed position. All but the times get `BASE` added."""

VALID_FOR = 250 * MILLISECOND
"""The store declines an edit that takes longer than this to reach it."""

_QUIET_TIME = 40 * MILLISECOND


class Summary(NamedTuple):
    until: int
    """When the record closes by itself."""
    first_lapse: int
    """No lease ends before this."""
    holders: int
    starts: int = 0
    period: int = 0
    """These two are the rate of the record's one window, if it has one."""
    counted: int = 0
    """The window has at most this many starts."""
    latest: int = 0
    in_bucket: int = 0
    """These two are the window's last bucket."""

    def stored(self) -> list[int]:
        times = ("until", "first_lapse", "latest")
        return [max(value, BASE) if name in times else BASE + value for name, value in self._asdict().items()]


class AddHolder(NamedTuple):
    """Counts a start, and adds a holder whose token is the time of the edit."""

    absent: str
    """Text that the record must not have."""
    owner: str
    details: str
    """The holder's text between its expiry and its token, and after its token."""
    origin: str
    ttl: int
    keep: int
    """How long the record outlives the lease."""
    most_holders: int
    may_go_unlisted: int
    """1 if the call starts even when the record has no room to list it."""
    rate: str = f"{BASE},{BASE}"
    """As it is in the summary."""
    starts: int = 0
    cost: int = 0
    length: int = 0
    width: int = 1
    """The length of the rate's window, and the width of its buckets."""


class RenewHolder(NamedTuple):
    holder: str
    """The holder's text, up to its token."""
    owner: str
    ttl: int
    keep: int


class RemoveHolder(NamedTuple):
    holder: str
    origin: str


class Close(NamedTuple):
    """Makes the store decline all edits, so that a swap can win. The record keeps its meaning and its version."""


Edit = AddHolder | RenewHolder | RemoveHolder | Close


class Edited(NamedTuple):
    now: int
    """The record's new version."""
    is_listed: bool

    @classmethod
    def of(cls, answer: int) -> "Edited":
        """MySQL can return only one number, so each store gives twice the version, plus one for a listed holder."""
        return cls(answer // 2, bool(answer % 2))


@dataclass(slots=True)
class Shortcut(Generic[T]):
    """An edit that does the same as a rule."""

    edit: Callable[[], Edit | None]
    """Gives the edit for one try, if there is one."""
    result: Callable[[Edited], T]
    """Gives what the rule would have returned."""


def lay_out(data: dict[str, Any]) -> str:
    """Return the body of an open record."""
    parts = dict(data)
    windows = [[0, *parts.pop(SUMMARY).stored()], *parts.pop("windows", ())]
    origins = "".join(origin_text(*each) for each in parts.pop("origins", {}).items())
    holders = [*parts.pop("holders", ()), [0, "end"]]
    rest = encode({**parts, "holders": holders})
    # No task has the empty id. It is there, as the last holder is, so that each real entry is followed by a comma.
    return f'{{"windows":{encode(windows)}{AFTER_WINDOWS}{origins}"":[]}},{rest[1:]}'


def origin_text(task_id: str, origin: Sequence[object]) -> str:
    """No JSON string has a bare tab, so this cannot be mistaken for the end of another id."""
    return f"\t{encode(task_id)}:{encode(origin)},"


def time_to_keep_quiet(now: int) -> int:
    """No start is made by an edit at the end of each second.

    A worker of the first release cannot close a record. Without this gap, it might never win a swap on a busy key.
    """
    return left if (left := SECOND - now % SECOND) <= _QUIET_TIME else 0


def is_open(body: str, now: int = 0) -> bool:
    return body.startswith(BEGINNING) and int(body[len(BEGINNING) : len(BEGINNING) + DIGITS]) > max(now, BASE)
