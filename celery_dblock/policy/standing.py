"""At which of its keys a lane that has several waits.

It waits at one, whichever will refuse it for longest, and so holds back no other. Its ticket keeps its place at all of
them. But busy locks may never be free at the same moment. So a lane that has had to move from one to another several
times also *reserves* room at those that it has left.
"""

from collections.abc import Mapping
from typing import NamedTuple

from celery_dblock.policy.lanes import Advice
from celery_dblock.policy.model import Limits
from celery_dblock.util.units import SECOND

_MOVES_BEFORE_RESERVING = 3
_MOST_MOVES = 16
_SHORT_WAIT = 5 * SECOND


class View(NamedTuple):
    """What one key has to say to the lane."""

    advice: Advice
    limits: Limits
    """Those that are in force."""
    is_refusal: bool
    """The limits themselves refuse the lane's first call. Otherwise it waits, if at all, for lanes that are ahead."""
    is_done: bool = False
    """The call would be dropped, since its work is done."""

    @property
    def is_shut(self) -> bool:
        """Nothing tells when this key will admit the call."""
        return bool(self.limits.closed_by or (self.advice.wait and self.advice.wait.reason == "paused"))

    @property
    def known_wait(self) -> int:
        wait = self.advice.wait
        return wait.retry_after if wait and self.is_refusal and wait.reason != "held" else 0


class Standing(NamedTuple):
    """The story of a lane's first call."""

    ticket: int
    refused_by: tuple[str, ...] = ()
    """The keys at which it has waited, the present one last."""
    moved_at: int = 0

    def after(self, views: Mapping[str, View], now: int) -> tuple["Standing", str | None]:
        """Return the standing after a look, and the key at which to wait. That is None if the call could start."""
        refusing = {key: view for key, view in views.items() if view.advice.wait}

        def strength(key: str) -> tuple[bool, int, bool, bool]:
            return (
                refusing[key].is_shut,
                refusing[key].known_wait,
                self.refused_by[-1:] == (key,),
                refusing[key].is_refusal,
            )

        key = max(refusing, key=strength, default=None)
        if key is None or self.refused_by[-1:] == (key,):
            return self, key
        return Standing(self.ticket, (*self.refused_by, key)[-_MOST_MOVES:], now), key

    def reserved(self, views: Mapping[str, View], now: int) -> list[str]:
        """Return the keys at which to keep room while the call waits. Those stand partly idle, so that has bounds.

        It lasts at most as long as the call had waited before, and is not for a wait far longer than the key's own.
        """
        *left, present = self.refused_by
        patience = max(self.moved_at - self.ticket, _SHORT_WAIT)
        if views[present].is_shut or now > self.moved_at + patience:
            return []
        keys = (key for key in views if key in left and key != present)
        return [key for key in keys if may_reserve(len(left), views[present].known_wait, views[key].limits)]


def may_reserve(moves: int, known_wait: int, limits: Limits) -> bool:
    """Whether a call that is known to wait so long for another key may keep room at the one that has these limits."""
    pace = max(_SHORT_WAIT, limits.interval or 0, *(rate.period for rate in limits.rates))
    return moves >= _MOVES_BEFORE_RESERVING and known_wait <= pace
