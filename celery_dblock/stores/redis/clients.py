"""Clients for one Redis server, for the master that Sentinel names, and for a cluster. Each keeps to a deadline."""

import inspect
import time
from collections.abc import Mapping, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from celery_dblock.stores.deadlines import call_with_deadline
from celery_dblock.stores.redis.urls import parse_redis_url
from celery_dblock.stores.remedies import BAD_ARGUMENT, as_outage, refused_settings
from celery_dblock.stores.urls import secrets_of

REDIS_ERRORS = (redis.exceptions.RedisError, redis.exceptions.RedisClusterException)

# The replies are read as protocol 2 gives them. Before 5.0, redis-py has no other, and no argument to choose one.
_PROTOCOL = {"protocol": 2} if redis.VERSION >= (5,) else {}

# A full server says so, and hangs up. If redis-py is still sending its own name then, it reports only a broken pipe.
_KNOWN_ARGUMENTS = set(inspect.signature(redis.Redis).parameters)
_OWN_NAME = {"driver_info"} & _KNOWN_ARGUMENTS or {"lib_name", "lib_version"} & _KNOWN_ARGUMENTS


class ServerClient:
    """Keeps one redis-py connection. Its pool and its retries would cost more than the round trip does."""

    def __init__(self, connection: Any) -> None:
        connection.connect()
        self._connection = connection

    def execute(self, deadline: float, *words: str | bytes | int) -> Any:
        """Send a command, and return the reply."""
        if (time_left := deadline - time.monotonic()) > 0:
            self._connection.send_command(*words)
            # The connection's own timeout is fixed. It usually matches the deadline, which saves two system calls.
            if time_left > 0.98 * self._connection.socket_timeout or self._connection.can_read(timeout=time_left):
                return self._connection.read_response()
        raise TimeoutError("no answer in time")

    def scan(self, pattern: bytes, cursor: Any, count: int, deadline: float) -> tuple[list[bytes], Any]:
        """Return some matching keys, and the next cursor. The first and last cursor are None."""
        cursor, keys = self.execute(deadline, "SCAN", cursor or 0, "MATCH", pattern, "COUNT", count)
        return keys, None if cursor == b"0" else cursor

    def values(self, keys: Sequence[bytes], deadline: float) -> list[bytes | None]:
        return list(self.execute(deadline, "MGET", *keys))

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

    def scan(self, pattern: bytes, cursor: Any, count: int, deadline: float) -> tuple[list[bytes], Any]:
        def call() -> tuple[list[bytes], Any]:
            (name, position), *rest = cursor or [(node.name, 0) for node in self._cluster.get_primaries()]
            node = self._cluster.get_node(node_name=name)
            positions, keys = self._cluster.scan(position, match=pattern, count=count, target_nodes=node)
            remaining = [(name, positions[name]), *rest] if positions[name] else rest
            return keys, remaining or None

        return call_with_deadline(deadline, call)

    def values(self, keys: Sequence[bytes], deadline: float) -> list[bytes | None]:
        return list(call_with_deadline(deadline, lambda: self._cluster.mget_nonatomic(keys)))

    def memory(self, deadline: float) -> Mapping[str, Any]:
        return dict(call_with_deadline(deadline, lambda: self._cluster.info("memory")))

    def close(self) -> None:
        # In older releases of redis-py, `close` leaves the sockets open.
        self._cluster.disconnect_connection_pools()
        self._cluster.close()


Client = ServerClient | ClusterClient


class ClientFactory:
    """Checks the URL and the options at once, and connects later."""

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self._target = parse_redis_url(url, options)
        self._secrets = secrets_of(url, options)
        self._timeout = timeout
        # redis-py must not retry, or it could apply a write twice. `Store` retries, and knows how to tell.
        self._timeouts = {"socket_timeout": timeout, "socket_connect_timeout": timeout, "retry": Retry(NoBackoff(), 0)}
        self._arguments = dict.fromkeys(_OWN_NAME) | self._target.arguments | self._timeouts | _PROTOCOL
        self._arguments["decode_responses"] = False
        # `Store` gives one try half of its timeout, so that a silent connection leaves time for a new one.
        self._arguments["socket_timeout"] = timeout / 2
        if self._target.kind != "cluster":
            try:
                self._connection(self._target.hosts[0] if self._target.hosts else None)
            except (*BAD_ARGUMENT, redis.RedisError) as error:
                raise self._refused(error) from None
        elif unknown := set(self._arguments) - _KNOWN_ARGUMENTS - {"address_remap"}:
            # A cluster's client would drop these without a word.
            raise self._refused(f"it takes no {', '.join(sorted(unknown))}")

    def open(self) -> Client:
        try:
            return self._open()
        except redis.exceptions.RedisClusterException as error:
            raise _missing_right(error) or error from None
        except (OSError, *REDIS_ERRORS):
            raise
        except BAD_ARGUMENT as error:
            raise self._refused(error) from None
        except Exception as error:
            raise as_outage(error) from None

    def _refused(self, cause: object) -> Exception:
        names = [*self._target.arguments, *self._target.sentinel_arguments]
        return refused_settings(f"redis-py {redis.__version__}", cause, names, self._secrets)

    def _open(self) -> Client:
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
                client.connection_pool.disconnect()

    def _connection(self, address: tuple[str, int] | None) -> Any:
        if address is None:
            # For a Unix socket, some releases of redis-py refuse the timeouts as arguments, and others lose them.
            arguments = dict(self._arguments)
            timeouts = arguments.pop("socket_timeout"), arguments.pop("socket_connect_timeout")
            connection = redis.UnixDomainSocketConnection(**arguments)
            connection.socket_timeout, connection.socket_connect_timeout = timeouts
            return connection
        kind = redis.SSLConnection if self._target.tls else redis.Connection
        return kind(host=address[0], port=address[1], **self._arguments)


def _missing_right(error: BaseException | None) -> BaseException | None:
    """Find the real cause when redis-py says that a node is no cluster, only because CLUSTER SLOTS was denied."""
    while error is not None and not isinstance(error, redis.exceptions.NoPermissionError):
        error = error.__cause__ or error.__context__
    return error
