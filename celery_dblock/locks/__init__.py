"""Who may start, and when. Nothing here knows of messages.

`state`, `calls`, `rates`, `turns`, `marks`, `holders` and `rules` are pure: they are given the time, and no store.
"""
