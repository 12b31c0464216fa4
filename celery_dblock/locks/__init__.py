"""Applies the rules of `policy` to a store: acquiring, renewing and releasing. Nothing here knows of messages."""
