"""Clients for one Redis server, for the master that Sentinel names, and for a cluster. Each keeps to a deadline."""

import inspect
import time
from collections.abc import Mapping
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.redis.urls import parse_redis_url
from celery_dblock.util.threads import call_with_deadline

Values = list[tuple[bytes, bytes | None]]


class ServerClient:
    """Keeps one redis-py connection. Its pool and its retries would cost more than the round trip does."""

    def __init__(self, connection: Any) -> None:
        connection.connect()
        self._connection = connection

    def execute(self, deadline: float, *words: str | bytes | int) -> Any:
        """Send a command that has one key, and return the reply."""
        if (time_left := deadline - time.monotonic()) > 0:
            self._connection.send_command(*words)
            # The connection's own timeout is fixed. It usually matches the deadline, which saves two system calls.
            if time_left > 0.98 * self._connection.socket_timeout or self._connection.can_read(timeout=time_left):
                return self._connection.read_response()
        raise TimeoutError("no answer in time")

    def scan(self, pattern: bytes, cursor: Any, count: int, deadline: float) -> tuple[Values, Any]:
        """Return some matching keys with their values, and the next cursor. The first and last cursor are None."""
        cursor, keys = self.execute(deadline, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", count)
        values = self.execute(deadline, "MGET", *keys) if keys else []
        return list(zip(keys, values, strict=True)), None if cursor == b"0" else cursor

    def memory(self, deadline: float) -> Mapping[str, Any]:
        """Return the "memory" section of INFO."""
        lines = self.execute(deadline, "INFO", "memory").decode().splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def close(self) -> None:
        self._connection.disconnect()


class ClusterClient:
    """redis-py takes no deadline for following redirects between nodes, so each call runs on a thread of its own."""

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster

    def execute(self, deadline: float, *words: str | bytes | int) -> Any:
        return call_with_deadline(deadline, lambda: self._cluster.execute_command(*words))

    def scan(self, pattern: bytes, cursor: Any, count: int, deadline: float) -> tuple[Values, Any]:
        def call() -> tuple[Values, Any]:
            (name, position), *rest = cursor or [(node.name, 0) for node in self._cluster.get_primaries()]
            node = self._cluster.get_node(node_name=name)
            positions, keys = self._cluster.scan(position, match=pattern, count=count, target_nodes=node)
            values = self._cluster.mget_nonatomic(keys) if keys else []
            remaining = [(name, positions[name]), *rest] if positions[name] else rest
            return list(zip(keys, values, strict=True)), remaining or None

        return call_with_deadline(deadline, call)

    def memory(self, deadline: float) -> Mapping[str, Any]:
        return dict(call_with_deadline(deadline, lambda: self._cluster.info("memory")))

    def close(self) -> None:
        self._cluster.close()


Client = ServerClient | ClusterClient


class ClientFactory:
    """Checks the URL and the options at once, and connects later."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self._target = parse_redis_url(url, options)
        self._timeout = timeout
        # redis-py must not retry, or it could apply a write twice. `Store` retries, and knows how to tell.
        self._timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
        self._arguments = self._target.arguments | self._timeouts | {"protocol": 2, "decode_responses": False}
        # `Store` gives one try half of its timeout, so that a silent connection leaves time for a new one.
        self._arguments["socket_timeout"] = timeout / 2
        if self._target.kind != "cluster":
            try:
                self._connection(self._target.hosts[0] if self._target.hosts else None)
            except (TypeError, redis.RedisError) as error:
                raise ConfigurationError(f"dblock_backend or dblock_backend_options is not valid: {error}") from None
        elif unknown := set(self._arguments) - set(inspect.signature(redis.Redis).parameters) - {"address_remap"}:
            names = ", ".join(sorted(unknown))
            raise ConfigurationError(f"dblock_backend_options is not valid: Redis takes no {names}")

    def open(self) -> Client:
        target = self._target
        if target.kind == "cluster":
            nodes = [redis.cluster.ClusterNode(*host) for host in target.hosts]
            return ClusterClient(redis.RedisCluster(startup_nodes=nodes, ssl=target.tls, **self._arguments))
        if target.kind == "sentinel":
            return ServerClient(self._connection(self._master()))
        return ServerClient(self._connection(target.hosts[0] if target.hosts else None))

    def _master(self) -> tuple[str, int]:
        target = self._target
        # A silent sentinel must leave time to ask the others.
        share = self._timeout / (len(target.hosts) + 1)
        timeouts = self._timeouts | {"socket_timeout": share, "socket_connect_timeout": share}
        sentinel = redis.Sentinel(target.hosts, target.min_other_sentinels, timeouts | target.sentinel_arguments)
        try:
            return sentinel.discover_master(target.master_name)  # type: ignore[no-any-return]
        finally:
            for client in sentinel.sentinels:
                client.close()

    def _connection(self, address: tuple[str, int] | None) -> Any:
        if address is None:
            return redis.UnixDomainSocketConnection(**self._arguments)
        kind = redis.SSLConnection if self._target.tls else redis.Connection
        return kind(host=address[0], port=address[1], **self._arguments)
