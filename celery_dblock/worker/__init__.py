"""What happens in a worker's main process, and the patches that fit this package into Celery."""
