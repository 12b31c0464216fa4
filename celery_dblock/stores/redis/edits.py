"""The edits of `stores.edits`, as Lua scripts.

The first two arguments are a guard's version and the latest time for the edit, and the others are the edit's fields. A
script replies with the number that `Edited.of` takes, or with nothing if it declines.
"""

from celery_dblock.stores import edits
from celery_dblock.stores.base import CLOCK_STEP, GRACE
from celery_dblock.stores.redis.scripts import Script

_PREAMBLE = (
    f"""
local BASE, GRACE, CLOCK_STEP = {edits.BASE}, {GRACE}, {CLOCK_STEP}
local BEGINNING, AFTER_WINDOWS, END = '{edits.BEGINNING}', '{edits.AFTER_WINDOWS}', '{edits.END}'
"""
    + """
if KEYS[2] and string.match(redis.call('GET', KEYS[2]) or '0', '^%d+') ~= ARGV[1] then return end
local value = redis.call('GET', KEYS[1]) or ''
local version, expires, closes, first_lapse, holders, rate, counted, latest, in_bucket, rest = string.match(
    value, '^(%d+) (%d+) {"windows":%[%[0,(%d+),(%d+),(%d+),(%d+,%d+),(%d+),(%d+),(%d+)()')
if not version then return end
holders, counted, in_bucket = holders - BASE, counted - BASE, in_bucket - BASE
local time = redis.call('TIME')
local clock = time[1] * 1000000 + time[2]
local now = math.max(clock, version + 1)
if clock > ARGV[2] + 0 or now > clock + CLOCK_STEP or now >= closes + 0 then return end

local function find(text) return string.find(value, text, rest, true) end
local function digits(number) return string.format('%.0f', number) end

-- Each new string is hashed in full, so the record's long parts are put together in one step.
local function write(needed_until, first, second, third, fourth)
    expires = math.max(expires + 0, needed_until)
    local head = string.format('%.0f %.0f %s%.0f,%.0f,%.0f,%s,%.0f,%.0f,%.0f', now, expires, BEGINNING, closes,
        first_lapse, BASE + holders, rate, BASE + counted, latest, BASE + in_bucket)
    local lifetime = digits(math.floor((expires - clock + GRACE) / 1000))
    redis.call('SET', KEYS[1], head .. first .. second .. third .. (fourth or ''), 'PX', lifetime)
end
"""
)

_ADD_HOLDER = """
local absent, owner, details, origin, ttl, keep, most_holders, may_go_unlisted = unpack(ARGV, 3, 10)
local cost, length, width = ARGV[13] + 0, ARGV[14] + 0, ARGV[15] + 0
local is_listed = holders < most_holders + 0
if not (is_listed or may_go_unlisted == '1' and now < first_lapse + 0) then return end
if rate ~= ARGV[11] or counted + cost > ARGV[12] + 0 or find(absent) then return end

local _, windows_end = find(AFTER_WINDOWS)
local windows, needed_until, holder = string.sub(value, rest, windows_end), 0, ''
if cost > 0 then
    local before = string.match(windows, '^%],%[%d+(.*)%[')
    if latest + 0 < now - math.fmod(now, width) then
        before, in_bucket = before .. string.format('[%.0f,%.0f],', latest, in_bucket), 0
    end
    latest, in_bucket, counted, needed_until = now, in_bucket + cost, counted + cost, now + length
    windows = string.format('],[%.0f%s[%.0f,%.0f]]]]', needed_until, before, latest, in_bucket) .. AFTER_WINDOWS
end
if is_listed then
    windows, holder = windows .. origin, '[' .. digits(now + ttl) .. owner .. digits(now) .. details
    holders, first_lapse = holders + 1, math.min(first_lapse, now + ttl)
    needed_until = math.max(needed_until, now + ttl + keep)
end
write(needed_until, windows, string.sub(value, windows_end + 1, -#END - 1), holder, END)
return 2 * now + (is_listed and 1 or 0)
"""

_RENEW_HOLDER = """
local holder, owner, ttl, keep = unpack(ARGV, 3)
local first, last = find(holder)
if not first then return end
write(now + ttl + keep, string.sub(value, rest, first), digits(now + ttl), owner, string.sub(value, last + 1))
return 2 * now + 1
"""

_REMOVE_HOLDER = """
local holder, origin = unpack(ARGV, 3)
local first, last = find(holder)
if not first then return end
local origin_first, origin_last = rest, rest - 1
if origin ~= '' then origin_first, origin_last = find(origin) end
if not origin_first then return end
holders = holders - 1
write(0, string.sub(value, rest, origin_first - 1), string.sub(value, origin_last + 1, first - 1),
    string.sub(value, last + 1))
return 2 * now
"""

_CLOSE = """
closes, now = BASE, version + 0
write(0, string.sub(value, rest), '', '')
"""

SCRIPTS: dict[type[edits.Edit], Script] = {
    edits.AddHolder: Script(_PREAMBLE + _ADD_HOLDER),
    edits.RenewHolder: Script(_PREAMBLE + _RENEW_HOLDER),
    edits.RemoveHolder: Script(_PREAMBLE + _REMOVE_HOLDER),
    edits.Close: Script(_PREAMBLE + _CLOSE),
}
