"""Processes and ports that belong to this run alone."""

import contextlib
import fcntl
import os
import random
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

_port_locks = []


def wait_for(condition, what="the condition", timeout=60):
    """Returns the condition's first true value."""
    deadline, used = time.monotonic() + timeout, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        # A condition that reads a long journal must not take the processor from the workers that it waits for.
        time.sleep(min(max(5 * (time.thread_time() - used), 0.02), 0.5))
        used = time.thread_time()
    return value


def free_port():
    """A port below the range of outgoing connections, which no other run takes even while its server is down."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 500):
        lock = open(Path(tempfile.gettempdir(), f"celery-dblock-port-{os.getuid()}-{port}"), "w")  # noqa: SIM115
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            lock.close()
        else:
            _port_locks.append(lock)
            return port
    raise RuntimeError("no free port")


class Process:
    """A process in a session of its own, so that it can be ended with all its children and nothing else."""

    def __init__(self, command, log, **options):
        self.log_path = Path(log)
        with self.log_path.open("ab") as output:
            self.popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                **options,
            )
        self.pid = self.popen.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    @property
    def is_alive(self):
        return self.popen.poll() is None

    def wait_for_log(self, text):
        def found():
            was_alive = self.is_alive
            if text in self.log:
                return True
            assert was_alive, f"the process ended without saying {text!r}:\n{self.log}"
            return False

        wait_for(found, repr(text), timeout=90)

    def children(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(self.pid).children(recursive=True)
        return []

    def signal(self, number):
        if self.is_alive:
            os.killpg(self.pid, number)

    def kill(self):
        # Some servers put their children in sessions of their own.
        children = self.children() if self.is_alive else []
        self.signal(signal.SIGKILL)
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        self.popen.wait()
