"""`Schedules.run_now` and `Schedules.backfill`, and the fixture's view of entries."""

from collections import Counter
from datetime import date, datetime, timedelta, timezone

import pytest
from celery.schedules import BaseSchedule, crontab, solar
from celery.signals import before_task_publish

from celery_dblock import ConfigurationError, DblockError, Limit, Schedules, SingletonTask
from tests.support.commands import failure, run, run_json
from tests.support.racing import as_task

NINE_IN_KATHMANDU = [f"2026-03-0{day}T03:15:00+00:00" for day in (1, 2, 3)]


@pytest.fixture
def sent(cleanup):
    messages = []

    def note(headers, body, routing_key, **_):
        messages.append({**headers, "args": body[0], "queue": routing_key})

    before_task_publish.connect(note, weak=False)
    cleanup.callback(before_task_publish.disconnect, note)
    return messages


def slots_of(messages):
    return [message["dblock_slot"] for message in messages]


@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("2026-03-01", "2026-03-04"),
        (date(2026, 3, 1), date(2026, 3, 4)),
        ("2026-03-01 09:00", "2026-03-04 09:00"),
        ("2026-03-01T03:15Z", datetime(2026, 3, 3, 3, 15, 1, tzinfo=timezone.utc)),
    ],
    ids=str,
)
@pytest.mark.parametrize("source", ["config", "store"])
def test_a_backfill_sends_the_slots_from_its_start_up_to_its_end_in_the_entrys_zone(app, sent, source, start, end):
    options = {"queue": "reports", "task_id": "fixed", "dblock_timezone": "Asia/Kathmandu"}
    if source == "store":
        Schedules(app).save("entry", "job", "0 9 * * *", args=[42], options=options)
    else:
        app.conf.beat_schedule = {"entry": {"task": "job", "schedule": crontab(0, 9), "args": [42], "options": options}}
    results = Schedules(app).backfill("entry", start, end)
    assert slots_of(sent) == NINE_IN_KATHMANDU
    assert [message["id"] for message in sent] == list(dict.fromkeys(result.id for result in results))
    assert {(*message["args"], message["queue"]) for message in sent} == {(42, "reports")}
    assert Schedules(app).get("entry").last is None


def test_a_backfill_of_an_interval_keeps_its_grid_and_one_of_the_sun_its_first_event(app, sent):
    (schedules := Schedules(app)).save("hourly", "job", "1h")
    coming = schedules.get("hourly").next
    schedules.backfill("hourly", coming - timedelta(hours=3), coming - timedelta(minutes=61))
    assert slots_of(sent) == [(coming - timedelta(hours=hours)).isoformat() for hours in (3, 2)]
    schedules.save("sun", "job", solar("sunrise", 51.48, 0))
    coming = schedules.get("sun").next
    assert len(schedules.backfill("sun", coming - timedelta(seconds=5), coming + timedelta(hours=1))) == 1


def test_a_wrong_backfill_sends_nothing(app, sent):
    class Own(BaseSchedule):
        def is_due(self, last_run_at):
            return False, 1

    app.conf.beat_schedule = {"own": {"task": "job", "schedule": Own()}}
    Schedules(app).save("entry", "job", "* * * * *")
    for name, start, end, cause in [
        ("entry", "2026-03-01", "2026-03-01T16:41", "more than 1,000 slots of entry: end it at 2026-03-01T16:40"),
        ("entry", "1971-01-01", "2199-01-01", "more than 1,000"),
        ("entry", "2026-03-02", "2026-03-01", "range is empty"),
        ("entry", "yesterday", "2026-03-01", "The start 'yesterday' is not valid"),
        ("own", "2026-03-01", "2026-03-02", "no known slots"),
    ]:
        assert cause in failure(app, "entry", "backfill", name, "--from", start, "--to", end)
    assert sent == []
    assert len(run_json(app, "entry", "backfill", "entry", "--from", "2026-03-01", "--to", "2026-03-01T16:40")) == 1000


