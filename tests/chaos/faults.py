"""The faults. Each lasts a few seconds, and mends what it broke."""

import contextlib
import signal
import sqlite3
import time

import psutil

from celery_dblock import Locks, StoreUnavailable, lock
from tests.chaos.app import OWN_WORKERS, RELAY_TTL, SHARERS, TTL
from tests.chaos.checker import LONGEST_IDLE, Relay
from tests.support.processes import wait_for
from tests.support.proxy import WRITE
from tests.support.servers import Redis


def insist(command):
    """The fault before may have left the store slow to answer, and an operator would try again."""

    def works():
        with contextlib.suppress(StoreUnavailable):
            command()
            return True

    wait_for(works, "the store to take a command")


class Faults:
    def __init__(self, project, server, link, clock, history, generator):
        self.project, self.server, self.link, self.clock = project, server, link, clock
        self.history, self.random = history, generator
        self.others = [
            project.start_worker("-Q", f"{project.name}-{name}", env={"STORE_TIMEOUT": "10"}, **options)
            for name, options in OWN_WORKERS.items()
        ]
        self.workers = project.workers(2, concurrency=3)
        self.beats = project.beats(2)
        self.all = [self.kill_worker, self.kill_child, self.kill_beat, self.pause_worker, self.pause_beat]
        self.all += [self.restart_worker, self.crowd, self.relay, self.steer]
        self.all += [self.cut, self.silence, self.lose_replies, self.restart_store] if link else [self.lock_file]
        self.all += [self.clock_ahead, self.clock_back] if clock else []

    def send(self, name, *arguments):
        sent, result = time.time(), self.project.app.send_task(name, arguments)
        self.history.sent[result.id] = sent
        return result

    def send_in_order(self, *arguments):
        """Only one thread calls this, so the order of the calls is known."""
        with contextlib.suppress(StoreUnavailable):
            sent, result = time.time(), self.project.app.tasks["ordered"].delay(*arguments)
            self.history.sent[result.id] = sent
            self.history.ordered.append(result.id)

    def _pause(self):
        time.sleep(self.random.uniform(TTL + 0.5, TTL + 3))

    def kill_worker(self):
        self.workers.pop(self.random.randrange(2)).kill()
        self.workers.append(self.project.worker(concurrency=3))

    def restart_worker(self):
        """A warm shutdown, with calls that the worker has prefetched behind long ones."""
        for name in ["pair"] * 2 + ["mutex", "spaced", "merged"] * 8:
            self.send(name, 0, 1 if name == "pair" else 0.05, False)
        worker = self.workers.pop(self.random.randrange(2))
        worker.popen.terminate()
        worker.popen.wait(120)
        self.workers.append(self.project.worker(concurrency=3))

    def crowd(self):
        """Far more calls at once than a gevent worker has connections, on a store that works."""
        for result in [self.send("crowded", 0, 0.2, False) for _ in range(200)]:
            wait_for(result.ready, "the crowd to pass", timeout=150)

    def relay(self):
        """This is no fault. It parks calls behind a holder on an idle worker, to see how promptly they are served."""
        app, key = self.project.app, len(self.history.relays)
        with lock(f"relay:{key}", app=app, ttl=RELAY_TTL, wait=60):
            results = [self.send("relay", key, 0.02, False) for _ in range(12)]
            sent, bystander = time.monotonic(), app.send_task("bystander", queue=f"{self.project.name}-relay")
            passed = self.project.wait("bystander", id=bystander.id)[0]["at"]
            wait_for(lambda: Locks(app).status(f"relay:{key}").waiting == len(results) or results[0].ready())
            # Let the worker finish looking at the lane, so that only the release can wake it.
            time.sleep(1.5)
        self.history.relays.append(Relay([result.id for result in results], passed - sent, time.monotonic()))
        deadline = time.monotonic() + 2 * LONGEST_IDLE
        while not results[-1].ready() and time.monotonic() < deadline:
            time.sleep(0.1)

    def steer(self):
        """This is no fault either. An operator pauses a shared limit for a while, and overrides another."""
        locks = Locks(self.project.app)
        insist(lambda: locks.override("slots", concurrency=2))
        insist(lambda: locks.pause("tenant:*"))
        in_force = time.monotonic() + 2
        for key in range(12):
            time.sleep(0.3)
            self.send(SHARERS[key % 2], key % 3, 0.5, False, 9, False)
            self.send("charge", -len(self.history.pauses) - 1, 0.02, False)
        self.history.pauses.append((in_force, time.monotonic()))
        insist(lambda: locks.resume("tenant:*"))
        insist(lambda: locks.clear_override("slots"))

    def kill_child(self):
        # One that is at work: Celery's pool can hang when an idle child dies holding the pool's own lock.
        began = len(self.project.journal.read())
        children = {child.pid: child for worker in self.workers for child in worker.children()}
        for _ in range(100):
            time.sleep(0.05)
            for note in self.project.journal.read()[began:]:
                if note["event"] == "start" and note["pid"] in children:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        children[note["pid"]].kill()
                    return

    def kill_beat(self):
        self.beats.pop(self.random.randrange(2)).kill()
        self.beats += self.project.beats(1)

    def pause_worker(self):
        self._stop(self.random.choice(self.workers))

    def pause_beat(self):
        self._stop(self.random.choice(self.beats))

    def _stop(self, process):
        process.signal(signal.SIGSTOP)
        self._pause()
        process.signal(signal.SIGCONT)

    def cut(self):
        for _ in range(10):
            self.link.cut()
            time.sleep(self.random.uniform(0, 0.2))

    def silence(self):
        self.link.mode = "silent"
        self._pause()
        self.link.mend()

    def lose_replies(self):
        for _ in range(40):
            self.link.lose_reply_to = WRITE
            time.sleep(0.05)

    def restart_store(self):
        # A Redis that is killed forgets its locks, which is a stated limit. The databases must survive it.
        self.server.stop() if isinstance(self.server, Redis) else self.server.process.kill()
        self.server.start()

    def clock_ahead(self):
        with self._clock_at(4 * TTL):
            time.sleep(self.random.uniform(0.2, 1.5))

    def clock_back(self):
        with self._clock_at(-30):
            before, until = len(self.project.notes("start", task="paced")), time.monotonic() + 25
            for _ in range(8):
                self.send("paced", 0, 0.02, False)
            while len(self.project.notes("start", task="paced")) < before + 5:
                if time.monotonic() > until:
                    self.history.frozen.append(until)
                    return
                time.sleep(0.5)

    @contextlib.contextmanager
    def _clock_at(self, offset):
        self.history.steps.append((time.monotonic(), offset))
        self.clock.set(offset)
        yield
        self.history.steps.append((time.monotonic(), -offset))
        self.clock.set(0)

    def lock_file(self):
        path = self.project.app.conf.dblock_backend.removeprefix("sqlite:///")
        with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            self._pause()
