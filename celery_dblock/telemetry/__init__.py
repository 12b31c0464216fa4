"""Logs and metrics. Both listen to the signals in `celery_dblock.signals`."""
