"""The headers that a beat adds to a slot's message."""

SLOT = "dblock_slot"
"""The instant at which the schedule matched, in ISO 8601 and UTC."""

ENTRY = "dblock_entry"
"""The name of the entry."""

TOKEN = "dblock_token"
"""Random for each attempt to send a slot, so that a worker can tell two messages for one slot apart."""

CATCHUP = "dblock_catchup"
"""Only sent if the option is "all". Such a slot waits for a busy lock, and is never dropped."""

MANUAL = "dblock_manual"
"""The call is from `Schedules.run_now` or `Schedules.backfill`. It neither obeys nor uses up ``lock_interval``."""
