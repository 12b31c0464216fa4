"""``celery dblock`` on the memory store."""

from datetime import datetime, timedelta

import pytest
from celery.schedules import crontab

from celery_dblock import LeaseLost, SingletonTask, lock
from celery_dblock.beat import Scheduler
from tests.support.commands import failure, run, run_json
from tests.support.processes import free_port, wait_for
from tests.support.racing import as_task


def test_list_shows_a_debounced_call_that_waits(app):
    as_task(app, lambda: None, base=SingletonTask, name="later", lock_key=[], lock_debounce=600).delay()
    assert [found["key"] for found in run_json(app, "list")] == ["later"]


def test_keys_print_as_text(app):
    key = "[bold red]x[/] :smile: \x1b[2J\n\ud800"
    with lock(key, app=app):
        assert run_json(app, "list")[0]["key"] == key
        for arguments in (["list"], ["show", key], ["release", key, "--yes"]):
            assert r"[bold red]x[/] :smile: \x1b[2J\n\ud800" in run(app, *arguments).stdout


def test_show_explains_why_and_until_when(app):
    assert "a call could start now" in run(app, "show", "key").stdout
    with lock("key", app=app, interval=600, rate="1/h"):
        text, shown = run(app, "show", "key").stdout, run_json(app, "show", "key")
    for words in (
        "would be refused",
        "the lock is held",
        "the interval has not passed, until 20",
        "the rate is used up",
    ):
        assert words in text
    assert [refusal["reason"] for refusal in shown["refusals"]] == ["held", "interval", "rate"]
    assert shown["next_start"] == shown["refusals"][-1]["until"]


def test_release_asks_first_and_the_old_holder_learns_of_it(app):
    with lock("key", app=app, interval=600, ttl=1) as lease:
        assert run(app, "release", "key", answer="n\n").exit_code == 1
        assert not lease.lost
        assert "interval still stands" in run(app, "release", "key", answer="y\n").stdout
        wait_for(lambda: lease.lost)
        with pytest.raises(LeaseLost):
            lease.check()
    assert run_json(app, "release", "key", "--reset", "--yes") == {"key": "key", "released": True}
    assert run_json(app, "list") == []
    assert "Nothing holds" in run(app, "release", "unknown").stdout


def test_schedule_shows_last_and_next_slots(make_app):
    entries = {"night": {"task": "t", "schedule": crontab(30, 2)}, "often": {"task": "t", "schedule": 0.1}}
    app = make_app(beat_schedule=entries, timezone="America/New_York", result_expires=None)
    scheduler = Scheduler(app)
    wait_for(
        lambda: (
            scheduler.tick() >= 0
            and run_json(app, "schedule")[0]["name"]
            and any(e["last"] for e in run_json(app, "schedule"))
        )
    )
    scheduler.close()
    shown = {entry["name"]: entry for entry in run_json(app, "schedule", "--after", "2027-03-13T12:00Z", "--next", "2")}
    assert shown["night"]["next"] == ["2027-03-14T07:00:00+00:00", "2027-03-15T06:30:00+00:00"]
    last, upcoming = (datetime.fromisoformat(time) for time in (shown["often"]["last"], shown["often"]["next"][0]))
    assert (upcoming - last) % timedelta(seconds=0.1) == timedelta(0)
    assert "night" in run(app, "schedule").stdout
    assert "--after 'soon' is not valid" in failure(app, "schedule", "--after", "soon")


def test_a_fault_in_the_users_own_code_is_one_line(make_app):
    assert "No module named 'missing'" in failure(make_app(imports=["missing"]), "check")
    assert "'arg'" in failure(make_app(beat_schedule={"entry": {"task": "t", "schedule": 1, "arg": []}}), "schedule")


def test_check_names_a_missing_driver(make_app):
    assert "is not installed" in failure(make_app(f"postgresql+psycopg2cffi://127.0.0.1:{free_port()}/app"), "check")


def test_check_names_wrong_tasks_and_entries(make_app):
    app = make_app(beat_schedule={"entry": {"task": "t", "schedule": 0}})
    shared = {"base": SingletonTask, "lock_name": "shared", "lock_on_conflict": "defer"}
    tasks = {
        "bad": {"base": SingletonTask, "lock_ttl": 0},
        "a": shared,
        "b": {**shared, "lock_rate": "1/s"},
        "bare": {"lock_rate": "1/s"},
    }
    for name, options in tasks.items():
        as_task(app, lambda: None, name=name, **options)
    problems = "\n".join(run_json(app, "check")["problems"])
    for words in ("Task bad: lock_ttl", "Tasks a, b share the lock shared", "Task bare sets lock_rate", "Entry entry"):
        assert words in problems
