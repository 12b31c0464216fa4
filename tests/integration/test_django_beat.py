"""django-celery-beat's tables, on three real replicas."""

import json
import subprocess
import sys
import textwrap
from datetime import datetime

import pytest
import sqlalchemy as sa

from tests.support.beats import FAULTS, every, gaps, inject, slots_run
from tests.support.processes import wait_for
from tests.support.project import job

PREAMBLE = """
import django
django.setup()
from datetime import timedelta
from django.utils.timezone import now
from django_celery_beat.models import *

def add(name, seconds=None, task="job", **fields):
    if seconds:
        fields["interval"] = IntervalSchedule.objects.create(every=seconds, period="seconds")
    return PeriodicTask.objects.create(name=name, task=task, args=f'["{name}"]', **fields)

def at(seconds):
    return ClockedSchedule.objects.create(clocked_time=now() + timedelta(seconds=seconds))

def edit(name, **fields):
    row = PeriodicTask.objects.get(name=name)
    vars(row).update(fields)
    row.save()
"""

OBSERVE = """
@app.task(name="observe", bind=True, shared=False)
def observe(self, *_):
    request = self.request
    options = {"expires": request.expires, "limits": request.timelimit, "shadow": request.shadow}
    journal.note("observed", row=request.periodic_task_name, **options)
"""


