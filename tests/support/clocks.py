"""Steps the clock of one server, as NTP or an operator would."""

import glob
import os

from tests.support.servers import MissingServer


class Clock:
    """Give it a server that has not started yet."""

    def __init__(self, server):
        if not (found := glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")):
            raise MissingServer("libfaketime is not installed: apt install libfaketime")
        self._file = server.folder / "clock"
        self.set(0)
        server.options["env"] = os.environ | {
            # With libc's allocator in front, because jemalloc reads the clock before libfaketime is ready.
            "LD_PRELOAD": f"{found[0]} libc.so.6",
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
            # Without this, MySQL waits for ever on its condition variables.
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "FAKETIME_DISABLE_SHM": "1",
        }

    def set(self, seconds_ahead):
        self._file.with_suffix(".new").write_text(f"{seconds_ahead:+}")
        self._file.with_suffix(".new").replace(self._file)
