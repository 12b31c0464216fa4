"""Keeps links open between operations."""

import os
import queue
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from celery_dblock.stores.base import Backend, Link
from celery_dblock.util.threads import Timer, native

T = TypeVar("T")

_MOST_LINKS = 8

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
# Closing a link that the parent opened would end the parent's session too, and so would collecting it.
_inherited: list[object] = []


class LostRace(Exception):
    """Another writer came first. Unlike any other error, it leaves the link fit for use."""


class Pool:
    """Tasks share a few links. Each background thread has one of its own.

    So a renewal never queues behind tasks, and no socket of gevent's is used from two threads.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._thread_id = native("_thread", "get_ident")
        self._open()
        _pools.add(self)

    def _open(self) -> None:
        self._shared: list[Link] = []
        self._own: dict[int, list[Link]] = {}
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MOST_LINKS):
            self._permits.put(None)

    def use(self, work: Callable[..., T], arguments: tuple[Any, ...], deadline: float, patience: float) -> T:
        """Call ``work(link, *arguments)``. The link serves until `deadline`, and for at most `patience` seconds."""
        if (thread := self._thread_id()) in Timer.runner_ids:
            idle, permits = self._own.setdefault(thread, []), None
        else:
            idle, permits = self._shared, self._permits
            try:
                # It can oversleep (see `Bell`), but here only until the next link comes back.
                permits.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise TimeoutError("every connection was busy") from None
        try:
            try:
                link = idle.pop()
            except IndexError:
                link = self._backend.connect(deadline)
            link.deadline = min(deadline, time.monotonic() + patience)
            try:
                result = work(link, *arguments)
            except LostRace:
                idle.append(link)
                raise
            except BaseException:
                link.close()
                # Whatever broke it has most likely broken the idle ones.
                self.close_idle()
                raise
            idle.append(link)
            return result
        finally:
            if permits is not None:
                permits.put(None)

    def close_idle(self) -> None:
        idle = self._own.get(self._thread_id(), self._shared)
        while True:
            try:
                link = idle.pop()
            except IndexError:
                return
            link.close()

    def forget_parent(self) -> None:
        _inherited.append((self._shared, self._own))
        self._open()


def _after_fork() -> None:
    for pool in _pools:
        pool.forget_parent()


os.register_at_fork(after_in_child=_after_fork)
