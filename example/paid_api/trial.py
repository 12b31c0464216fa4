"""Starts the API and two workers, and plays the tenants."""

import contextlib
import itertools
import os
import tempfile
import time

from celery import Celery

from celery_dblock import Locks
from example.demo.cluster import Cluster
from example.paid_api.server import Api

_TASKS = ["example.paid_api.tasks.summarize", "example.paid_api.tasks.translate"]


class Trial(contextlib.ExitStack):
    """Without URLs, the store and the broker are SQLite files."""

    def __init__(self, backend=None, broker=None):
        super().__init__()
        self._backend, self._broker = backend, broker

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="dblock-api-"))
            self.api, name = stack.enter_context(Api()), os.path.basename(folder)
            backend = self._backend or f"sqlite:///{folder}/locks.sqlite"
            broker = self._broker or f"sqla+sqlite:///{folder}/broker.sqlite"
            self.app = stack.enter_context(Celery(broker=broker, set_as_current=False))
            self.app.conf.update(dblock_backend=backend, dblock_namespace=name, task_default_queue=name)
            env = {"EXAMPLE_API": self.api.url, "EXAMPLE_BACKEND": backend, "EXAMPLE_BROKER": broker}
            env |= {"EXAMPLE_NAME": name, "no_proxy": "127.0.0.1"}
            self._cluster = stack.enter_context(Cluster(folder, "example.paid_api.tasks", env))
            for worker in ("worker1", "worker2"):
                self._cluster.start(worker, "worker", "--concurrency", "4", "--hostname", f"{worker}@{name}")
                self.wait_until(lambda worker=worker: self._cluster.has_said(worker, " ready."), f"{worker} to start")
            self.push(stack.pop_all())
        return self

    def send(self, tenant, count, words=40):
        for task in itertools.islice(itertools.cycle(_TASKS), count):
            self.app.send_task(task, [tenant, "word " * words])

    def park_backlog(self, count, words=40):
        self.send("bigcorp", count, words)
        locks = Locks(self.app)
        self.wait_until(lambda: locks.status("llm").waiting + len(self.api.log) >= count, "the backlog to be parked")

    def time_small_tenant(self, tenant, count=5):
        """Return the seconds from sending some calls until the last of them has finished."""
        began, locks = time.monotonic(), Locks(self.app)
        self.send(tenant, count)
        self.wait_until(lambda: len(self.api.served(began, tenant)) == count, f"the calls of {tenant}")
        self.wait_until(lambda: not locks.status(f"plan:{tenant}").holders, f"the last call of {tenant} to end")
        return time.monotonic() - began

    def time_back_off(self):
        """Have the API answer 429 once, and return the seconds until it is called again."""
        before, self.api.is_overloaded = len(self.api.log), True
        self.wait_until(lambda: any(each.refusal for each in self.api.log[before:-1]), "a call after the 429")
        return next(b.at - a.at for a, b in itertools.pairwise(self.api.log[before:]) if a.refusal)

    def exceeded(self):
        return [each for each in self.api.log if each.refusal not in (None, "overload")]

    @staticmethod
    def wait_until(condition, what):
        give_up = time.monotonic() + 180
        while not condition():
            if time.monotonic() > give_up:
                raise RuntimeError(f"Gave up waiting for {what}")
            time.sleep(0.1)
