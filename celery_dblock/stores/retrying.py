"""One retry loop for lost races, deadlocks and dropped connections. It tells crowding from an outage."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from celery_dblock import signals
from celery_dblock.errors import Contended, StoreUnavailable
from celery_dblock.stores.base import Backend
from celery_dblock.stores.contention import ContentionBackoff
from celery_dblock.stores.crowding import Crowding, LostRace, OutOfFiles, PoolBusy, ServerFull, SlowAnswer
from celery_dblock.stores.outage import Outage
from celery_dblock.stores.pool import Pool
from celery_dblock.util import jitter

T = TypeVar("T")

_TRIES_TO_BELIEVE_AN_ERROR = 2
"""One error can be a dropped connection. If a store that answers reads gives more of them, it is refusing the work."""

_STALL = 1.0
"""A process that wakes this long after its deadline was not running, so it cannot know that the store was silent."""

_give_up_at: ContextVar[float] = ContextVar("dblock_give_up_at", default=math.inf)


@contextlib.contextmanager
def within(seconds: float) -> Iterator[None]:
    """Let the store operations in a ``with`` block take only this long in all."""
    token = _give_up_at.set(time.monotonic() + seconds)
    try:
        yield
    finally:
        _give_up_at.reset(token)


def time_allowed(timeout: float) -> float:
    """Shorten a timeout to what `within` has left."""
    return max(min(timeout, _give_up_at.get() - time.monotonic()), 0)


class Retrier:
    """Runs operations on a backend's connections, each within `timeout` seconds."""

    def __init__(self, backend: Backend, timeout: float, backoff: ContentionBackoff) -> None:
        self.pool = Pool(backend)
        self.outage = Outage(timeout, self.probe)
        self._backend = backend
        self._timeout = timeout
        self._backoff = backoff
        self._errors: tuple[type[Exception], ...] = (Crowding, OSError, *backend.transient_errors)
        self._has_failed = False
        self._found_full_at = -math.inf

    def run(self, operation: Callable[..., T], arguments: tuple[object, ...], timeout: float | None = None) -> T:
        """Call ``operation(connection, *arguments)`` until it returns. When time is up, raise `StoreUnavailable`.

        This fails at once if the store is known to be down, unless it is given a `timeout` of its own.
        """
        began = time.monotonic()
        allowed = self._timeout if timeout is None else min(timeout, self._timeout)
        deadline = min(began + allowed, _give_up_at.get())
        if self.outage.cause and timeout is None and (cause := self.outage.lasting_cause(deadline)):
            raise self._failure(cause)
        failures: list[tuple[float, Exception]] = []
        while True:
            tried_at = time.monotonic()
            had_no_room = bool(failures) and isinstance(failures[-1][1], ServerFull | PoolBusy | OutOfFiles)
            try:
                # One try gets half the time, so that a connection that has gone silent leaves time for a new one.
                result = self.pool.use(operation, arguments, deadline, min(allowed / 2, deadline - began), had_no_room)
                break
            except self._errors as error:
                failures.append((time.monotonic(), self._backend.as_crowding(error) or error))
            if timeout is None and self._is_still_full(failures[-1][1]):
                raise self._verdict(failures, began, deadline, allowed)
            pause = self._recover(failures[-1][1], len(failures), tried_at, began, deadline)
            # Work that is cut short costs its connection, so begin none in the last moments.
            if pause >= (left := deadline - time.monotonic() - (deadline - began) / 20):
                time.sleep(max(left, 0))
                raise self._verdict(failures, began, deadline, allowed)
            time.sleep(pause)
        self._note_success(began)
        return result

    def try_once(self, operation: Callable[..., T]) -> T:
        """Do as `run` does, for work that may be left undone. A failure is not reported, and is no outage."""
        began, allowed = time.monotonic(), time_allowed(self._timeout / 2)
        cause = self.outage.cause and self.outage.lasting_cause(began + allowed)
        if allowed and not cause:
            try:
                return self.pool.use(operation, (), began + allowed, allowed)
            except self._errors as error:
                cause = self._backend.describe(error)
        raise StoreUnavailable(self._without_secrets(cause or "there was no time left"))

    def probe(self) -> str | None:
        """Try the store once, without reporting a failure. Returns what went wrong, or None if the store is up."""
        began = time.monotonic()
        try:
            self.pool.use(lambda connection: connection.read(b""), (), began + self._timeout, self._timeout / 2)
        except self._errors as error:
            # A probe never waits for the pool. So for it, a busy pool only means that connecting has failed.
            if isinstance(error, PoolBusy) or not self._backend.as_crowding(error):
                return self._backend.describe(error)
        else:
            self._note_success(began)
        return None

    def _is_still_full(self, error: Exception) -> bool:
        """Whether an operation has just waited in vain for room. If each did, they would hold up all other tasks."""
        since = max(self.outage.answered_at, time.monotonic() - self._timeout)
        return isinstance(error, ServerFull) and self._found_full_at > since

    def _recover(self, error: Exception, tries: int, tried_at: float, began: float, deadline: float) -> float:
        """Prepare for the next try, and return how long to pause before it."""
        now, length = time.monotonic(), max(deadline - began, 1e-3)
        if isinstance(error, LostRace):
            # The longer an operation has waited, the sooner it tries again.
            return min(self._backoff.pause(error.key), length / 10) * (max(deadline - now, 0) / length) ** 2
        if not isinstance(error, Crowding) and self.outage.answered_at < tried_at and now < deadline:
            # What broke this connection has most likely broken the idle ones too.
            self.pool.close_idle()
        return jitter.backoff(tries - 1, 0.01, 0.5)

    def _verdict(
        self, failures: list[tuple[float, Exception]], began: float, deadline: float, allowed: float
    ) -> StoreUnavailable:
        """Say why time ran out. In doubt that is crowding, because only an outage lets a call run without its lock."""
        error = self._real_cause(failures, deadline)
        cause, now, answered_at = self._backend.describe(error), time.monotonic(), self.outage.answered_at
        if isinstance(error, ServerFull):
            self._found_full_at = now
        if isinstance(error, Crowding):
            if isinstance(error, PoolBusy) and answered_at < began:
                self.outage.watch()
            return self._failure(cause, error)
        errors = [failed_at for failed_at, each in failures if not isinstance(each, Crowding)]
        unanswered = [failed_at for failed_at in errors if failed_at > answered_at]
        is_silent = now - max(began, answered_at) >= allowed / 2 and (unanswered == errors or len(unanswered) > 1)
        if is_silent and now < deadline + _STALL:
            self.outage.note_silence(began, cause)
            return self._failure(cause)
        same = [failed_at for failed_at, each in failures if self._backend.describe(each) == cause]
        is_refusal = len(same) >= _TRIES_TO_BELIEVE_AN_ERROR and same[-2] < answered_at
        if is_refusal and not isinstance(error, self._backend.timeout_errors):
            return self._failure(cause)
        # Let the probe find out, or a caller that never has much time would never learn of an outage.
        self.outage.watch()
        return self._failure(cause, SlowAnswer(cause))

    def _real_cause(self, failures: list[tuple[float, Exception]], deadline: float) -> Exception:
        """Pick the error that says the most. The last one often says only that the deadline cut its try short."""
        errors = [error for failed_at, error in failures if failed_at < deadline] or [failures[-1][1]]
        # A full server may hang up before it can be heard, so its one clear answer counts for the other tries too.
        if full := [error for error in errors if isinstance(error, ServerFull)]:
            return full[-1]
        if isinstance(errors[-1], timeouts := self._backend.timeout_errors):
            return next((each for each in reversed(errors) if not isinstance(each, (Crowding, *timeouts))), errors[-1])
        return errors[-1]

    def _without_secrets(self, cause: str) -> str:
        for secret in self._backend.secrets:
            cause = cause.replace(secret, "***")
        return " ".join(cause.split())

    def _failure(self, cause: str, crowding: Crowding | None = None) -> StoreUnavailable:
        label, cause = self._backend.label, self._without_secrets(cause)
        error = StoreUnavailable(f"The store {label} is unavailable: {cause}")
        if crowding:
            error = Contended(f"The store {label} did not serve an operation in time: {cause}")
            # Not the original, whose text and traceback may have a password.
            error.__cause__ = type(crowding)(cause)
        else:
            self._has_failed = True
        signals.store_failed.send(None, store=label, error=error)
        return error

    def _note_success(self, began: float) -> None:
        self.outage.note_answer()
        if self._has_failed:
            self._has_failed = False
            signals.store_recovered.send(None, store=self._backend.label)
        if signals.store_answered.receivers:
            signals.store_answered.send(None, seconds=time.monotonic() - began)
