"""Keeps links open between operations."""

import os
import queue
import time
import weakref

from celery_dblock.stores.base import Backend, Link
from celery_dblock.threads import Timer, native

_MOST_LINKS = 8

_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()
# Closing a link that the parent opened would end the parent's session too, and so would collecting it.
_inherited: list[object] = []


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

    def take(self, deadline: float, patience: float) -> Link:
        """A link that works until `deadline`, and for at most `patience` seconds. It must be given back."""
        if (thread := self._thread_id()) in Timer.runner_ids:
            idle = self._own.setdefault(thread, [])
        else:
            idle = self._shared
            try:
                self._permits.get(timeout=max(0, deadline - time.monotonic()))
            except queue.Empty:
                raise TimeoutError("every connection was busy") from None
        try:
            try:
                link = idle.pop()
            except IndexError:
                link = self._backend.connect(deadline)
            link.deadline = min(deadline, time.monotonic() + patience)
        except BaseException:
            self.give_back(None)
            raise
        return link

    def give_back(self, link: Link | None) -> None:
        idle = self._own.get(self._thread_id(), self._shared)
        if link is not None:
            idle.append(link)
        if idle is self._shared:
            self._permits.put(None)

    def discard(self, link: Link) -> None:
        """Give back a link that failed. Whatever broke it has most likely broken the idle ones."""
        self.give_back(None)
        link.close()
        self.close_idle()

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
