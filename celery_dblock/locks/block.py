"""What `lock()` returns: it holds a lock in a ``with`` or ``async with`` block, or a function that it decorates."""

import asyncio
import contextvars
import functools
import inspect
import time
from collections.abc import Callable, Generator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple, TypeVar, cast

from celery.app import Celery, app_or_default

from celery_dblock.locks.acquisition import as_error, pauses_to_acquire, random_id, sleep_through
from celery_dblock.locks.lease import Lease
from celery_dblock.locks.needs import Needs
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.locks.reservation import Answer
from celery_dblock.policy.model import Attempt, Outcome
from celery_dblock.stores.store import Store
from celery_dblock.util.threads import background_jobs

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Request(NamedTuple):
    store: Store
    needs: Needs
    timeout: int

    def pauses(self) -> Generator[float, None, Answer]:
        key, limits, others, _ = self.needs
        attempt = Attempt(limits, "defer" if self.timeout else "drop", random_id(), others=others, has_own_key=False)
        return pauses_to_acquire(self.store, key, attempt, None, self.timeout, through_outages=True)


class Block:
    """`request` checks the user's arguments and calls the limits' functions, each time that a block begins."""

    def __init__(self, app: Celery | None, request: Callable[[Celery], Request]) -> None:
        self._app, self._request = app, request
        self._answer: Answer | None = None
        self._is_used = False

    def __enter__(self) -> Lease:
        self._use()
        request = self._request(app_or_default(self._app))
        self._answer = sleep_through(request.store, request.pauses())
        try:
            return self._begin(request.needs)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        if isinstance(self._answer, LeaseKeeper):
            self._answer.release(Outcome.RESULT)

    async def __aenter__(self) -> Lease:
        self._use()
        # Each thread has a current app of its own.
        request = await _on_a_thread(functools.partial(self._request, app_or_default(self._app)))
        try:
            with closing(request.pauses()) as pauses:
                while (pause := await _on_a_thread(functools.partial(self._try, pauses))) is not None:
                    await asyncio.sleep(pause)
                    if not request.store.backend.clock_runs:
                        request.store.backend.sleep(pause)
            return self._begin(request.needs)
        except BaseException as error:
            if isinstance(self._answer, LeaseKeeper):
                await _clean_up(functools.partial(self._answer.abandon, at_once=True), error)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await _clean_up(self.__exit__, error)

    def __call__(self, function: F) -> F:
        def locked(*args: Any, **kwargs: Any) -> object:
            with Block(self._app, self._request):
                return function(*args, **kwargs)

        async def locked_coroutine(*args: Any, **kwargs: Any) -> object:
            async with Block(self._app, self._request):
                return await function(*args, **kwargs)

        return cast(F, functools.wraps(function)(locked_coroutine if inspect.iscoroutinefunction(function) else locked))

    def _use(self) -> None:
        if self._is_used:
            raise RuntimeError("What lock() returns is for one block: call lock() again for the next")
        self._is_used = True

    def _try(self, pauses: Generator[float, None, Answer]) -> float | None:
        """Return how long to sleep, or None once there is an answer. That is kept where cancelling cannot lose it."""
        try:
            return next(pauses)
        except StopIteration as end:
            self._answer = end.value
            return None

    def _begin(self, needs: Needs) -> Lease:
        if not isinstance(answer := cast(Answer, self._answer), LeaseKeeper):
            raise as_error(needs.key, answer)
        answer.keep_alive()
        return Lease(answer, needs)


async def _clean_up(work: Callable[[], None], cause: BaseException | None) -> None:
    """This has a thread of its own, since those of the loop may all be busy with waiting for this very lock."""
    if isinstance(cause, GeneratorExit):
        # The coroutine is being thrown away, as when its loop has been closed, and can await nothing more.
        background_jobs.schedule(work, time.monotonic())
        return
    executor = ThreadPoolExecutor(1)
    try:
        await _on_a_thread(work, executor)
    finally:
        executor.shutdown(wait=False)


async def _on_a_thread(work: Callable[[], T], executor: Executor | None = None) -> T:
    """Unlike ``asyncio.to_thread``, this outwaits the work if it is cancelled, so that its caller can clean up."""
    future = asyncio.get_running_loop().run_in_executor(executor, contextvars.copy_context().run, work)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        raise cancelled from future.exception()
    return future.result()
