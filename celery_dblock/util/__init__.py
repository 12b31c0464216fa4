"""Helpers that know nothing of locks: time units, text, threads and connections."""
