"""What Celery needs: the task classes, their hooks, messages and results."""
