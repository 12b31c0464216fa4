"""The faults. Each lasts a few seconds, and mends what it broke."""

import contextlib
import signal
import sqlite3
import time

import psutil

from tests.chaos.app import TTL
from tests.support.proxy import WRITE
from tests.support.servers import Redis


class Faults:
    def __init__(self, project, server, link, generator):
        self.project, self.server, self.link, self.random = project, server, link, generator
        self.workers = project.workers(2, concurrency=3)
        self.beats = project.beats(2)
        self.all = [self.kill_worker, self.kill_child, self.kill_beat, self.pause_worker, self.pause_beat]
        self.all += [self.cut, self.silence, self.lose_replies, self.restart_store] if link else [self.lock_file]

    def _pause(self):
        time.sleep(self.random.uniform(TTL + 0.5, TTL + 3))

    def kill_worker(self):
        self.workers.pop(self.random.randrange(2)).kill()
        self.workers.append(self.project.worker(concurrency=3))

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

    def lock_file(self):
        path = self.project.app.conf.dblock_backend.removeprefix("sqlite:///")
        with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            self._pause()
