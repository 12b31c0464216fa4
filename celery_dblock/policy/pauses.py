"""What stops a call however idle its key is: a pause, a back-off, or a limit that has no room for it at all."""

from collections.abc import Sequence

from celery_dblock.policy.model import Limits, Wait
from celery_dblock.policy.record import LockRecord, Pause, Waiter
from celery_dblock.util.units import LONGEST, MINUTE, SECOND

UNTIL_RESUMED = LONGEST // 2
"""A pause that has more than this left was given no duration."""

_LOOK_AGAIN = 2 * SECOND


def check(record: LockRecord, now: int, limits: Limits) -> Wait | None:
    pause = record.back_off
    if limits.pause and limits.pause.expires + record.skew > (pause.expires if pause else now):
        pause = Pause(limits.pause.expires + record.skew, limits.pause.since + record.skew)
    if pause:
        # A pause may be ended early, and nothing can tell that to a call that waits in the broker or in place.
        return Wait(
            "paused", None, pause.expires - now, min(pause.expires - now, time_between_looks(now - pause.since))
        )
    return Wait(reason, None, _LOOK_AGAIN, _LOOK_AGAIN) if (reason := limits.closed_by) else None


def time_between_looks(waited: int) -> int:
    """Return how soon to look again for a change that nobody announces. The longer the wait, the less often."""
    return min(max(waited // 10, SECOND), MINUTE)


def back_off(record: LockRecord, now: int, length: int) -> None:
    """Pause the key, unless it is paused for longer already."""
    if length > 0 and not (record.back_off and record.back_off.expires >= now + length):
        record.back_off = Pause(now + length, now)


def note_steering(record: LockRecord, now: int, ends_back_off: bool) -> tuple[bool, Sequence[Waiter]]:
    """An operator has changed the key's pause or limits. Returns if a back-off has ended, and the lanes to be told."""
    if has_ended := bool(ends_back_off and record.back_off):
        record.back_off = None
    # A review that has read the record under the old limits then fails to write it, and starts again.
    record.must_be_written = not record.is_empty
    return has_ended, record.lanes
