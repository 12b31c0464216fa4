"""Rules and parsing, with no server and no other process."""
