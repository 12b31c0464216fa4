"""A Celery project in a folder, with real worker and beat processes."""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

from tests.support.jobs import Journal
from tests.support.processes import Process, wait_for

ROOT = Path(__file__).parents[2]

_HEAD = """
import os, signal, time
from celery import Celery, signals
from celery.schedules import crontab
from tests.support.jobs import Journal

journal = Journal({folder!r})
app = Celery(__name__, set_as_current=False)
app.conf.update({settings!r})
"""


def job(name="job", base="SingletonTask", **options):
    """The source of a task. With no base it is a plain task, and imports nothing of ours."""
    arguments = "".join(f", {option}={value!r}" for option, value in options.items())
    arguments += f", base={base}" if base else ""
    return (f"from celery_dblock import {base}" if base else "") + textwrap.dedent(f"""
        @app.task(name={name!r}, bind=True, shared=False{arguments})
        def {name}(self, key=None, seconds=0, gate=None, value=None, fail=0):
            try:
                return journal.work(self, key, seconds, gate, value, fail)
            except ConnectionError as error:
                raise self.retry(exc=error, countdown=0)
    """)


def in_processes(source):
    """Source that a project's workers and beats run, and the test does not when it imports the project to send calls.

    Any patch or signal receiver belongs in here, or it would stay in pytest's process for all later tests.
    """
    return f"\nif os.environ.get('DBLOCK_TEST_PROCESS'):\n{textwrap.indent(textwrap.dedent(source), '    ')}\n"


class Project(contextlib.AbstractContextManager):
    def __init__(self, source, store, broker, results=None, **settings):
        self.folder = Path(tempfile.mkdtemp(prefix="dblock-project-"))
        self.name = f"project_{os.urandom(4).hex()}"
        self.journal = Journal(self.folder)
        self.processes = []
        self._module = None
        settings = {
            "broker_url": broker,
            "result_backend": results,
            "task_default_queue": self.name,
            "control_exchange": self.name,
            **({"dblock_backend": store} if store else {}),
            **settings,
        }
        self.path = self.folder / f"{self.name}.py"
        self.path.write_text(_HEAD.format(folder=str(self.folder), settings=settings) + source)
        self.env = os.environ | {"C_FORCE_ROOT": "1", "DBLOCK_TEST_PROCESS": "1"}
        self.env["PYTHONPATH"] = os.pathsep.join([str(self.folder), str(ROOT)])

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        if self._module:
            self.app.close()
            del sys.modules[self.name]
        shutil.rmtree(self.folder, ignore_errors=True)

    def __getattr__(self, name):
        """The app and the tasks, as a sender in this process has them."""
        if self._module is None:
            spec = importlib.util.spec_from_file_location(self.name, self.path)
            self._module = sys.modules[self.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self._module)
        return getattr(self._module, name)

    def start(self, *arguments, env=None):
        log = self.folder / f"{arguments[0]}-{len(self.processes) + 1}.log"
        command = [sys.executable, "-m", "celery", "-A", self.name, *arguments]
        self.processes.append(process := Process(command, log, cwd=self.folder, env=self.env | (env or {})))
        return process

    def start_worker(self, *arguments, pool="prefork", concurrency=2, level="INFO", env=None):
        alone = ["--without-gossip", "--without-mingle", "-n", f"worker{len(self.processes) + 1}@test"]
        return self.start("worker", "-P", pool, "-c", concurrency, "-l", level, *alone, *arguments, env=env)

    def workers(self, count, *arguments, **options):
        started = [self.start_worker(*arguments, **options) for _ in range(count)]
        for worker in started:
            worker.wait_for_log(" ready.")
        return started

    def worker(self, *arguments, **options):
        return self.workers(1, *arguments, **options)[0]

    def beats(self, count, scheduler="dblock", env=None):
        started = [self.start("beat", "-S", scheduler, "-l", "INFO", env=env) for _ in range(count)]
        for beat in started:
            beat.wait_for_log("celery-dblock uses")
        return started

    def celery(self, *arguments, stdin="", env=None):
        command = [sys.executable, "-m", "celery", "-A", self.name, *arguments]
        options = {"cwd": self.folder, "env": self.env | (env or {}), "timeout": 120}
        return subprocess.run(command, input=stdin, capture_output=True, text=True, **options)

    def queued(self, queue):
        """Count the messages in a queue that no worker has."""
        with self.app.connection_for_read() as connection:
            return connection.default_channel.queue_declare(queue, passive=True).message_count

    def notes(self, event, **wanted):
        return [note for note in self.journal.read() if (wanted | {"event": event}).items() <= note.items()]

    def wait(self, event, count=1, **wanted):
        """Wait for at least so many notes, and return them."""
        wait_for(lambda: len(self.notes(event, **wanted)) >= count, f"{count} of {event} with {wanted}")
        return self.notes(event, **wanted)

    def hold(self, task, *args, **kwargs):
        """Start a call that runs until the function that is returned is called. That gives its result."""
        gate = os.urandom(4).hex()
        result = task.delay(*args, gate=gate, **kwargs)
        self.wait("start", id=result.id)

        def finish():
            self.journal.open(gate)
            return result.get(timeout=60)

        finish.id, finish.gate, finish.result = result.id, gate, result
        return finish

    def most_at_once(self, **wanted):
        running = most = 0
        for note in sorted(self.notes("start", **wanted) + self.notes("end", **wanted), key=lambda note: note["at"]):
            running += 1 if note["event"] == "start" else -1
            most = max(most, running)
        return most

    @property
    def logs(self):
        return "\n".join(process.log for process in self.processes)

    def report(self):
        tails = [f"--- {process.log_path.name}\n{process.log[-6000:]}" for process in self.processes]
        return "\n".join([*tails, "--- journal", *map(str, self.journal.read()[-30:])])
