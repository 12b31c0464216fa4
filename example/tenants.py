"""More tasks for the demo's app, so that its dashboard has something to show."""

import random
import time

from celery_dblock import Limit, SingletonTask, ThrottledTask
from example.tasks import app

api = Limit("api", rate="10/5s", concurrency=3)
plan = Limit("plan", key="tenant", concurrency=lambda tenant: 2 if tenant == "bigcorp" else 1)


@app.task(base=ThrottledTask, bind=True, lock_limits=[api, plan])
def call_api(self, tenant):
    """The tenants take turns. Now and then the API asks for a rest, and all workers back off."""
    time.sleep(0.5)
    if random.random() < 0.03:
        raise self.back_off("3s", limit=api)


@app.task(base=SingletonTask, lock_key="system")
def sync(system):
    """It can take longer than its schedule leaves it, and then the next slot is dropped."""
    time.sleep(random.choice([1, 1, 1, 7]))


@app.task
def report(customer):
    if random.random() < 0.2:
        raise ConnectionError(f"the mail server of {customer} is down")