def test_a_backfill_that_fails_half_way_says_where_to_go_on(app, monkeypatch):
    Schedules(app).save("entry", "job", "0 9 * * *", timezone="Asia/Kathmandu")
    shown = run(app, "entry", "backfill", "entry", "--from", "2026-03-01", "--to", "2026-03-02").stdout
    assert ("2026-03-01T09:00:00+05:45" in shown, "is in Asia/Kathmandu" in shown) == (True, True)
    answers = iter([app.send_task])
    monkeypatch.setattr(app, "send_task", lambda *args, **options: next(answers)(*args, **options))
    with pytest.raises(DblockError, match="Only 1 of the 3 slots of entry are sent: go on from 2026-03-02T03:15"):
        Schedules(app).backfill("entry", "2026-03-01", "2026-03-04")


def test_a_manual_run_neither_obeys_nor_uses_up_the_interval_and_works_in_a_pause(app, dblock):
    app.conf.task_always_eager = True
    task = as_task(app, lambda: "ran", name="job", base=SingletonTask, lock_interval="1h")
    (schedules := Schedules(app)).save("entry", task, "@daily")
    schedules.pause("entry")
    assert [schedules.run_now("entry").state, task.delay().state] == ["SUCCESS"] * 2
    dblock.advance("50m")
    assert [schedules.run_now("entry").state, task.delay().state] == ["SUCCESS", "REVOKED"]
    dblock.advance("10m")
    assert task.delay().state == "SUCCESS"


def test_a_manual_run_obeys_the_interval_of_a_shared_limit(app, dblock):
    app.conf.task_always_eager = True
    options = {"base": SingletonTask, "bind": True, "lock_limits": [Limit("api", interval="1m")]}
    task = as_task(app, lambda self: self.lease.token, name="job", **options)
    Schedules(app).save("entry", task, "@daily")
    first, second = (Schedules(app).run_now("entry").get() for _ in range(2))
    assert second - first >= 59 * 10**6


def test_the_fixture_tells_which_entries_have_been_due(app, dblock, sent):
    app.conf.beat_schedule = {"noon": {"task": "job", "schedule": crontab(0, 12)}}
    dblock.advance(datetime(2100, 1, 1))
    dblock.due_entries(app)
    (schedules := Schedules(app)).save("paris", "job", "0 9 * * mon-fri", timezone="Europe/Paris")
    schedules.save("once", "job", "2100-01-02T13:00Z")
    dblock.advance("7h59m")
    assert dblock.due_entries(app) == []
    dblock.advance("1m")
    assert (dblock.due_entries(app), dblock.due_entries(app)) == (["paris"], [])
    dblock.advance("3 days")
    assert dblock.due_entries(app) == ["noon", "noon", "once", "noon", "paris"]
    schedules.pause("noon")
    dblock.advance("1 day")
    assert (dblock.due_entries(app), schedules.get("once"), sent) == (["paris"], None, [])
    with pytest.raises(ConfigurationError, match="cannot go back"):
        dblock.advance(datetime(2100, 1, 1))


def test_the_fixture_counts_an_interval_from_the_start_of_the_test_and_shows_a_wrong_entry(app, dblock):
    app.conf.beat_schedule = {"often": {"task": "job", "schedule": 600}}
    dblock.advance("30m")
    assert dblock.due_entries(app) == ["often"] * 3
    Schedules(app).save("stored", "job", "1m")
    dblock.advance("1 day")
    Schedules(app).pause("stored")
    dblock.advance("49 days")
    assert Counter(dblock.due_entries(app)) == {"often": 50 * 144, "stored": 1440}
    app.conf.beat_schedule["wrong"] = {"task": "job", "schedule": 0}
    with pytest.raises(ConfigurationError, match="Entry wrong is not scheduled"):
        dblock.due_entries(app)
