"""In Redis a collection is a sorted set. All scores are zero, and a member is the position, a NUL and the body.

The keys of a namespace's collections share a hash tag, so that one script can use several of them in a cluster too.
"""

import re
from collections.abc import Sequence
from typing import Any

import redis.exceptions

from celery_dblock.stores.items import Collection, CollectionsDenied, Item, ItemConnection, Listing, Range
from celery_dblock.stores.redis.clients import Client
from celery_dblock.stores.redis.scripts import Script
from celery_dblock.stores.remedies import REDIS_DENIAL

_COMMANDS = "ZADD, ZREM, ZREMRANGEBYLEX, ZRANGEBYLEX, ZLEXCOUNT and PEXPIRE"

_FUNCTIONS = r"""
local function at(command, key, position)
    return redis.call(command, key, '[' .. position .. '\0', '(' .. position .. '\1')
end
local function add(key, position, body, lifetime)
    redis.call('ZADD', key, 0, position .. '\0' .. body)
    if lifetime ~= '0' then redis.call('PEXPIRE', key, lifetime) end
end
"""
_ADD = Script(f"""{_FUNCTIONS}
for i, key in ipairs(KEYS) do
    if at('ZLEXCOUNT', key, ARGV[3 * i - 2]) > 0 then return 0 end
end
for i, key in ipairs(KEYS) do add(key, ARGV[3 * i - 2], ARGV[3 * i - 1], ARGV[3 * i]) end
return 1
""")
_REPLACE = Script(rf"""{_FUNCTIONS}
local moves = KEYS[1] ~= KEYS[2] or ARGV[1] ~= ARGV[3]
if moves and at('ZLEXCOUNT', KEYS[2], ARGV[3]) > 0 then return 0 end
if redis.call('ZREM', KEYS[1], ARGV[1] .. '\0' .. ARGV[2]) == 0 then return 0 end
add(KEYS[2], ARGV[3], ARGV[4], ARGV[5])
return 1
""")
_REMOVE = Script(f"""{_FUNCTIONS}
for i, key in ipairs(KEYS) do at('ZREMRANGEBYLEX', key, ARGV[i]) end
""")
_READ = Script(r"""
local answer = {redis.call('TIME')}
for i, key in ipairs(KEYS) do
    local first, last, skip, limit = '[' .. ARGV[4 * i - 3], '(' .. ARGV[4 * i - 2], ARGV[4 * i - 1], ARGV[4 * i]
    answer[i + 1] = table.concat(redis.call('ZRANGEBYLEX', key, first, last, 'LIMIT', skip, limit), '\255')
end
return answer
""")
"""Joins a range's members with a byte that UTF-8 never has. redis-py reads that far faster than a list."""
_COUNT = Script("return redis.call('ZLEXCOUNT', KEYS[1], '[' .. ARGV[1], '(' .. ARGV[2])")


class RedisItems(ItemConnection):
    deadline: float

    def __init__(self, client: Client, prefix: bytes) -> None:
        self._client = client
        self._prefix = prefix

    def add_items(self, items: Sequence[Item]) -> bool:
        return bool(self._run(_ADD, items, *(word for item in items for word in _words(item))))

    def replace_item(self, old: Item, new: Item) -> bool:
        return bool(self._run(_REPLACE, [old, new], old.position, old.body, *_words(new)))

    def remove_items(self, items: Sequence[Item]) -> None:
        self._run(_REMOVE, items, *(item.position for item in items))

    def read_items(self, ranges: Sequence[Range]) -> Listing:
        bounds = (word for each in ranges for word in (each.first, each.end, each.skip, each.limit))
        (seconds, microseconds), *found = self._run(_READ, ranges, *bounds)
        items = [
            [Item(each.collection, *member.decode().split("\0", 1)) for member in members.split(b"\xff") if member]
            for each, members in zip(ranges, found, strict=True)
        ]
        return Listing(items, int(seconds) * 1_000_000 + int(microseconds))

    def count_items(self, within: Range) -> int:
        return int(self._run(_COUNT, [within], within.first, within.end))

    def _run(self, script: Script, places: Sequence[Item | Range], *arguments: str | int) -> Any:
        try:
            return script.run(self._client, self.deadline, [self._key(each.collection) for each in places], *arguments)
        except redis.exceptions.ResponseError as error:
            if not re.search(REDIS_DENIAL, str(error), re.IGNORECASE):
                raise
        problem = "Calls cannot wait in this Redis, nor can it keep entries or history, or tell who is alive"
        raise CollectionsDenied(f"{problem}: grant its user {_COMMANDS} on the keys dblock:*")

    def _key(self, collection: Collection) -> bytes:
        return self._prefix + f"{{{collection.namespace}}}{collection.name}".encode()


def _words(item: Item) -> tuple[str, str, int]:
    return item.position, item.body, (item.collection.lifetime or 0) // 1000
