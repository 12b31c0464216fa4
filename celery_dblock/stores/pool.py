"""Keeps connections open between operations."""

import contextlib
import queue
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from celery_dblock.stores.base import Backend, Connection
from celery_dblock.util.threads import Timer, native, register_at_fork

T = TypeVar("T")

_MOST_CONNECTIONS = 8

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_inherited: list[object] = []
"""Connections from before a fork. If the child closed or collected one, that would end the parent's session."""


class LostRace(Exception):
    """Another writer came first. Unlike after any other error, the connection can be used again."""


class Pool:
    """Tasks share a few connections. Each background thread has one of its own.

    That way a renewal never waits behind tasks, and no gevent socket is used from two threads.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._thread_id = native("_thread", "get_ident")
        self._open()
        _pools.add(self)

    def _open(self) -> None:
        self._shared: list[Connection] = []
        self._own: dict[int, list[Connection]] = {}
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MOST_CONNECTIONS):
            self._permits.put(None)

    def use(self, work: Callable[..., T], arguments: tuple[object, ...], deadline: float, timeout: float) -> T:
        """Call ``work(connection, *arguments)``. It has until `deadline`, and at most `timeout` seconds."""
        if (thread := self._thread_id()) in Timer.runner_ids:
            idle, permits = self._own.setdefault(thread, []), None
        else:
            idle, permits = self._shared, self._permits
            try:
                # This wait can overrun (see `NativeEvent`), but only until another thread returns a connection.
                permits.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise TimeoutError("every connection was busy") from None
        try:
            try:
                connection = idle.pop()
            except IndexError:
                connection = self._backend.connect(deadline)
            connection.deadline = min(deadline, time.monotonic() + timeout)
            try:
                result = work(connection, *arguments)
            except LostRace:
                idle.append(connection)
                raise
            except BaseException:
                connection.close()
                # What broke this connection has most likely broken the idle ones too.
                self.close_idle()
                raise
            idle.append(connection)
            return result
        finally:
            if permits is not None:
                permits.put(None)

    def close_idle(self) -> None:
        idle = self._own.get(self._thread_id(), self._shared)
        # Another thread may take the last one at any moment, so it is no use checking first.
        with contextlib.suppress(IndexError):
            while True:
                idle.pop().close()

    def forget_parent(self) -> None:
        _inherited.append((self._shared, self._own))
        self._open()


def _after_fork() -> None:
    for pool in _pools:
        pool.forget_parent()


register_at_fork(after_in_child=_after_fork)
