"""What the tasks of a test project do. Each notes its start and end in the project's journal."""

import json
import os
import time
from pathlib import Path


class Journal:
    def __init__(self, folder):
        self.folder = Path(folder)

    def note(self, event, **fields):
        # The monotonic clock is the same for all processes, and no test skews it.
        line = json.dumps({"event": event, "at": time.monotonic(), "pid": os.getpid(), **fields}, default=repr)
        descriptor = os.open(self.folder / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, f"{line}\n".encode())
        os.close(descriptor)

    def read(self):
        path = self.folder / "journal"
        # What follows the last newline is empty, or is still being written.
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait_at(self, gate):
        deadline = time.monotonic() + 150
        while not (self.folder / f"gate-{gate}").exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def work(self, task, key, seconds, gate, value, fail):
        request, lease = task.request, getattr(task, "lease", None)
        about = {
            "run": os.urandom(6).hex(),
            "task": task.name,
            "id": request.id,
            "retries": request.retries,
            "slot": (request.headers or {}).get("dblock_slot"),
            "token": lease and lease.token,
            "key": key,
            "value": value,
        }
        self.note("start", wall=time.time(), **about)
        try:
            if gate:
                self.wait_at(gate)
            if seconds:
                time.sleep(seconds)
            if request.retries < fail:
                raise ConnectionError("failing as told")
            return value
        finally:
            self.note("end", lost=bool(lease and lease.lost), **about)
