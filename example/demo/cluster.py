"""Starts the demo's workers and beats, and leaves none behind."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path


class Cluster(contextlib.AbstractContextManager):
    def __init__(self, folder, app="example.tasks", env=None):
        self.folder, self.app, self.env = Path(folder), app, env or {}
        self.processes = {}

    def start(self, name, *arguments):
        paths = [str(Path(__file__).parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
        level = [] if arguments[0] == "dblock" else ["--loglevel", "INFO"]
        with (self.folder / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", "celery", "-A", self.app, *arguments, *level],
                cwd=self.folder,
                env=os.environ | self.env | {"PYTHONPATH": os.pathsep.join(paths)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def log_of(self, name):
        log = (self.folder / f"{name}.log").read_text(errors="replace")
        if self.processes[name].poll() is not None:
            raise RuntimeError(f"{name} has exited:\n{log[-2000:]}")
        return log

    def has_said(self, name, text):
        return text in self.log_of(name)

    def kill(self, name):
        process = self.processes.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)
