"""Reaches one Redis server, the master that Sentinel names, or a cluster, and gives up at a deadline."""

import contextlib
import hashlib
import inspect
import time
from collections.abc import Mapping
from typing import Any, Protocol

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.redis.urls import parse_redis_url
from celery_dblock.util.threads import within

Values = list[tuple[bytes, bytes | None]]

_CHUNK = 1 << 14


def _packed(*words: bytes) -> bytes:
    return b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)


class Script:
    """It takes one key and one argument."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.sha = hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()
        self.call = b"*5\r\n" + _packed(b"EVALSHA", self.sha.encode(), b"1")
        self.load_and_call = b"*5\r\n" + _packed(b"EVAL", source.encode(), b"1")


class Client(Protocol):
    def run(self, script: Script, key: bytes, argument: bytes, deadline: float) -> int | bytes: ...

    def scan(self, pattern: bytes, cursor: Any, count: int, deadline: float) -> tuple[Values, Any]:
        """Some matching keys with their values, and the next cursor. The first and the last cursor are None."""

    def memory(self, deadline: float) -> Mapping[str, Any]:
        """The "memory" section of INFO, or nothing if the server will not tell."""

    def close(self) -> None: ...


class ServerClient:
    """One kept connection, without redis-py's pool and retries: most of a lock's cost is the client's Python."""

    def __init__(self, connection: Any) -> None:
        connection.connect()
        self._connection = connection
        self._socket = connection._sock
        self._timeout = 0.0

    def run(self, script: Script, key: bytes, argument: bytes, deadline: float) -> int | bytes:
        words = b"$%d\r\n%b\r\n$%d\r\n%b\r\n" % (len(key), key, len(argument), argument)
        if (reply := self._ask(script.call + words, deadline)) is None:
            reply = self._ask(script.load_and_call + words, deadline)
        return reply or b""

    def scan(self, pattern: bytes, cursor: Any, count: int, deadline: float) -> tuple[Values, Any]:
        cursor, keys = self._call(deadline, b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", b"%d" % count)
        values = self._call(deadline, b"MGET", *keys) if keys else []
        return list(zip(keys, values, strict=True)), None if cursor == b"0" else cursor

    def memory(self, deadline: float) -> Mapping[str, Any]:
        try:
            lines = self._call(deadline, b"INFO", b"memory").decode().splitlines()
        except redis.ResponseError:
            return {}
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def close(self) -> None:
        self._connection.disconnect()

    def _call(self, deadline: float, *words: bytes) -> Any:
        self._give_up_at(deadline)
        self._socket.sendall(b"*%d\r\n%b" % (len(words), _packed(*words)))
        return self._connection.read_response()

    def _give_up_at(self, deadline: float) -> None:
        # Setting the timeout is a system call, and most operations start with the same time left.
        left = deadline - time.monotonic()
        if not left * 0.98 < self._timeout <= left:
            if left <= 0:
                raise TimeoutError("no answer in time")
            self._timeout = left * 0.99
            self._socket.settimeout(self._timeout)

    def _ask(self, command: bytes, deadline: float) -> int | bytes | None:
        """A number, a string, or None if the server lacks the script. redis-py's parser costs more than the trip."""
        self._give_up_at(deadline)
        self._socket.sendall(command)
        received = b""
        while chunk := self._socket.recv(_CHUNK):
            received += chunk
            line, is_whole, rest = received.partition(b"\r\n")
            if is_whole:
                if line[:1] == b":":
                    return int(line[1:])
                if line.startswith(b"-NOSCRIPT"):
                    return None
                if not line.startswith(b"$"):
                    raise redis.ResponseError(line[1:].decode(errors="replace"))
                if len(rest) == int(line[1:]) + 2:
                    return bytes(rest[:-2])
            self._give_up_at(deadline)
        raise redis.ConnectionError("the server closed the connection")


class ClusterClient:
    """redis-py follows the slots from node to node, for a time that it cannot be told, so each call is watched."""

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster

    def run(self, script: Script, key: bytes, argument: bytes, deadline: float) -> int | bytes:
        def call() -> Any:
            try:
                return self._cluster.evalsha(script.sha, 1, key, argument)
            except redis.exceptions.NoScriptError:
                return self._cluster.eval(script.source, 1, key, argument)

        return within(deadline, call)  # type: ignore[no-any-return]

    def scan(self, pattern: bytes, cursor: Any, count: int, deadline: float) -> tuple[Values, Any]:
        def call() -> tuple[Values, Any]:
            (name, position), *rest = cursor or [(node.name, 0) for node in self._cluster.get_primaries()]
            node = self._cluster.get_node(node_name=name)
            positions, keys = self._cluster.scan(position, match=pattern, count=count, target_nodes=node)
            values = self._cluster.mget_nonatomic(keys) if keys else []
            remaining = [(name, positions[name]), *rest] if positions[name] else rest
            return list(zip(keys, values, strict=True)), remaining or None

        return within(deadline, call)

    def memory(self, deadline: float) -> Mapping[str, Any]:
        with contextlib.suppress(redis.ResponseError):
            return dict(within(deadline, lambda: self._cluster.info("memory")))
        return {}

    def close(self) -> None:
        self._cluster.close()


class ClientFactory:
    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self._target = parse_redis_url(url, options)
        self._timeout = timeout
        # The store's own loop does the retrying.
        self._patience = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
        self._arguments = self._target.arguments | self._patience | {"protocol": 2, "decode_responses": False}
        if self._target.kind != "cluster":
            try:
                self._connection(self._target.hosts[0] if self._target.hosts else None)
            except (TypeError, redis.RedisError) as error:
                raise ConfigurationError(f"dblock_backend or dblock_backend_options is not valid: {error}") from None
        elif unknown := set(self._arguments) - set(inspect.signature(redis.Redis).parameters) - {"address_remap"}:
            raise ConfigurationError(
                f"dblock_backend_options is not valid: Redis takes no {', '.join(sorted(unknown))}"
            )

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
        arguments = (
            self._patience | {"socket_timeout": share, "socket_connect_timeout": share} | target.sentinel_arguments
        )
        sentinel = redis.Sentinel(target.hosts, target.min_other_sentinels, arguments)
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
