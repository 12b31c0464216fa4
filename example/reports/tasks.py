from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from celery import Celery

from celery_dblock import Schedules, SingletonTask

app = Celery("reports")
app.config_from_object("example.celeryconfig")
app.conf.beat_schedule = {}


@app.task(base=SingletonTask, bind=True, lock_key="customer", lock_on_conflict="defer")
def send_report(self, customer, zone):
    # The slot says which report this is, however late the call runs, and in a backfill too.
    slot = datetime.fromisoformat(self.request.headers["dblock_slot"]).astimezone(ZoneInfo(zone))
    with Path(f"reports-{customer}.txt").open("a") as outbox:
        print(slot.isoformat(timespec="seconds"), file=outbox)


def subscribe(customer, when, zone):
    """Call this whenever a customer's settings are saved. It changes nothing if they are the same."""
    Schedules(app).save(f"report-{customer}", send_report, when, timezone=zone, args=[customer, zone])


def unsubscribe(customer):
    Schedules(app).delete(f"report-{customer}")
