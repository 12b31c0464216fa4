"""The reasons for which a store that works may still not serve an operation. None of them is an outage.

When time runs out for one of these, the store raises `Contended`, with the reason as its ``__cause__``.
"""


class Crowding(Exception):
    """The store works, so no call may run without its lock."""


class LostRace(Crowding):
    """Another writer changed the record first. Unlike after any other error, the connection can be used again."""

    def __init__(self, why: str = "other writers kept changing the record", key: bytes = b"") -> None:
        super().__init__(why)
        self.key = key


class PoolBusy(Crowding):
    """Other threads of this process were using all of its connections."""


class FileLocked(Crowding):
    """Another process kept the SQLite file locked."""


class ServerFull(Crowding):
    """The server takes no more connections. It still serves those that it has, so other processes hold locks."""


class OutOfFiles(Crowding):
    """This process may open no more files, and so no more connections."""


class SlowAnswer(Crowding):
    """Time ran out before the store had been silent for long enough to be called down, or the server said so itself."""
