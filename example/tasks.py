import time

from celery import Celery

from celery_dblock import Limit, SingletonTask, ThrottledTask

app = Celery("example")
app.config_from_object("example.celeryconfig")
# This is the default, except on a Redis that is not the broker. Tenants take turns only if their calls wait there.
app.conf.dblock_wait_in = "store"

llm = Limit("llm", concurrency=1)


@app.task(base=SingletonTask, lock_interval=3)
def rebuild_index():
    """However often it is triggered, it never overlaps, and starts at most once in three seconds."""
    time.sleep(1)


@app.task(base=SingletonTask, lock_key="customer", lock_on_conflict="drop")
def export(customer, seconds=3):
    """One at a time for each customer. If its process dies, the lock is free as soon as the worker notices."""
    time.sleep(seconds)


@app.task(base=ThrottledTask, lock_key="tenant", lock_limits=[llm])
def summarize(tenant):
    """All tenants share an API that takes one call at a time. The other calls wait, and the tenants take turns."""
    began = time.time()
    time.sleep(0.5)
    return {"began": began, "ended": time.time()}


@app.task(bind=True)
def bill(self):
    """A plain task. It runs once for each slot, however many beats there are."""
    return f"billed for {self.request.headers['dblock_slot']}"
