"""Entries that change, manual runs and health, on real beats and workers."""

import json
import re
import subprocess
import sys
from datetime import datetime, timedelta, timezone
from types import SimpleNamespace

import pytest

from celery_dblock import Locks, Schedules, lock
from tests.support.beats import FAULTS, assert_each_slot_runs_once, gaps, inject, more_runs, slots_run
from tests.support.commands import run, run_json
from tests.support.processes import free_port, wait_for
from tests.support.project import ROOT, job
from tests.support.waiting import MUTEX, parked

ALL = {"dblock_catchup": "all"}


def now():
    return datetime.now(timezone.utc)


@pytest.mark.parametrize("kind", [pytest.param("redis", marks=pytest.mark.oldest), "mysql"])
def test_three_beats_follow_a_save_a_change_a_pause_and_a_delete_while_two_are_killed(kind, project):
    p = project(job(base=None) + FAULTS, store=kind)
    schedules, _, beats = Schedules(p.app), p.worker(), p.beats(3)
    schedules.save("clock", "job", 1, args=["clock"], options=ALL)
    for value, fault in enumerate(["kill before publish", "kill after publish", "failed publish"]):
        schedules.save("entry", "job", 1, kwargs={"key": "entry", "value": value}, options=ALL)
        saved = now()
        inject(p, fault)
        more_runs(p, 2, value=value)
        assert all(slot < saved for slot in slots_run(p, value=value - 1))
    assert_each_slot_runs_once(p, key="entry")
    assert sum(beat.is_alive for beat in beats) == 1

    schedules.save("entry", "job", 0.5, args=["faster"], options=ALL)
    more_runs(p, 3, key="faster")
    schedules.pause("entry")
    paused = now()
    more_runs(p, 3, key="clock")
    resumed = now()
    schedules.resume("entry")
    wait_for(lambda: slots_run(p, key="faster")[-1] > resumed)
    schedules.delete("entry")
    deleted = now()
    more_runs(p, 3, key="clock")
    slots = slots_run(p, key="faster")
    assert [slot for slot in slots if paused < slot < resumed or slot > deleted] == []
    assert len([gap for gap in gaps(slots) if gap != 0.5]) == 1


@pytest.mark.parametrize("wait_in", ["store", "broker"])
def test_a_backfill_runs_each_slot_past_the_interval_and_past_calls_that_wait_for_it(project, wait_in):
    options = {"lock_key": [], "lock_interval": "1h"}
    source = job("dropping", lock_on_conflict="drop", **options) + job("deferring", lock_on_conflict="defer", **options)
    p = project(source, store="postgresql", dblock_wait_in=wait_in)
    worker = p.worker()
    for name in ("dropping", "deferring"):
        added = p.celery("dblock", "entry", "add", name, name, "0 9 * * *", "--timezone", "asia/kathmandu")
        assert (added.returncode, added.stderr) == (0, "")
        finish, before = p.hold(getattr(p, name)), Locks(p.app).status(name).next_start
        worker.wait_for_log(f"[{getattr(p, name).delay().id}] {'dropped' if name == 'dropping' else 'deferred'}")
        results = Schedules(p.app).backfill(name, "2026-03-01", "2026-03-04")
        for result in results:
            worker.wait_for_log(f"[{result.id}] deferred")
        finish()
        for result in [*results, Schedules(p.app).run_now(name)]:
            result.get(timeout=60)
        slots = sorted(note["slot"] for note in p.notes("start", task=name) if note["slot"])
        assert slots[:-1] == [f"2026-03-0{day}T03:15:00+00:00" for day in (1, 2, 3)]
        assert (len(p.notes("start", task=name)), p.most_at_once(task=name)) == (5, 1)
        assert abs(Locks(p.app).status(name).next_start - before) < timedelta(milliseconds=1)


def test_health_tells_of_a_dead_beat_and_of_a_lane_that_no_worker_serves(project, make_app):
    p = project(MUTEX, store="postgresql")
    Schedules(p.app).save("entry", "job", "@yearly")
    worker, [beat] = p.worker(), p.beats(1)
    with lock("job", app=p.app):
        p.job.delay()
        parked(p, 1)
        wait_for(lambda: run(p.app, "health").exit_code == 0)
        assert p.celery("dblock", "health").stdout == "All is well. 1 beat(s) are alive.\n"
        elsewhere = make_app(p.app.conf.dblock_backend, dblock_broker_name="staging")
        assert "belong to another broker than staging, whose workers serve them" in run(elsewhere, "health").stdout
        worker.kill(), beat.kill()
        wait_for(lambda: len(run_json(p.app, "health")["problems"]) == 2, "both to be missed")
        result = p.celery("dblock", "health", "--json")
        no_beat, no_worker = json.loads(result.stdout)["problems"]
        assert (result.returncode, no_beat.startswith("No beat has been seen for")) == (1, True)
        assert re.match(f"1 call.* of the queue {p.name} are parked.* on job, and no worker serves them", no_worker)
        p.worker(), p.beats(1)
        wait_for(lambda: run(p.app, "health").exit_code == 0)


def test_the_heartbeat_file_is_touched_in_an_outage_of_both_store_and_broker(project, proxy, tmp_path):
    link, file = proxy("redis"), tmp_path / "alive"
    source = "app.conf.beat_schedule = {'entry': {'task': 'job', 'schedule': 1}}"
    p = project(source, link.url, f"redis://127.0.0.1:{free_port()}", dblock_heartbeat_file=str(file))
    [beat] = p.beats(1)
    link.mode = "silent"
    beat.wait_for_log("is unavailable")
    for _ in range(2):
        wait_for(file.exists, "the file to be touched")
        file.unlink()
    assert "is unavailable" in p.celery("dblock", "health").stdout


def test_the_recipe_moves_entries_over_from_redbeat(project, servers):
    entries = {"static": {"task": "job", "schedule": 60}}
    p = project("", redbeat_redis_url=servers.url("redis"), timezone="Europe/Paris", beat_schedule=entries)
    fill = """
from celery.schedules import schedule
from redbeat import RedBeatScheduler, RedBeatSchedulerEntry as Entry
from redbeat.schedules import rrule
RedBeatScheduler(app)
Entry("report", "job", crontab(0, 9, "mon-fri"), args=[42], options={"queue": "mail"}, app=app).save()
Entry("off", "job", schedule(90), kwargs={"a": 1}, enabled=False, app=app).save()
Entry("rule", "job", rrule("DAILY"), app=app).save()
"""
    [recipe] = re.findall(
        r"```python\n# from_redbeat.py\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL
    )
    for code in (f"from {p.name} import *\n{fill}", *[recipe.replace("from proj ", f"from {p.name} ")] * 2):
        done = subprocess.run([sys.executable, "-c", code], env=p.env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
    assert re.fullmatch(r"Entry rule is not saved: .*\n", done.stdout)
    assert [
        (each.name, each.source, each.schedule, each.timezone, each.paused) for each in Schedules(p.app).list()
    ] == [
        ("static", "config", "1m", "Europe/Paris", False),
        ("off", "store", "1m30s", "Europe/Paris", True),
        ("report", "store", "0 9 * * 1-5", "Europe/Paris", False),
    ]
    p.app.send_task = lambda *args, **options: SimpleNamespace(id="id", sent=(*args, options["queue"]))
    assert Schedules(p.app).run_now("report").sent == ("job", [42], {}, "mail")
