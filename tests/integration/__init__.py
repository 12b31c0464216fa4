"""The wiring to Celery, in real workers, beats and commands."""
