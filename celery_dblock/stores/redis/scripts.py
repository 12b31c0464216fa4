"""Runs Lua scripts by their digests."""

import hashlib
from collections.abc import Sequence
from typing import Any

import redis.exceptions

from celery_dblock.stores.redis.clients import Client


class Script:
    def __init__(self, source: str) -> None:
        self.source = source
        self._digest = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest().encode()

    def run(self, client: Client, deadline: float, keys: Sequence[bytes], *arguments: str | bytes | int) -> Any:
        try:
            return client.execute(deadline, "EVALSHA", self._digest, len(keys), *keys, *arguments)
        except redis.exceptions.NoScriptError:
            # Redis forgets its scripts in a restart or a failover.
            return client.execute(deadline, "EVAL", self.source, len(keys), *keys, *arguments)
