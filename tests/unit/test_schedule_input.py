"""Schedules, zones and times as people type them, and what is refused."""

import json
from datetime import date, datetime, timedelta, timezone
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import BaseSchedule, crontab, schedule, solar
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_dblock import ConfigurationError, Schedules
from celery_dblock.beat import cron_text
from celery_dblock.beat.slots import timetable_of
from celery_dblock.util.times import parse_time, parse_zone
from celery_dblock.util.units import LONGEST, parse_duration, spell_duration, to_datetime
from tests.support.commands import failure, run, run_json

pytestmark = pytest.mark.oldest

CASES = json.loads(Path(__file__).with_name("clock_changes.json").read_text())
PARIS = ZoneInfo("Europe/Paris")


def slots(app, name, after="2030-01-01", count=12):
    [found] = run_json(app, "schedule", name, "--after", after, "--next", str(count))
    return found["next"]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("0 9 * * MON-Fri", crontab(0, 9, "1-5")),
        ("  0   9\t* *  monday - friday ", crontab(0, 9, "1-5")),
        ("0, 30 09 * * tues,THURS", crontab("0,30", 9, "2,4")),
        ("0 9 * * 7", crontab(0, 9, 0)),
        ("0 9 * * 5-7", crontab(0, 9, "0,5,6")),
        ("0 9 * * 0-7", crontab(0, 9)),
        ("0 9 * * fri-sun", crontab(0, 9, "0,5,6")),
        ("0 9 * * 7-2", crontab(0, 9, "0,1,2")),
        ("0 9 * * */2", crontab(0, 9, "0,2,4,6")),
        ("0 22-2 * * *", crontab(0, "22,23,0,1,2")),
        ("5/20 * * * *", crontab("5,25,45")),
        ("0 0 1 Jan,SEPT ?", crontab(0, 0, "*", 1, "1,9")),
        ("0 0 29 feb *", crontab(0, 0, "*", 29, 2)),
        (" @DAILY ", crontab(0, 0)),
        ("@weekly", crontab(0, 0, 0)),
        ("@annually", crontab(0, 0, "*", 1, 1)),
    ],
    ids=str,
)
def test_cron_text_gives_the_slots_of_celerys_crontab(make_app, typed, clean):
    app = make_app(beat_schedule={"clean": {"task": "job", "schedule": clean}})
    Schedules(app).save("typed", "job", typed)
    assert slots(app, "typed") == slots(app, "clean")


@pytest.mark.parametrize(
    "typed", [5400, "5400", timedelta(minutes=90), "90 M", "1 h 30 min", "PT1H30M", schedule(5400)]
)
def test_a_duration_in_any_spelling(app, typed):
    Schedules(app).save("entry", "job", typed)
    assert Schedules(app).get("entry").schedule == "1h30m"


@given(st.integers(1, LONGEST))
def test_a_duration_is_spelled_so_that_it_reads_back(length):
    assert parse_duration(spell_duration(length)) == pytest.approx(length, rel=1e-15)


@settings(max_examples=200)
@given(*(st.sampled_from(["*", "*/2", "*/5,3", "1-6", "1,5", 4, {2, 3, 4}]) for _ in range(5)))
def test_a_crontab_is_spelled_so_that_it_reads_back(minute, hour, weekday, day, month):
    original = crontab(minute, hour, weekday, day, month)
    read_back = cron_text.to_crontab(cron_text.spell(original))
    assert timetable_of(read_back, PARIS).definition == timetable_of(original, PARIS).definition


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['zone']} {case['cron']} {case['after'][:10]}")
def test_an_entrys_own_zone_follows_the_rules_for_clock_changes(make_app, case):
    minute, hour, day, month, weekday = case["cron"].split()
    entry = {"task": "job", "schedule": crontab(minute, hour, weekday, day, month)}
    entry["options"] = {"dblock_timezone": case["zone"].lower()}
    app = make_app(timezone="Asia/Tokyo", beat_schedule={"configured": entry})
    Schedules(app).save("typed", "job", case["cron"], timezone=case["zone"])
    Schedules(app).save("object", "job", entry["schedule"], options=entry["options"])
    for name in ("configured", "typed", "object"):
        assert [slot for slot in slots(app, name, case["after"], 400) if slot <= case["until"]] == case["utc"]


def test_the_default_zone_is_the_apps_or_that_of_the_crontabs_clock(make_app):
    schedules = Schedules(make_app(timezone="Asia/Tokyo", result_expires=None))
    schedules.save("a", "job", "0 9 * * *")
    schedules.save("b", "job", crontab(0, 9, nowfun=lambda: datetime.now(PARIS)))
    assert [entry.timezone for entry in schedules.list()] == ["Asia/Tokyo", "Europe/Paris"]