class Site:
    def __init__(self, make_project, url):
        self.project = p = make_project(
            job(base=None)
            + every(1, name="coded", kwargs={"key": "coded"}, dblock_catchup="all")
            + every(1, name="unfit", priority=-1)
            + every(1, "observe", "brief", expires=300, time_limit=70, shadow="other name")
            + OBSERVE
            + FAULTS
        )
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)
        database = {"ENGINE": "django.db.backends.postgresql", "USER": "postgres", "HOST": "127.0.0.1"}
        database |= {"PORT": self.engine.url.port, "NAME": self.engine.url.database}
        settings = f"SECRET_KEY = 'x'\nINSTALLED_APPS = ['django_celery_beat']\nDATABASES = {{'default': {database}}}\n"
        (p.folder / "site_settings.py").write_text(settings)
        p.env["DJANGO_SETTINGS_MODULE"] = "site_settings"
        self.admin("from django.core.management import call_command\ncall_command('migrate')")
        p.worker()
        self.beats = p.beats(3, "dblock-django")

    def admin(self, code):
        command = [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]
        done = subprocess.run(command, env=self.project.env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr

    def row(self, name):
        with self.engine.connect() as connection:
            query = sa.text("SELECT * FROM django_celery_beat_periodictask WHERE name = :name")
            return connection.execute(query, {"name": name}).one()

    def runs(self, name):
        return slots_run(self.project, key=name)

    def let_slots_pass(self, count=3):
        self.project.wait("start", len(self.runs("coded")) + count, key="coded")


@pytest.fixture(scope="module")
def site(shared_project, servers):
    return Site(shared_project, servers.url("postgresql"))


@pytest.mark.oldest
def test_each_one_off_fires_once_is_counted_and_can_be_armed_again(site):
    site.admin("""
        for number in range(5):
            add(f"soon {number}", clocked=at(2), one_off=True)
        add("past", clocked=at(-3600), one_off=True)
        add("interval", 1, one_off=True)
    """)
    names = [*(f"soon {number}" for number in range(5)), "past", "interval"]
    wait_for(lambda: all(site.runs(name) and not site.row(name).enabled for name in names))
    site.admin("edit('past', enabled=True)")
    wait_for(lambda: len(site.runs("past")) == 2 and not site.row("past").enabled)
    site.admin("edit('soon 0', enabled=True, total_run_count=0, clocked_id=at(-1).pk)")
    wait_for(lambda: len(site.runs("soon 0")) == 2 and not site.row("soon 0").enabled)
    site.let_slots_pass()
    assert [len(site.runs(name)) for name in names] == [2, 1, 1, 1, 1, 2, 1]
    assert [site.row(name).total_run_count for name in names] == [1, 1, 1, 1, 1, 2, 1]


def test_replicas_that_disable_a_one_off_at_the_same_moment_count_it_once(site):
    def waiting_for_the_row():
        with site.engine.connect() as connection:
            blocked = "datname = current_database() AND wait_event_type = 'Lock'"
            return connection.scalar(sa.text(f"SELECT count(*) FROM pg_stat_activity WHERE {blocked}"))

    site.admin("add('raced', clocked=at(3600), one_off=True)")
    with site.engine.begin() as connection:
        connection.execute(sa.text("SELECT 1 FROM django_celery_beat_periodictask WHERE name = 'raced' FOR UPDATE"))
        site.admin("due = PeriodicTask.objects.get(name='raced').clocked\ndue.clocked_time = now()\ndue.save()")
        wait_for(lambda: waiting_for_the_row() == len(site.beats))
    wait_for(lambda: not site.row("raced").enabled)
    site.let_slots_pass()
    assert (len(site.runs("raced")), site.row("raced").total_run_count) == (1, 1)


def test_each_run_is_counted_once_and_an_expired_row_is_disabled(site):
    site.admin("add('bounded', 1, start_time=now() + timedelta(seconds=3), expires=now() + timedelta(seconds=7.5))")
    wait_for(lambda: not site.row("bounded").enabled)
    site.let_slots_pass()
    row, sent = site.row("bounded"), [line for line in site.project.logs.splitlines() if " of bounded as " in line]
    slots = sorted(datetime.fromisoformat(line.split("slot ")[1].split()[0]) for line in sent if "Sent" in line)
    assert row.total_run_count == len(slots) == len(set(slots)) > 0
    assert row.last_run_at in slots
    assert all(row.start_time <= slot < row.expires and (slot - row.start_time).microseconds == 0 for slot in slots)


def test_a_daily_row_whose_start_time_has_passed_runs_at_once_and_only_once(site):
    site.admin("""
        add('daily', 86400, start_time=now())
        hour = str((now().hour + 12) % 24)
        add('daily crontab', crontab=CrontabSchedule.objects.create(minute='0', hour=hour), start_time=now())
        add('has run', 86400, start_time=now() - timedelta(hours=2), last_run_at=now() - timedelta(hours=1))
    """)
    wait_for(lambda: site.runs("daily") and site.runs("daily crontab"))
    site.let_slots_pass(2)
    assert [len(site.runs(name)) for name in ("daily", "daily crontab", "has run")] == [1, 1, 0]


def test_a_row_with_zero_expire_seconds_never_expires(site):
    site.admin("add('lasting', task='observe', clocked=at(0), one_off=True, expire_seconds=0)")
    assert site.project.wait("observed", row="lasting")[0]["expires"] is None


def test_options_of_beat_schedule_that_a_row_cannot_hold_are_kept(site):
    seen = site.project.wait("observed", row="brief")[0]
    assert (bool(seen["expires"]), seen["limits"], seen["shadow"]) == (True, [70, None], "other name")


def test_edits_take_effect_on_every_replica(site):
    site.admin("add('edited', 1)")
    site.project.wait("start", key="edited")
    site.admin("""edit('edited', args='["changed"]')""")
    site.project.wait("start", key="changed")
    site.admin("edit('edited', enabled=False)")
    site.let_slots_pass(5)
    before = site.runs("edited") + site.runs("changed")
    site.let_slots_pass()
    assert site.runs("edited") + site.runs("changed") == before
    assert min(gaps(sorted(before))) >= 1


def test_a_broken_row_blocks_no_other_and_the_command_shows_distant_crontabs(site):
    site.admin("""
        add('broken', 1, kwargs='{')
        hour = str((now().hour + 12) % 24)
        add('distant', crontab=CrontabSchedule.objects.create(minute='0', hour=hour, timezone='UTC'))
    """)
    wait_for(lambda: "Entry broken is not scheduled" in site.project.logs)
    site.let_slots_pass()
    assert "Entry unfit is not scheduled" in site.project.logs
    site.project.path.write_text(site.project.path.read_text() + "app.conf.beat_scheduler = 'dblock-django'\n")
    entries = {entry["name"]: entry for entry in json.loads(site.project.celery("dblock", "schedule", "--json").stdout)}
    assert (len(entries["distant"]["next"]), entries["distant"]["last"]) == (1, None)
    assert entries["coded"]["last"]


def test_a_one_off_survives_the_death_of_the_replica_that_claimed_it(project, servers):
    site = Site(project, servers.url("postgresql"))
    site.admin("edit('coded', enabled=False)\nadd('once', clocked=at(6), one_off=True)")
    wait_for(lambda: site.row("once").date_changed.timestamp() + 3 < datetime.now().timestamp())
    inject(site.project, "kill before publish")
    wait_for(lambda: site.runs("once") and not site.row("once").enabled)
    assert (len(site.runs("once")), site.row("once").total_run_count) == (1, 1)


def test_a_write_that_is_refused_for_good_holds_up_no_other(site):
    with site.engine.begin() as connection:
        never = "CHECK (name != 'uncountable' OR total_run_count = 0)"
        connection.execute(sa.text(f"ALTER TABLE django_celery_beat_periodictask ADD {never}"))
    site.admin("add('uncountable', 1)")
    site.project.wait("start", 10, key="uncountable")
    counted = site.row("coded").total_run_count
    wait_for(lambda: site.row("coded").total_run_count > counted + 2)
    site.admin("edit('uncountable', enabled=False)")
    assert "Beat cannot write its tables" in site.project.logs


@pytest.mark.oldest
def test_a_row_can_be_paused_run_and_backfilled_beside_stored_entries(site):
    p = site.project
    site.admin(f"""
        from {p.name} import app
        from celery_dblock import ConfigurationError, Schedules
        app.conf.beat_scheduler = "dblock-django"
        schedules = Schedules(app)
        nine = CrontabSchedule.objects.create(minute=0, hour=9, day_of_month=1, timezone="Asia/Kathmandu")
        add("monthly", crontab=nine), add("off", 1, enabled=False)
        add("steered", 1, start_time=now() + timedelta(seconds=2)), add("skipped", clocked=at(2), one_off=True)
        schedules.pause("steered"), schedules.pause("skipped")
        schedules.save("stored", "job", 1, args=["stored"])
        schedules.backfill("monthly", "2026-03-01", "2026-05-01")
        schedules.run_now("steered")
        app.conf.beat_schedule["rowless"] = {{"task": "job", "schedule": 60, "args": ["rowless"]}}
        schedules.run_now("rowless")
        found = {{entry.name: (entry.source, entry.paused, entry.timezone) for entry in schedules.list()}}
        assert found["steered"][:2] == ("django", True) and found["stored"][:2] == ("store", False), found
        assert "rowless" in found and "off" not in found, found
        assert found["monthly"] == ("django", False, "Asia/Kathmandu"), found
        try:
            schedules.save("off", "job", 1)
        except ConfigurationError as error:
            assert "django-celery-beat" in str(error)
        else:
            raise AssertionError("a row's name was not refused")
    """)
    wait_for(lambda: not site.row("skipped").enabled and len(site.runs("stored")) >= 4 and site.runs("rowless"))
    assert [slot.isoformat() for slot in site.runs("monthly")][:2] == [f"2026-0{n}-01T03:15:00+00:00" for n in (3, 4)]
    assert (len(site.runs("steered")), site.runs("skipped"), site.row("skipped").total_run_count) == (1, [], 0)
    assert p.celery("dblock", "entry", "resume", "steered").returncode == 0
    p.wait("start", 3, key="steered")
    assert p.celery("dblock", "entry", "remove", "stored").returncode == 0
    site.admin("edit('steered', enabled=False)")
