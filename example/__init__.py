"""A small Celery project that uses celery-dblock. ``python -m example`` puts it through its paces."""
