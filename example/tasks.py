import time

from celery import Celery

from celery_dblock import SingletonTask

app = Celery("example")
app.config_from_object("example.celeryconfig")


@app.task(base=SingletonTask, lock_interval=3)
def rebuild_index():
    """However often it is triggered, it never overlaps, and starts at most once in three seconds."""
    time.sleep(1)


@app.task(base=SingletonTask)
def export(customer):
    """One at a time for each customer. If its process dies, the lock is free at once."""
    time.sleep(3)


@app.task(bind=True)
def bill(self):
    """A plain task. It runs once for each slot, however many beats there are."""
    return f"billed for {self.request.headers['dblock_slot']}"
