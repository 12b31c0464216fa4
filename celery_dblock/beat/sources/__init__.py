"""Where a beat's entries come from: the configuration or django-celery-beat's tables, and the store."""
