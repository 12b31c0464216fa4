"""What watches beat: the real Sentry SDK with a transport that writes to the journal, and a subclass."""

import subprocess
import sys

import pytest

from tests.support.project import in_processes, job

SENTRY = in_processes("""
import sentry_sdk
from sentry_sdk.integrations.celery import CeleryIntegration

class ToJournal(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        for item in envelope.items:
            if item.type == "check_in":
                journal.note("check_in", **item.payload.json)

integrations = [CeleryIntegration(monitor_beat_tasks=True)]
sentry_sdk.init(transport=ToJournal(), integrations=integrations, default_integrations=False)
""")

# Sentry monitors no interval below a minute, so the entry is overdue from the start.
OVERDUE = """
from datetime import datetime, timedelta, timezone
last_run_at = datetime.now(timezone.utc) - timedelta(hours=36)
app.conf.beat_schedule["daily"] = {"task": "job", "schedule": timedelta(days=1), "last_run_at": last_run_at}
"""


def add_django(p):
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": str(p.folder / "site.db")}
    settings = f"SECRET_KEY = 'x'\nINSTALLED_APPS = ['django_celery_beat']\nDATABASES = {{'default': {database}}}\n"
    (p.folder / "site_settings.py").write_text(settings)
    p.env["DJANGO_SETTINGS_MODULE"] = "site_settings"
    subprocess.run([sys.executable, "-m", "django", "migrate"], env=p.env, check=True, capture_output=True, timeout=120)


@pytest.mark.oldest
@pytest.mark.parametrize("scheduler", ["dblock", "dblock-django"])
def test_sentry_gets_a_check_in_from_beat_and_its_end_from_the_worker(scheduler, project):
    p = project(job(base=None) + OVERDUE + SENTRY)
    p.start_worker(pool="solo")
    if scheduler == "dblock-django":
        add_django(p)
    p.beats(1, scheduler)
    [ended] = p.wait("check_in", monitor_slug="daily", status="ok")
    [began] = p.notes("check_in", check_in_id=ended["check_in_id"], status="in_progress")
    assert began["monitor_config"]["schedule"] == {"type": "interval", "value": 1, "unit": "day"}
    assert began["pid"] != ended["pid"]


SUBCLASS = """
import django
django.setup()
from django.utils.timezone import now
from django_celery_beat.models import ClockedSchedule, IntervalSchedule, PeriodicTask
from celery_dblock.beat.django import DatabaseScheduler

class Watching(DatabaseScheduler):
    def is_due(self, entry):
        return (False, 1) if entry.model.description == "paused" else super().is_due(entry)

    def apply_entry(self, entry, producer=None):
        journal.note("sending", row=entry.model.name, entries=sorted(self.schedule))
        super().apply_entry(entry, producer=producer)

daily = IntervalSchedule.objects.create(every=1, period="days")
for name in ("paused", "started"):
    PeriodicTask.objects.create(name=name, description=name, task="job", interval=daily, start_time=now())
at_once = ClockedSchedule.objects.create(clocked_time=now())
PeriodicTask.objects.create(name="once", task="job", one_off=True, clocked=at_once)
app.conf.beat_schedule["steady"] = {"task": "job", "schedule": 1}
"""


def test_a_subclass_of_the_django_scheduler_sees_the_rows_and_decides_what_is_due(project):
    p = project(in_processes(SUBCLASS), result_expires=None)
    add_django(p)
    p.beats(1, f"{p.name}:Watching")
    p.wait("sending", 2, row="steady")
    sent = p.notes("sending")
    assert sorted(note["row"] for note in sent if note["row"] != "steady") == ["once", "started"]
    assert sent[0]["entries"] == ["once", "paused", "started", "steady"]
