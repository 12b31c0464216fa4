"""Redis and Valkey: a record is the string "version expires body", and one script reads or swaps it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import redis.exceptions

from celery_dblock.errors import ConfigurationError
from celery_dblock.stores.base import (
    GRACE,
    NO_RECORD,
    PAGE,
    PAGE_OF_KEYS,
    Backend,
    Connection,
    Guard,
    GuardFailed,
    Page,
    Reading,
    Record,
)
from celery_dblock.stores.deadlines import call_with_deadline
from celery_dblock.stores.edits import Edit, Edited
from celery_dblock.stores.redis import edits
from celery_dblock.stores.redis.clients import REDIS_ERRORS, ClientFactory, ClusterClient
from celery_dblock.stores.redis.items import RedisItems
from celery_dblock.stores.redis.scripts import Script
from celery_dblock.stores.redis.urls import parse_redis_url
from celery_dblock.stores.urls import redact, secrets_of
from celery_dblock.util.text import to_bytes

_SCRIPT = Script("""
if KEYS[2] and string.match(redis.call('GET', KEYS[2]) or '0', '^%d+') ~= ARGV[2] then
    return false
end
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
local lifetime, expected, earliest, latest, new = string.match(ARGV[1], '^(%d+) (%d+) (%d+) (%d+) (.*)')
local in_time = lifetime and now >= earliest + 0 and now <= latest + 0
if in_time and expected == '0' and redis.call('SET', KEYS[1], new, 'NX', 'PX', lifetime) then
    return now
end
local value = redis.call('GET', KEYS[1]) or ''
local version, expires = string.match(value, '^(%d+) (%d+) ')
if in_time and version then
    if version == expected or expected == '0' and expires + 0 < string.match(new, '^%d+') + 0 then
        redis.call('SET', KEYS[1], new, 'PX', lifetime)
        return now
    end
end
return string.format('%.0f ', now) .. value
""")
"""Reads or swaps one record.

For a read, its argument is empty. For a swap, the argument has the lifetime, the expected version, the bounds on the
clock, and the new value. If it wrote, it replies with the time, and otherwise with the time and the record. It uses
string.format because Lua's own conversion to text would round the microseconds.

A second key and argument are a `Guard`. If that fails, the reply is empty.
"""


class RedisBackend(Backend):
    transient_errors = REDIS_ERRORS
    timeout_errors = (TimeoutError, redis.exceptions.TimeoutError)
    needs_pruning = False
    swaps_without_reading = makes_edits = True

    def __init__(self, url: str, options: Mapping[str, Any], timeout: float) -> None:
        self.label = redact(url)
        self.secrets = secrets_of(url, options)
        options = dict(options)
        self._prefix = to_bytes(f"{options.pop('global_keyprefix', '')}dblock:")
        self._clients = ClientFactory(url, options, timeout)
        self._server = parse_redis_url(url, options).server

    def may_be_a_cache(self, broker: tuple[str, dict[str, Any]] | None) -> bool:
        try:
            return broker is None or parse_redis_url(*broker).server != self._server
        except ConfigurationError:
            return True  # The broker is several separate servers.

    def connect(self, deadline: float) -> Connection:
        return RedisConnection(call_with_deadline(deadline, self._clients.open), self._prefix)


class RedisConnection(RedisItems, Connection):
    def read(self, key: bytes) -> Reading:
        return _reading(key, self._run_script(key, b""))

    def swap(self, key: bytes, version: int, new: Record, earliest: int, latest: int) -> int | Reading:
        return self.swap_if(None, key, version, new, earliest, latest)

    def read_if(self, guard: Guard, key: bytes) -> Reading:
        return _reading(key, self._run_script(key, b"", guard))

    def swap_if(
        self, guard: Guard | None, key: bytes, version: int, new: Record, earliest: int, latest: int
    ) -> int | Reading:
        lifetime, body = (new.expires - earliest + GRACE) // 1000, new.body.encode()
        argument = b"%d %d %d %d %d %d %b" % (lifetime, version, earliest, latest, new.version, new.expires, body)
        reply = self._run_script(key, argument, guard)
        return reply if isinstance(reply, int) else _reading(key, reply)

    def edit(self, guard: Guard | None, key: bytes, edit: Edit, latest: int) -> Edited | None:
        keys, version = self._keys_with(guard, key), guard.version if guard else 0
        reply = edits.SCRIPTS[type(edit)].run(self._client, self.deadline, keys, version, latest, *edit)
        return Edited.of(reply) if reply else None

    def page(self, prefix: bytes, cursor: Any) -> Page:
        keys, cursor = self.keys(prefix, cursor, PAGE)
        readings = self.read_all(keys)
        records = [(key, record) for key, (record, _) in zip(keys, readings, strict=True) if record is not NO_RECORD]
        return Page(sorted(records), readings[0].now if records else 0, cursor)

    def keys(self, prefix: bytes, cursor: Any, count: int = PAGE_OF_KEYS) -> tuple[list[bytes], Any]:
        pattern = re.sub(rb"[][*?\\]", rb"\\\g<0>", self._prefix + prefix) + b"*"
        keys, cursor = self._client.scan(pattern, cursor, count, self.deadline)
        return [key[len(self._prefix) :] for key in keys], cursor

    def read_all(self, keys: Sequence[bytes]) -> list[Reading]:
        if not keys:
            return []
        values, now = self._client.values([self._prefix + key for key in keys], self.deadline), self.read(b"").now
        pairs = zip(keys, values, strict=True)
        return [Reading(_record(key, value) if value else NO_RECORD, now) for key, value in pairs]

    def warnings(self) -> list[str]:
        # While Redis has the script, nothing else uses EVAL. A user who may not run it would fail only after a restart.
        self._client.execute(self.deadline, "EVAL", _SCRIPT.source, 1, self._prefix, b"")
        memory = self._memory()
        if not int(memory.get("maxmemory", 0)) or (policy := memory.get("maxmemory_policy")) == "noeviction":
            return []
        return [f"Redis evicts keys when it is full ({policy}), live locks too: set maxmemory-policy to noeviction"]

    def memory_limit(self) -> int | None:
        return int(self._memory().get("maxmemory", 0)) or None

    def close(self) -> None:
        self._client.close()

    def _memory(self) -> Mapping[str, Any]:
        try:
            return self._client.memory(self.deadline)
        except redis.exceptions.ResponseError:
            return {}  # This user may not run INFO.

    def _run_script(self, key: bytes, argument: bytes, guard: Guard | None = None) -> Any:
        if guard is None:
            return _SCRIPT.run(self._client, self.deadline, [self._prefix + key], argument)
        if (
            reply := _SCRIPT.run(self._client, self.deadline, self._keys_with(guard, key), argument, guard.version)
        ) is None:
            raise GuardFailed
        return reply

    def _keys_with(self, guard: Guard | None, key: bytes) -> list[bytes]:
        if guard and not isinstance(self._client, ClusterClient):
            return [self._prefix + key, self._prefix + guard.key]
        if guard:
            # The two keys may be on different nodes.
            self._check(guard)
        return [self._prefix + key]


def _reading(key: bytes, reply: bytes) -> Reading:
    now, _, value = reply.partition(b" ")
    return Reading(_record(key, value) if value else NO_RECORD, int(now))


def _record(key: bytes, value: bytes) -> Record:
    try:
        version, expires, body = value.split(b" ", 2)
        return Record(int(version), int(expires), body.decode())
    except ValueError:
        raise ConfigurationError(f"The record {key!r} in Redis is damaged: delete it") from None
