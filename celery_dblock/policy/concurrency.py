"""``lock_concurrency``: how holders are added, renew their leases, release them, and are evicted."""

from collections.abc import Callable

from celery_dblock.policy import done, duplicates, redelivery, turns, waiters
from celery_dblock.policy.model import Attempt, Limits, Outcome, Owner, Run, Wait
from celery_dblock.policy.record import KEEP_EXPIRED_LEASE, Eviction, Holder, LockRecord, Start

MOST_UNLIMITED_HOLDERS = 16
"""Without a concurrency limit, only this many holders are recorded, to keep the record small."""


def check(record: LockRecord, now: int, attempt: Attempt) -> Wait | None:
    live, limit, weight = record.live_holders(now), attempt.limits.concurrency, attempt.limits.weight
    if not (limit and weight and live) or len(live) + weight <= limit:
        return None
    free_at = min(turns.likely_end(holder, record.line, now) for holder in live)
    return Wait("held", live[0].task_id, retry_after=min(live).expires - now, delay=free_at - now)


def make_room(record: LockRecord, now: int, attempt: Attempt) -> tuple[Holder, ...]:
    """Evict expired holders if the call needs their place, or has their task id. Others may yet renew their leases."""
    is_full = len(record.holders) + entries_for(attempt.limits) > (attempt.limits.concurrency or MOST_UNLIMITED_HOLDERS)
    return evict(record, now, lambda holder: holder.expires <= now and (is_full or holder.task_id == attempt.call_id))


def entries_for(limits: Limits) -> int:
    """Return how many times a holder is listed."""
    return limits.weight if limits.concurrency else min(limits.weight, 1)


def new_holder(now: int, attempt: Attempt, owner: Owner) -> Holder:
    limit, expires = attempt.limits.concurrency, now + attempt.limits.ttl
    return Holder(expires, owner.id, now, attempt.task_id, attempt.number, owner.host, owner.pid, limit)


def add_holder(record: LockRecord, now: int, attempt: Attempt, owner: Owner, start_before: Start | None) -> Run:
    holder = new_holder(now, attempt, owner)
    entries = entries_for(attempt.limits) if holder.limit or len(record.holders) < MOST_UNLIMITED_HOLDERS else 0
    if entries:
        record.holders = [*record.holders, *[holder] * entries]
    return Run(holder, bool(entries), start_before)


def renew(record: LockRecord, now: int, mine: Holder, ttl: int, entries: int = 1) -> bool:
    """Extend a lease, even one that has expired. Returns False if somebody has taken over."""
    if stored := record.holder(mine.owner):
        record.replace_holder(stored, stored._replace(expires=now + ttl))
        return True
    if _was_evicted(record, mine) or (mine.limit and len(record.live_holders(now)) + entries > mine.limit):
        return False
    if now > mine.expires + KEEP_EXPIRED_LEASE:
        # The store's clock has leapt so far ahead that the record has forgotten whether anybody took over.
        return False
    # The holder is missing although nobody evicted it, so the store has lost its data. Put the lease back.
    record.holders = [*record.holders, *[mine._replace(expires=now + ttl)] * entries]
    return True


def release(record: LockRecord, now: int, owner_id: str, outcome: Outcome) -> bool:
    """Remove a holder, and return whether it was there."""
    if (stored := record.holder(owner_id)) is None:
        return False
    record.holders = [holder for holder in record.holders if holder.owner != owner_id]
    turns.note_run_time(record, now - stored.token)
    duplicates.note_finish(record, now, stored, outcome)
    if record.lanes:
        waiters.call_next(record, now, reason="held")
    if outcome is not Outcome.UNFINISHED:
        redelivery.note_finish(record, stored.task_id)
    return True


def abandon(record: LockRecord, now: int, owner_id: str) -> None:
    """Undo an admission that was given up. Its write may still be waiting in the server, and any other voids it."""
    if not release(record, now, owner_id, Outcome.UNFINISHED):
        record.must_be_written = True


def release_if_held(record: LockRecord, now: int, mine: Holder, outcome: Outcome, done_for: int | None = None) -> bool:
    """Release a lease. Returns False if it had been taken away. The work is done all the same, if it succeeded."""
    if done_for and outcome is Outcome.SUCCESS:
        done.note_success(record, now, mine.task_id, done_for)
    return release(record, now, mine.owner, outcome) or not _was_evicted(record, mine)


def release_dead_process(
    record: LockRecord, now: int, task_id: str, host: str, pid: int, leaves_trace: bool = False, may_return: bool = True
) -> None:
    """Release what a process that has died was holding for a task. `may_return` says if a broker may hand it back."""
    if leaves_trace:
        # It may have died after its release, but before its result was stored.
        redelivery.note_unfinished(record, now, task_id)
    for holder in record.holders:
        if (holder.task_id, holder.host, holder.pid) == (task_id, host, pid):
            # If no copy can follow, the call is over, and a new one that has its id must not pass for it.
            has_copy = may_return or holder.has_duplicate
            release(record, now, holder.owner, Outcome.UNFINISHED if has_copy else Outcome.IGNORED)


def evict(record: LockRecord, now: int, is_chosen: Callable[[Holder], bool]) -> tuple[Holder, ...]:
    """Take leases away, and leave a note from which their holders learn of it. Returns each of those once."""
    chosen = {holder.owner: holder for holder in record.holders if is_chosen(holder)}
    if tokens := [holder.token for holder in chosen.values()]:
        until = max(now, max(record.holders).expires) + KEEP_EXPIRED_LEASE
        record.ousted = Eviction(until, max(*tokens, record.ousted.token if record.ousted else 0))
        record.holders = [holder for holder in record.holders if not is_chosen(holder)]
    return tuple(chosen.values())


def _was_evicted(record: LockRecord, mine: Holder) -> bool:
    return record.ousted is not None and record.ousted.token >= mine.token
