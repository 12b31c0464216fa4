"""Keeps connections open between operations."""

import contextlib
import queue
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from celery_dblock.stores.base import Backend, Connection
from celery_dblock.stores.crowding import LostRace, PoolBusy
from celery_dblock.util.green import SocketThread, is_gevent
from celery_dblock.util.threads import Timer, register_at_fork

T = TypeVar("T")

Pooled = tuple[Connection, SocketThread | None]
"""A connection and, under gevent, the one thread that may use it."""

_MOST_CONNECTIONS = 8
_WAIT_FOR_RETURN = 0.5

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
_inherited: list[object] = []
"""Connections from before a fork. If the child closed or collected one, that would end the parent's session."""


class Pool:
    """All threads share the connections, so a holder can renew even if the server takes no new ones.

    Tasks take turns for a few of them. Background threads skip that queue, so that a renewal never waits behind tasks.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._open()
        _pools.add(self)

    def _open(self) -> None:
        self._idle: list[Pooled] = []
        self._in_use: set[Pooled] = set()
        self._next_in_line: set[object] = set()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MOST_CONNECTIONS):
            self._permits.put(None)

    def use(
        self,
        work: Callable[..., T],
        arguments: tuple[object, ...],
        deadline: float,
        timeout: float,
        had_no_room: bool = False,
    ) -> T:
        """Call ``work(connection, *arguments)``. It has until `deadline`, and at most `timeout` seconds.

        `had_no_room` says that the last try could open no connection.
        """
        if Timer.is_running_a_job():
            permits, returned = None, self._next_returned(deadline) if had_no_room else None
        else:
            permits, returned = self._permits, None
            try:
                # Stop waiting early, since work that is cut short costs its connection. This wait can overrun (see
                # `NativeEvent`), but only until another thread returns a connection.
                permits.get(timeout=max(0, deadline - timeout / 2 - time.monotonic()))
            except queue.Empty:
                raise PoolBusy("all of this process's connections were in use") from None
        try:
            _, thread = pooled = returned or self._take(deadline)
            until = min(deadline, time.monotonic() + timeout)
            if thread is None:
                return self._work_with(pooled, until, work, arguments)
            # The thread puts the connection back itself. This greenlet may be kept waiting by one that never yields.
            return thread.call(until, lambda: self._work_with(pooled, until, work, arguments))
        finally:
            if permits is not None:
                permits.put(None)

    def _take(self, deadline: float) -> Pooled:
        try:
            if Timer.is_running_a_job() or not self._next_in_line:
                return self._idle.pop()
        except IndexError:
            pass
        thread = SocketThread() if is_gevent() else None
        try:
            connect = partial(self._backend.connect, deadline)
            return (thread.call(deadline, connect) if thread else connect()), thread
        except BaseException as error:
            if thread:
                thread.stop()
            if self._in_use and isinstance(error, (OSError, *self._backend.transient_errors)):
                raise PoolBusy("this process's connections were in use, and it could open no more") from error
            raise

    def _next_returned(self, deadline: float) -> Pooled | None:
        """Wait for a connection that is in use, ahead of all tasks. Busy ones would never leave it idle for long."""
        place, give_up = object(), min(deadline, time.monotonic() + _WAIT_FOR_RETURN)
        self._next_in_line.add(place)
        try:
            while (self._idle or self._in_use) and time.monotonic() < give_up:
                with contextlib.suppress(IndexError):
                    return self._idle.pop()
                time.sleep(0.001)
            return None
        finally:
            self._next_in_line.discard(place)

    def _work_with(self, pooled: Pooled, deadline: float, work: Callable[..., T], arguments: tuple[object, ...]) -> T:
        is_usable, connection = False, pooled[0]
        try:
            self._in_use.add(pooled)
            connection.deadline = deadline
            result = work(connection, *arguments)
            is_usable = True
            return result
        except LostRace:
            is_usable = True
            raise
        finally:
            self._in_use.discard(pooled)
            if is_usable:
                self._idle.append(pooled)
            else:
                _close(pooled)

    def close_idle(self) -> None:
        # Another thread may take the last one at any moment, so it is no use checking first.
        with contextlib.suppress(IndexError):
            while True:
                _close(self._idle.pop())

    def forget_parent(self) -> None:
        _inherited.append((self._idle, self._in_use))
        self._open()


def _close(pooled: Pooled) -> None:
    connection, thread = pooled
    if thread:
        thread.stop(connection.close)
    else:
        connection.close()


def _after_fork() -> None:
    for pool in _pools:
        pool.forget_parent()


register_at_fork(after_in_child=_after_fork)
