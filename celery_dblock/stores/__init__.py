"""One record per key, changed by compare-and-swap. Nothing here knows what the records mean."""