def test_a_solar_event_and_a_crontab_with_both_days_are_stored(make_app):
    given = {"sun": solar("sunrise", 51.48, 0), "friday": crontab(0, 9, "fri", 13)}
    app = make_app(beat_schedule={f"own {name}": {"task": "job", "schedule": each} for name, each in given.items()})
    for name, each in given.items():
        Schedules(app).save(name, "job", each)
        assert slots(app, name) == slots(app, f"own {name}")


@pytest.mark.parametrize("typed", ["America/New_York", " america / new york ", ZoneInfo("America/New_York")], ids=str)
def test_a_zone_in_any_spelling(typed):
    assert parse_zone(typed).key == "America/New_York"


@pytest.mark.parametrize(
    "typed",
    [
        *("2030-01-05T09:00", " 2030-01-05  09:00:00 ", "2030-1-5 9:00", "2030/01/05 09:00", "20300105T0900"),
        *("2030-01-05t08:00z", "2030-01-05 08:00 UTC", "2030-01-05 13:45 +05:45", "2030-01-05 03:00 -0500"),
        *(datetime(2030, 1, 5, 9), datetime(2030, 1, 5, 8, tzinfo=timezone.utc)),
    ],
    ids=str,
)
def test_a_time_in_any_spelling_is_in_the_given_zone_unless_it_has_its_own(typed):
    assert to_datetime(parse_time(typed, PARIS)).isoformat() == "2030-01-05T08:00:00+00:00"


@pytest.mark.parametrize("typed", ["2026-09-06", date(2026, 9, 6)], ids=str)
def test_a_date_is_the_start_of_its_day_even_where_midnight_is_skipped(typed):
    assert to_datetime(parse_time(typed, ZoneInfo("America/Santiago"))).isoformat() == "2026-09-06T04:00:00+00:00"


class Own(BaseSchedule):
    def is_due(self, last_run_at):
        return False, 1


def endless():
    (values := []).append(values)
    return values


REFUSED = [
    ({"schedule": "0 0 9 * * *"}, "five fields"),
    ({"schedule": "0 9 * *"}, "and this has 4"),
    ({"schedule": "0 9 31 feb *"}, "February has no day 31"),
    ({"schedule": "0-99999999999999 * * * *"}, "from 0 to 59"),
    ({"schedule": "* " * 10**6}, "at most 1000 characters"),
    ({"schedule": "*/0 * * * *"}, "step of the minute"),
    ({"schedule": "*/90 * * * *"}, "give a duration"),
    ({"schedule": "0 mon * * *"}, "the hour has mon"),
    ({"schedule": "0 9 * * 8"}, "from 0 to 7"),
    ({"schedule": "0 9 L * *"}, "the day of the month has l"),
    ({"schedule": "0 9 * * fri#2"}, "the day of the week has 'fri#2'"),
    ({"schedule": "0 9 13 * fri"}, "restricts both"),
    ({"schedule": "0 9 1-31 * fri"}, "restricts both"),
    ({"schedule": "@reboot"}, "give one of @hourly"),
    ({"schedule": "soon"}, "give a duration"),
    ({"schedule": None}, "give a duration"),
    ({"schedule": True}, "give a duration"),
    ({"schedule": 0}, "above zero"),
    ({"schedule": 10**400}, "at most 100 years"),
    ({"schedule": crontab([])}, "matches no time"),
    ({"schedule": schedule(60, relative=True)}, "relative=True"),
    ({"schedule": Own()}, "code of your own"),
    ({"schedule": datetime(2100, 1, 1)}, "no time zone"),
    ({"schedule": "2100-02-31"}, "no such date"),
    ({"schedule": "01/02/2100"}, "such as 2030-01-31"),
    ({"schedule": "9999-01-01"}, "give a year"),
    ({"schedule": "2020-01-01"}, "in the past"),
    ({"schedule": "2099-03-29 02:30", "timezone": "Europe/Paris"}, "skip that time"),
    ({"schedule": "2099-10-25 02:30", "timezone": "Europe/Paris"}, "repeat that time"),
    ({"timezone": "Mars/Olympus"}, "no such time zone"),
    ({"timezone": "paris"}, "did you mean Europe/Paris"),
    ({"timezone": "../../etc/passwd"}, "no such time zone"),
    ({"timezone": "UTC", "options": {"dblock_timezone": "Asia/Tokyo"}}, "give only one"),
    ({"task": ""}, "the task '' is not valid"),
    ({"task": len}, "give a task or its name"),
    ({"task": "celery.backend_cleanup", "kwargs": {"typo": "secret"}}, "do not fit the task.*typo"),
    ({"timezone": ""}, "no such time zone"),
    ({"timezone": timezone(timedelta(hours=1))}, "has no name"),
    ({"schedule": "20300131"}, "seconds or a time"),
    ({"schedule": 1893456000}, "could be seconds"),
    ({"schedule": "1 hour and 30 minutes"}, 'give a duration such as "10m"'),
    ({"schedule": "3000-01-01"}, "100 years away"),
    ({"options": {"countdown": "secret"}}, "countdown is of the type str: give a number"),
    ({"options": {"args": [1]}}, "args is not an option"),
    ({"args": ["x" * 60_000] * 50_000}, "pass an id"),
    ({"args": "secret"}, "give a list"),
    ({"args": [{"secret"}]}, r"args\[0\] is of the type set, which is not JSON"),
    ({"args": [float("nan")]}, "not a finite number"),
    ({"args": [{1: "secret"}]}, "keys are text"),
    ({"args": endless()}, "50 levels"),
    ({"args": ["secret" * 11_000]}, "over 65,536"),
    ({"args": ["é" * 40_000]}, "the most is 65,536"),
    ({"args": [[0] * 1000] * 10**5}, "over 65,536 bytes"),
    ({"kwargs": {"when": datetime(2030, 1, 1)}}, r"kwargs\['when'\] is of the type datetime"),
    ({"kwargs": []}, "give a dict"),
    ({"options": {"dblock_catchups": "all"}}, "did you mean dblock_catchup"),
    ({"options": {"dblock_catchup": "some"}}, "give one of"),
    ({"options": {"dblock_every_replica": True}}, "put this one in beat_schedule"),
    ({"options": {"headers": ["secret"]}}, "give a dict"),
]


