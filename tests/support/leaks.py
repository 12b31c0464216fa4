"""Finds what a test has left behind in pytest's own process, where it would change the tests that follow."""

import importlib
import inspect
import os
import pkgutil
import sys
import sysconfig
import threading
import time
import types

from celery import Celery
from celery import signals as celery_signals
from celery.app import app_or_default
from celery.utils.dispatch import Signal

import celery_dblock
from celery_dblock import signals
from celery_dblock.history import recorder
from celery_dblock.stores import pool
from celery_dblock.util.threads import background_jobs, heartbeat, probes, recording
from tests.support.processes import wait_for

_WATCHED = ("celery_dblock", "celery", "kombu", "redis")
_LIBRARY_FOLDERS = (*celery_dblock.__path__, *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_TIME_TO_END = 30


class Leaks:
    """Compares this process with how it was at the previous check."""

    def __init__(self):
        # A module must be seen before a test can patch it. Those for Django cannot be imported without its settings.
        for module in pkgutil.walk_packages(celery_dblock.__path__, "celery_dblock."):
            if "django" not in module.name:
                importlib.import_module(module.name)
        self._attributes, self._module_count = {}, 0
        self._receivers, self._threads, self._renewals = set(), set(threading.enumerate()), set()
        self._app, self._environment, self._shared_tasks = app_or_default(), _environment(), set()
        self.find()

    def find(self, patience=_TIME_TO_END):
        """Describe each new leak. A thread is given `patience` seconds to end."""
        return [*self._patches(), *self._new_receivers(), *self._new_threads(patience), *self._other_state()]

    def _patches(self):
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            for owner in _modules_and_classes():
                self._attributes.setdefault(owner, {})
        for owner, before in self._attributes.items():
            if vars(owner) == before:
                continue
            self._attributes[owner] = now = dict(vars(owner))
            is_ours = getattr(owner, "__module__", owner.__name__).startswith("celery_dblock")
            for name, value in now.items():
                is_replaced = name in before and value is not before[name] and not name.startswith("__")
                if (is_replaced and is_ours) or (value is not before.get(name) and _is_test_code(value)):
                    yield f"a patch of {owner.__name__}.{name}"

    def _new_receivers(self):
        for signal in (*vars(celery_signals).values(), *vars(signals).values()):
            for key, receiver in signal.receivers if isinstance(signal, Signal) else ():
                # Celery keeps most receivers as weak references.
                function = receiver if inspect.isroutine(receiver) else receiver()
                if _is_test_code(function) and (signal.name, key) not in self._receivers:
                    self._receivers.add((signal.name, key))
                    yield f"a receiver of {signal.name}"

    def _new_threads(self, patience):
        deadline = time.monotonic() + patience
        for thread in set(threading.enumerate()) - self._threads:
            self._threads.add(thread)
            # The library's timer threads serve the whole process. `threading` did not start them, and cannot join them.
            if not thread.name.startswith("Dummy"):
                thread.join(max(deadline - time.monotonic(), 0))
                if thread.is_alive():
                    yield f"the thread {thread.name}"

    def _other_state(self):
        app, environment, renewals = app_or_default(), _environment(), set(heartbeat.jobs())
        if app is not self._app:
            yield f"{app.main} as the current app"
        if environment != self._environment:
            yield "a changed environment"
        if renewals - self._renewals:
            yield "a lease that is still being renewed"
        shared_tasks = set(Celery(set_as_current=False).tasks)
        yield from (f"the task {name}, which is shared with every app" for name in shared_tasks - self._shared_tasks)
        self._app, self._environment, self._renewals, self._shared_tasks = app, environment, renewals, shared_tasks


def close_stores():
    """End the background jobs and the connections of every store. One that is used again reconnects."""

    def cancel_jobs():
        # A job that is running may set itself again, so they are only gone if none was running beforehand.
        timers = (background_jobs, probes, recording)
        were_idle = all(not timer._busy and timer._ready.empty() for timer in (*timers, heartbeat))
        for timer in timers:
            for job in timer.jobs():
                timer.cancel(job)
        return were_idle

    wait_for(cancel_jobs, "background jobs to end", timeout=90)
    recorder._recorders.clear()
    for each in list(pool._pools):
        each.close_idle()


def _environment():
    return {name: value for name, value in os.environ.items() if name != "PYTEST_CURRENT_TEST"}


def _modules_and_classes():
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in _WATCHED:
            yield module
            # Not `isinstance`, which would make Celery's lazy proxies load what they stand for.
            yield from (
                each for each in vars(module).values() if issubclass(type(each), type) and each.__module__ == name
            )


def _is_test_code(value):
    if type(value) in (property, classmethod, staticmethod):
        value = value.fget if type(value) is property else value.__func__
    is_function = type(value) is types.FunctionType
    return is_function and not value.__code__.co_filename.startswith((*_LIBRARY_FOLDERS, "<"))
