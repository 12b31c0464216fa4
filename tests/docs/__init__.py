"""Runs the examples in the manual."""
