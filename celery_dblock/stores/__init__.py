"""A store keeps one record for each key, and changes it by compare-and-swap. It does not know what records mean."""
