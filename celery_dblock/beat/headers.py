"""What a beat tells a worker in a message's headers."""

SLOT = "dblock_slot"
"""The instant at which the schedule matched, in ISO 8601 and UTC."""

ENTRY = "dblock_entry"

TOKEN = "dblock_token"
"""Random for each attempt to send a slot."""

CATCHUP = "dblock_catchup"
"""Present if it is "all", whose slots wait for a busy lock."""
