"""Replicated beat: which slots are due, and which replica sends each. Start with `scheduler`."""

from celery_dblock.beat.scheduler import Scheduler

__all__ = ["Scheduler"]