@pytest.mark.parametrize(("wrong", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_a_wrong_entry_is_refused_with_its_cause_and_the_stored_one_stays(app, wrong, cause):
    app.finalize()
    schedules = Schedules(app)
    schedules.save("entry", "job", "0 9 1 1 *")
    before = schedules.get("entry")
    with pytest.raises(ConfigurationError, match=f"Entry entry is not saved: .*{cause}") as error:
        schedules.save(**{"name": "entry", "task": "other", "schedule": "1h", **wrong})
    assert (schedules.get("entry"), "secret" in str(error.value), len(str(error.value)) < 600) == (before, False, True)


@pytest.mark.parametrize("name", ["", " ", 42, None, "é" * 101, "a\0b", "\ud800"], ids=ascii)
def test_a_wrong_name_is_refused(app, name):
    with pytest.raises(ConfigurationError, match=r"The name .* is not valid"):
        Schedules(app).save(name, "job", "1h")


def test_a_wrong_zone_in_beat_schedule_leaves_out_only_that_entry(make_app):
    entries = {"wrong": (crontab(), "Mars"), "own class": (Own(), "UTC"), "right": (crontab(), "UTC")}
    entries = {n: {"task": "t", "schedule": s, "options": {"dblock_timezone": z}} for n, (s, z) in entries.items()}
    app = make_app(beat_schedule=entries, result_expires=None)
    assert [entry.name for entry in Schedules(app).list()] == ["right"]
    assert (
        sorted(problem.split(": ")[1][:15] for problem in run_json(app, "check")["problems"]) == ["dblock_timezone"] * 2
    )
    with pytest.raises(ConfigurationError, match="no such time zone"):
        Schedules(app).get("wrong")
    assert any("Entry wrong is not scheduled" in problem for problem in run_json(app, "health")["problems"])


def test_a_save_while_the_app_is_being_imported_neither_finalizes_it_nor_imports_its_tasks(make_app):
    schedules = Schedules(app := make_app(imports=["missing"]))
    schedules.save("entry", "job", "1h"), schedules.get("other"), schedules.pause("entry"), schedules.delete("entry")
    app.on_after_finalize.connect(lambda **_: app.add_periodic_task(5, app.signature("job"), name="late"), weak=False)
    schedules.pause("late")
    assert schedules.get("late").paused


def test_the_commands_say_which_zone_applies_and_what_is_wrong(make_app):
    app = make_app(timezone="Europe/Paris")
    added = run(app, "entry", "add", "[b]once", "job", "2099-01-31 09:00", "--args", "[42]", "--queue", "mail")
    assert "Saved [b]once. Its schedule is 2099-01-31T09:00:00+01:00 in Europe/Paris" in added.stdout
    assert "2099-01-31T08:00:00Z" in added.stdout
    assert "has no task job" in added.stderr
    assert "--args is not JSON" in failure(app, "entry", "add", "a", "job", "1h", "--args", "['x']")
    assert "give a list" in failure(app, "entry", "add", "a", "job", "1h", "--args", "{}")
    assert "no such time zone" in failure(app, "entry", "add", "a", "job", "1h", "--timezone", "Mars")
    for command in (["remove"], ["pause"], ["resume"], ["run"], ["backfill", "--from", "2030", "--to", "2031"]):
        assert "There is no entry 'a'" in failure(app, "entry", *command, "a")
    assert run_json(app, "entry", "pause", "[b]once")["paused"] is True
    assert "paused" in run(app, "schedule", "[b]").stdout
    assert "Resumed" in run(app, "entry", "resume", "[b]once").stdout
    assert run_json(app, "entry", "remove", "[b]once") == {"name": "[b]once", "removed": True}
