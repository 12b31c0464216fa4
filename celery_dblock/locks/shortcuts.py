"""Turns a start, a renewal and a release into edits that the store makes itself, and opens busy records for them."""

from celery_dblock.policy import concurrency, rate, shortcuts
from celery_dblock.policy.model import Attempt, Owner
from celery_dblock.policy.record import KEEP_EXPIRED_LEASE, USUAL_ORIGIN, Holder, LockRecord
from celery_dblock.stores.base import Record
from celery_dblock.stores.edits import (
    BASE,
    SUMMARY,
    AddHolder,
    RemoveHolder,
    RenewHolder,
    Summary,
    encode,
    is_open,
    origin_text,
)
from celery_dblock.stores.rules import Data
from celery_dblock.util.units import SECOND

_MANY_HOLDERS = 16
_LATELY = SECOND


def is_busy(data: Data, stored: Record, now: int, has_lost: bool) -> bool:
    """Whether edits would be cheaper than swaps. `has_lost` says that this write has already met another one."""
    is_shared = (has_lost or is_open(stored.body)) and stored.version > now - _LATELY
    return is_shared or len(data.get("holders", ())) > _MANY_HOLDERS


def opened(data: Data, expires: int, now: int) -> tuple[Data, int]:
    """Give a record's data a summary, if it is fit for edits. Returns the data, and when it expires."""
    record = LockRecord(data, now)
    if (numbers := shortcuts.summarize(record, now)) is None and not record.older_worker:
        return data, expires
    shortcuts.note_older_worker(record, now)
    if mark := record.older_worker:
        return {**data, "older_worker": mark}, max(expires, mark.expires)
    return {**data, SUMMARY: Summary(*numbers or ())}, expires


def start(attempt: Attempt, owner: Owner) -> AddHolder | None:
    if not shortcuts.is_plain(attempt):
        return None
    limits = attempt.limits
    between, after = _around_token(concurrency.new_holder(0, attempt, owner))
    # The task's id may be that of a duplicate. Either id may be that of this very start, if a reply was lost.
    absent = encode(owner.id if attempt.task_id is None else attempt.task_id)
    room = limits.concurrency or concurrency.MOST_UNLIMITED_HOLDERS, int(not limits.concurrency)
    edit = AddHolder(absent, between, after, _origin(attempt), limits.ttl, KEEP_EXPIRED_LEASE, *room)
    if limits.rate is None:
        return edit
    starts, period = limits.rate
    length, width = rate.window_length(period), rate.bucket_width(period)
    return edit._replace(
        rate=f"{BASE + starts},{BASE + period}", starts=starts, cost=limits.cost, length=length, width=width
    )


def renewal(attempt: Attempt, holder: Holder) -> RenewHolder | None:
    if not shortcuts.is_plain(attempt):
        return None
    between = _around_token(holder)[0]
    return RenewHolder(f"[{holder.expires}{between}", between, attempt.limits.ttl, KEEP_EXPIRED_LEASE)


def release(attempt: Attempt, holder: Holder) -> RemoveHolder | None:
    return RemoveHolder(f"{encode(holder)},", _origin(attempt)) if shortcuts.is_plain(attempt) else None


def _around_token(holder: Holder) -> tuple[str, str]:
    return f",{encode(holder.owner)},", f",{encode(holder[3:])[1:]},"


def _origin(attempt: Attempt) -> str:
    if attempt.task_id is None or attempt.origin == USUAL_ORIGIN or not attempt.is_main:
        return ""
    return origin_text(attempt.task_id, attempt.origin)
