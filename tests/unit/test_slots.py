"""Timetables, with no store and no beat."""

import json
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import crontab, schedule, solar
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_dblock import ConfigurationError
from celery_dblock.beat.slots import UserWritten, timetable_of
from celery_dblock.util.units import DAY, MINUTE, SECOND, to_datetime, to_moment

pytestmark = pytest.mark.oldest

UTC = timezone.utc
CASES = json.loads(Path(__file__).with_name("clock_changes.json").read_text())


def moment(text):
    return to_moment(datetime.fromisoformat(text))


def cron(text):
    minute, hour, day, month, weekday = text.split()
    return crontab(minute, hour, weekday, day, month)


def slots(schedule, zone, after, until):
    return [to_datetime(slot).isoformat() for slot in timetable_of(schedule, zone).due(moment(after), moment(until))[0]]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['zone']} {case['cron']} {case['after'][:10]}")
def test_clock_changes_follow_debians_cron(case):
    assert slots(cron(case["cron"]), ZoneInfo(case["zone"]), case["after"], case["until"]) == case["utc"]


def minute_by_minute(text, zone, start, minutes):
    """What a daemon would do that wakes each minute and looks at the wall clock."""
    entry, is_fixed = cron(text), not any(field.startswith("*") for field in text.split()[:2])

    def matches(wall):
        return (
            wall.minute in entry.minute
            and wall.hour in entry.hour
            and wall.day in entry.day_of_month
            and wall.isoweekday() % 7 in entry.day_of_week
        )

    fired, minute = [], timedelta(minutes=1)
    now, end = start - 180 * minute, start + minutes * minute
    latest = now + now.astimezone(zone).utcoffset()
    while now < end:
        now += minute
        wall, is_due = now + now.astimezone(zone).utcoffset(), False
        # A fixed time is due if it is among the wall-clock minutes that the daemon has not seen yet.
        while latest < wall:
            latest += minute
            is_due = is_due or matches(latest)
        if (is_due if is_fixed else matches(wall)) and now > start:
            fired.append(now.isoformat())
    return fired


def clock_changes(name):
    zone, first = ZoneInfo(name), datetime(2018, 1, 1, tzinfo=UTC)
    days = [first + timedelta(days=n) for n in range(730)]
    return [
        (zone, d)
        for d in days
        if d.astimezone(zone).utcoffset() != (d + timedelta(days=1)).astimezone(zone).utcoffset()
    ]


ZONES = [f"America/{city}" for city in ("New_York", "Sao_Paulo", "Havana", "Santiago", "St_Johns", "Nuuk")]
ZONES += ["Europe/Berlin", "Europe/Dublin", "Africa/Casablanca", "Asia/Tehran", "Asia/Beirut", "Asia/Pyongyang"]
ZONES += ["Australia/Lord_Howe", "Pacific/Chatham", "Antarctica/Troll", "Atlantic/Azores"]
CHANGES = [change for name in ZONES for change in clock_changes(name)]


@settings(max_examples=400)
@given(
    st.sampled_from(CHANGES),
    st.sampled_from(["*/20", "0", "30", "15,45", "59", "0-3"]),
    st.sampled_from(["*", "*/2", "0", "1", "2", "3", "23", "0-4", "0-23"]),
    st.sampled_from(["* * *", "* * 0", "* * 6", "1-15 * *"]),
    st.integers(-300, 900),
)
def test_crontabs_match_a_minute_by_minute_model(change, minute, hour, days, offset):
    (zone, day), text = change, f"{minute} {hour} {days}"
    start, end = day + timedelta(minutes=offset), day + timedelta(minutes=offset + 1800)
    assert slots(cron(text), zone, start.isoformat(), end.isoformat()) == minute_by_minute(text, zone, start, 1800)


def test_a_rare_crontab_is_found_and_an_impossible_one_is_reported():
    assert timetable_of(cron("0 0 29 2 mon"), UTC).next_after(moment("2027-01-01T00:00+00:00")) == moment(
        "2044-02-29T00:00+00:00"
    )
    always_in_the_gap = timetable_of(cron("*/15 2 8-14 3 sun"), ZoneInfo("America/New_York"))
    with pytest.raises(ConfigurationError, match="matches no date"):
        always_in_the_gap.next_after(moment("2027-01-01T00:00+00:00"))


def test_a_zone_in_the_style_of_pytz_is_looked_up_by_name():
    class Frozen(tzinfo):
        zone = "America/New_York"

    assert slots(cron("0 9 * * *"), Frozen(), "2027-07-01T00:00+00:00", "2027-07-02T00:00+00:00") == [
        "2027-07-01T13:00:00+00:00"
    ]


def test_a_long_outage_gives_the_latest_thousand_slots():
    for every_minute in (schedule(60), crontab()):
        due, count = timetable_of(every_minute, UTC).due(10_000 * DAY, 10_002 * DAY + SECOND)
        assert (len(due), due[-1], due[-1] - due[0], count) == (1000, 10_002 * DAY, 999 * MINUTE, 2880)


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        (timedelta(hours=12), ["2027-03-27T21:00", "2027-03-28T09:00"]),
        (timedelta(days=1), ["2027-03-27T23:00", "2027-03-28T22:00"]),
    ],
)
def test_a_relative_interval_is_rounded_in_the_apps_zone(period, expected):
    found = slots(
        schedule(period, relative=True),
        ZoneInfo("Europe/Berlin"),
        "2027-03-27T09:41:07+00:00",
        "2027-03-29T00:00+00:00",
    )
    assert [slot[:16] for slot in found[:2]] == expected


def test_the_sun_rises_once_a_day_and_not_in_the_polar_night():
    found = slots(solar("sunrise", 51.48, 0), UTC, "2027-03-19T00:00+00:00", "2027-03-22T00:00+00:00")
    assert [slot[:15] for slot in found] == ["2027-03-19T06:0", "2027-03-20T06:0", "2027-03-21T06:0"]
    assert slots(solar("sunrise", 78.2, 15.6), UTC, "2026-12-01T00:00+00:00", "2027-03-01T00:00+00:00")[0].startswith(
        "2027-02-1"
    )


def test_a_subclass_that_decides_for_itself_is_asked():
    class Weekdays(crontab):
        def is_due(self, last_run_at):
            return last_run_at.year < 2000, 30

    assert isinstance(timetable_of(Weekdays(), UTC), UserWritten)


def test_a_crontab_is_in_the_zone_of_its_own_now():
    class InTokyo(crontab):
        def now(self):
            return datetime.now(ZoneInfo("Asia/Tokyo"))

    found = slots(InTokyo(0, 10), UTC, "2027-07-01T00:00+00:00", "2027-07-02T00:00+00:00")
    assert found == ["2027-07-01T01:00:00+00:00"]
