"""Keeps the lock of a body that is a coroutine or a generator, which only runs after the task has returned it."""

import asyncio
import contextlib
import inspect
import itertools
import time
import types
import weakref
from collections.abc import AsyncGenerator, Callable, Generator
from typing import TYPE_CHECKING, Any

from celery_dblock.policy.model import Outcome
from celery_dblock.tasks import CeleryTask
from celery_dblock.util.threads import background_jobs

if TYPE_CHECKING:
    from celery_dblock.tasks.execution import Execution


def keep_locked(execution: "Execution", body: Any) -> object:
    """Return an object of the same kind, which releases the lock once the body has ended or is thrown away."""
    locked: Any = _WRAPPERS[type(body)](execution, body)
    locked.__qualname__ = body.__qualname__
    # A body that never starts runs no ``finally``. The collector can strike anywhere, so it must not use the store.
    weakref.finalize(locked, _release_later, execution).atexit = False
    return locked


def will_be_awaited(task: CeleryTask) -> bool:
    """Whether a call of the task gives a coroutine to code that runs in an event loop."""
    if not inspect.iscoroutinefunction(inspect.unwrap(task.run)):
        return False
    try:
        return asyncio.get_running_loop().is_running()
    except RuntimeError:
        return False


async def after_pauses(first: float, others: Generator[float, None, None], start: Callable[[], object]) -> object:
    """Sleep in the event loop until a call has been decided, and then start it and await its body."""
    with contextlib.closing(others):
        for pause in itertools.chain([first], others):
            await asyncio.sleep(pause)
    return await body if inspect.isawaitable(body := start()) else body


async def with_lease(execution: "Execution", coroutine: Any) -> object:
    """Await one of the user's coroutines, such as a hook, which then sees ``self.lease``."""
    return await _Awaiting(execution, coroutine)


async def _coroutine(execution: "Execution", body: Any) -> object:
    with _releasing(execution):
        return await _Awaiting(execution, body)


def _generator(execution: "Execution", body: Any) -> Generator[object, object, object]:
    with _releasing(execution):
        return (yield from _steps(execution, body))


async def _async_generator(execution: "Execution", body: Any) -> AsyncGenerator[object, object]:
    with _releasing(execution), contextlib.suppress(StopAsyncIteration):
        step = body.asend(None)
        while True:
            item = await _Awaiting(execution, step)
            try:
                step = body.asend((yield item))
            except BaseException as error:
                step = body.athrow(error)


class _Awaiting:
    def __init__(self, execution: "Execution", awaitable: Any) -> None:
        self._steps = _steps(execution, awaitable)

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._steps


def _steps(execution: "Execution", body: Any) -> Generator[Any, Any, Any]:
    """Do as ``yield from`` does. Each step sees ``self.lease``, and the caller's code between the steps does not."""
    resume, value = body.send, None
    while True:
        try:
            item = execution.run(resume, [value], {})
        except StopIteration as end:
            return end.value
        try:
            resume, value = body.send, (yield item)
        except BaseException as error:
            resume, value = body.throw, error


@contextlib.contextmanager
def _releasing(execution: "Execution") -> Generator[None]:
    try:
        yield
    except BaseException as error:
        execution.release(execution.outcome_of(error))
        raise
    execution.release(Outcome.SUCCESS)


def _release_later(execution: "Execution") -> None:
    if execution.keeper and not execution.keeper.is_released:
        background_jobs.schedule(execution.release_if_interrupted, time.monotonic())


_WRAPPERS: dict[type, Callable[["Execution", Any], object]] = {
    types.CoroutineType: _coroutine,
    types.GeneratorType: _generator,
    types.AsyncGeneratorType: _async_generator,
}
KINDS = tuple(_WRAPPERS)
