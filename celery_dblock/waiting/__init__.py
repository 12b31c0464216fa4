"""Calls that wait in the store. Start with `model` for the words, and `calls` for what is stored.

`review` decides which of a lane's calls a worker should try next. Nothing here knows of Celery's tasks or workers.
"""
