"""The demo's machinery. None of it is needed to use celery-dblock."""
