"""What the dashboard's forms do."""

from datetime import datetime

import pytest
from celery.schedules import crontab, solar
from celery.signals import before_task_publish

from celery_dblock import LockBusy, Locks, Schedules, lock
from celery_dblock.control.entries import Entries
from tests.support.processes import free_port
from tests.support.visitor import Visitor
from tests.support.waiting import park


@pytest.fixture
def visitor(app, dblock):
    return Visitor(app)


@pytest.fixture
def published(cleanup):
    def note(headers, **_):
        sent.append(headers)

    sent = []
    before_task_publish.connect(note, weak=False)
    cleanup.callback(before_task_publish.disconnect, note)
    return sent


def refusal(app, key, **limits):
    try:
        with lock(key, app=app, **limits):
            return None
    except LockBusy as busy:
        return busy.reason


def definition(app, name):
    return Entries(app).find(name)[1].saved.definition


def test_a_name_is_paused_and_is_resumed_from_the_page_of_one_of_its_keys(app, visitor):
    visitor.open("/lock", key="plan:acme")
    visitor.follow("plan:*")
    visitor.follow("Pause…")
    assert "Paused plan:*." in visitor.press("Pause", duration=" 10 Minutes ").text
    assert "Paused plan:*." not in visitor.open("/lock", key="plan:acme").text
    assert refusal(app, "plan:acme") == "paused"
    visitor.follow("Resume…")
    visitor.press("Resume")
    assert refusal(app, "plan:acme") is None


def test_a_refresh_does_not_use_up_a_notice(visitor):
    form = visitor.open("/lock/pause", key="a").fields
    visitor.client.post("/lock/pause?key=a", data=form)
    assert "Paused a." not in visitor.client.get("/", headers={"X-Dblock-Refresh": "yes"}).text
    assert "Paused a." in visitor.open("/").text


def test_limits_are_overridden_and_cleared(app, visitor):
    visitor.open("/lock/override", key="a")
    assert "override concurrency 0, rate 5/60s" in visitor.press("Override", concurrency=" 0 ", rate="5 per Min").text
    assert refusal(app, "a") == "held"
    assert "This replaces its override" in visitor.follow("Override…").text
    visitor.follow("Cancel")
    visitor.press("Clear")
    assert refusal(app, "a") is None


@pytest.mark.parametrize(
    ("address", "button", "typed", "problem"),
    [
        ("/lock/pause", "Pause", {"duration": 'soon"><b>'}, "give a number of seconds"),
        ("/lock/override", "Override", {"concurrency": "2.5", "rate": "1/s"}, "concurrency='2.5'"),
        ("/lock/override", "Override", {"concurrency": "9" * 5000}, "concurrency="),
        ("/lock/override", "Override", {"rate": " "}, "changes nothing"),
        ("/entry/backfill", "Backfill", {"from": "2020-01-01", "to": "01/02/2020"}, "give a datetime"),
        ("/entry/backfill", "Backfill", {"from": "2020-01-01", "to": "2029-01-01"}, "more than 1,000 slots"),
        ("/entry/backfill", "Backfill", {"from": "2020-01-01 01:00", "to": "2020-01-01 02:00"}, "has no slot"),
        ("/entry/edit", "Save", {"schedule": "0 9 1 * mon", "kwargs": '{\r\n"a": 1}'}, "is not saved"),
        ("/entry/edit", "Save", {"args": "['a']"}, "args is not JSON"),
        ("/entry/edit", "Save", {"timezone": "paris"}, "did you mean Europe/Paris?"),
        ("/entry/new", "Save", {"name": "entry", "task": "job", "schedule": "1h"}, "already an entry"),
        ("/entry/new", "Save", {"name": " ", "task": "job", "schedule": "1h"}, "not empty"),
    ],
)
def test_a_rejected_form_says_why_keeps_its_input_and_changes_nothing(app, visitor, address, button, typed, problem):
    Schedules(app).save("entry", "job", "@daily")
    before = Locks(app).history()
    visitor.open(address, key="key", name="entry")
    page = visitor.press(button, **typed)
    assert (page.status, Locks(app).history()) == (400, before)
    assert problem in page.text
    assert {name: page.fields[name].strip() for name in typed} == {name: each.strip() for name, each in typed.items()}


def test_a_release_names_the_holder_and_only_a_reset_forgets_the_interval(app, visitor):
    assert "Release" not in visitor.open("/lock/release", key="a").buttons
    with lock("a", app=app, interval="1h"):
        assert "will go on running, and may be overlapped" in visitor.open("/lock/release", key="a").text
        assert Locks(app).status("a").holders
        visitor.press("Release")
        assert (Locks(app).status("a").holders, refusal(app, "a", interval="1h")) == ([], "interval")
    assert "will be forgotten" in visitor.follow("Reset…").text
    visitor.press("Reset")
    assert refusal(app, "a", interval="1h") is None


def test_purge_and_requeue_count_the_calls_first_and_touch_no_others(app, visitor):
    for key, count in {"plan:a": 3, "plan:b": 2, "other": 1, "last": 4}.items():
        park(app, key, count)
    assert "5 parked calls will end as REVOKED" in visitor.open("/lock/purge", key="plan:*").text
    assert "Purged 5 calls." in visitor.press("Purge").text
    assert "Purge" not in visitor.follow("Purge…").buttons
    assert "1 parked call will be sent" in visitor.open("/lock/requeue", key="other").text
    assert "Sent 1 call to the broker." in visitor.press("Requeue").text
    assert [(each.key, each.waiting) for each in Locks(app).list()] == [("last", 4)]
    assert "4 parked calls will be sent" in visitor.open("/requeue-all").text
    visitor.press("Requeue")
    assert list(Locks(app).list()) == []


def test_a_broker_that_is_down_is_a_message_and_calls_stay_parked(make_app):
    options = {"broker_transport_options": {"max_retries": 0}, "task_publish_retry": False}
    app = make_app(broker_url=f"redis://:hunter2@127.0.0.1:{free_port()}", **options)
    park(app, "a", 1)
    Schedules(app).save("a", "job", "1h")
    visitor = Visitor(app)
    for address, button in {"/lock/requeue": "Requeue", "/entry/run": "Run"}.items():
        visitor.open(address, key="a", name="a")
        page = visitor.press(button)
        assert (page.status, "The broker or" in page.text, "hunter2" in page.source) == (503, True, False)
    assert Locks(app).status("a").waiting == 1


def test_an_entry_is_previewed_added_paused_and_removed(app, visitor):
    visitor.open("/schedules")
    visitor.follow("Add an entry")
    page = visitor.press("Preview", schedule=" 0 9 * * MON ", timezone="asia/tokyo")
    assert (page.text.count("09:00:00 JST"), page.text.count("Mon ")) == (5, 5)
    assert Locks(app).history() == []
    page = visitor.press("Save", name=" report ", task="job", args="[42]", queue="mail")
    assert "Saved report. This app has no such task" in page.text
    assert definition(app, "report") == ("job", ["cron", "0 9 * * mon"], "Asia/Tokyo", [42], {}, {"queue": "mail"})
    assert "Its slots are skipped" in visitor.press("Pause").text
    assert visitor.press("Resume").text.count("09:00:00 JST") == 5
    assert "will be deleted" in visitor.follow("Remove…").text
    assert "Removed report." in visitor.press("Remove").text
    assert Schedules(app).get("report") is None


@pytest.mark.parametrize("schedule", ["90m", "@weekly", "2090-06-01T09:00:00.25", solar("sunset", 48.8, 2.3)])
def test_an_edit_previews_the_true_runs_and_changes_only_what_is_typed(app, dblock, visitor, schedule):
    options = {"priority": 3, "queue": "mail", "dblock_catchup": "all"}
    Schedules(app).save(
        "a", "job", schedule, args=[1, "é"], kwargs={"b": None}, options=options, timezone="Europe/Paris"
    )
    before = definition(app, "a")
    dblock.advance("7m")
    pages = [visitor.open("/entry", name="a"), visitor.follow("Edit")]
    on_its_page, previewed = ([each["datetime"] for tag, each in page.tags if tag == "time"] for page in pages)
    assert previewed and [*map(datetime.fromisoformat, previewed)] == [*map(datetime.fromisoformat, on_its_page[:-1])]
    visitor.press("Save", queue="")
    assert definition(app, "a") == before._replace(options={"priority": 3, "dblock_catchup": "all"})


def test_an_entry_from_the_code_can_be_steered_but_not_changed(app, visitor):
    app.conf.beat_schedule = {"coded": {"task": "job", "schedule": 60}}
    assert {"Edit", "Remove…"} & dict(visitor.open("/entry", name="coded").links).keys() == set()
    visitor.press("Pause")
    assert Schedules(app).get("coded").paused
    assert "can only be changed where it is defined" in visitor.open("/entry/edit", name="coded").text


def test_a_run_and_a_backfill_send_nothing_until_they_are_confirmed(app, visitor, published):
    Schedules(app).save("nightly", "job", "0 3 * * *", timezone="Asia/Tokyo")
    visitor.open("/entry/backfill", name="nightly")
    page = visitor.press("Backfill", **{"from": "2020/1/1", "to": "2020-01-04"})
    assert "3 calls of job will be sent, for the slots from 2020-01-01 03:00:00 JST to 2020-01-03 03:00:00" in page.text
    assert published == []
    assert "Sent 3 calls of nightly." in visitor.press("Backfill").text
    assert [each["dblock_slot"][:13] for each in published] == ["2019-12-31T18", "2020-01-01T18", "2020-01-02T18"]
    assert "One call of job will be sent" in visitor.follow("Run now…").text
    assert len(published) == 3
    assert visitor.press("Run").text.count(f"Sent nightly as {published[3]['id']}.") == 1


@pytest.mark.parametrize("address", ["/entry/run", "/entry/backfill"])
def test_a_form_that_is_submitted_twice_sends_its_calls_once(app, visitor, published, address):
    Schedules(app).save("nightly", "job", "@daily")
    visitor.open(address, name="nightly")
    if "backfill" in address:
        visitor.press("Backfill", **{"from": "2020-01-01", "to": "2020-01-02"})
    question, [button] = visitor.page, visitor.page.buttons
    visitor.press(button)
    visitor.page = question
    assert "has been submitted before" in visitor.press(button).text
    assert len(published) == 1


def test_resuming_a_name_first_says_which_other_pauses_that_ends(app, visitor):
    for key in ("plan:*", "plan:unpaid", "planet"):
        Locks(app).pause(key)
    assert "plan:unpaid is paused" in visitor.open("/lock", key="plan:*").text
    assert "Resume" not in visitor.open("/lock", key="plan:acme").buttons
    assert "ends the pauses of plan:*, plan:unpaid." in visitor.follow("Resume…").text
    visitor.press("Resume")
    assert [refusal(app, key) for key in ("plan:unpaid", "planet")] == [None, "paused"]


@pytest.mark.parametrize("address", ["/lock/pause", "/lock/override"])
def test_a_form_warns_of_a_key_that_would_steer_nothing(app, visitor, address):
    assert refusal(app, 'plan:"42"', interval="1h") is None
    texts = [visitor.open(address, key=key).text for key in ("plan", "plan:42", "other:*", "plan:*", 'plan:"42"')]
    assert ['leaves out this name\'s keys, such as plan:"42"' in text for text in texts] == [True] + [False] * 4
    assert ["Nothing has used" in text for text in texts] == [False, True, True, False, False]


def test_a_form_says_which_pause_or_override_it_replaces_and_starts_from_its_own(app, visitor):
    Locks(app).pause("plan:*")
    Locks(app).override("plan:*", concurrency=0, rate="5/m", interval="30d")
    assert "This replaces its pause" in visitor.open("/lock/pause", key="plan:*").text
    assert "This replaces" not in visitor.open("/lock/pause", key="plan:a").text
    assert "For this key, it beats the override of plan:*" in visitor.open("/lock/override", key="plan:a").text
    assert visitor.page.fields["rate"] == ""
    assert visitor.open("/lock/override", key="plan:*").fields["concurrency"] == "0"
    assert "concurrency 3, rate 5/60s, interval 2592000s" in visitor.press("Override", concurrency="3").text


def test_an_edit_does_not_silently_undo_a_change_that_was_made_meanwhile(app, visitor):
    Schedules(app).save("a", "job", "1h", args=[1])
    visitor.open("/entry/edit", name="a")
    Schedules(app).save("a", "job", "1h", args=[2])
    visitor.press("Preview", queue="mail")
    assert "has been changed since you opened this form" in visitor.press("Save").text
    assert definition(app, "a").args == [2]
    visitor.press("Save")
    assert (definition(app, "a").args, definition(app, "a").options) == ([1], {"queue": "mail"})


@pytest.mark.parametrize("schedule", [crontab(0, 9, "mon", "1-7"), "2090-02-01 09:00"])
def test_an_edit_of_the_zone_keeps_the_time_of_day(app, visitor, schedule):
    Schedules(app).save("a", "job", schedule, args=["Müller"], timezone="Europe/Paris")
    assert visitor.open("/entry/edit", name="a").fields["args"] == '["Müller"]'
    assert "09:00:00 JST" in visitor.press("Save", timezone="Asia/Tokyo").text.partition("Next runs")[2]


def test_a_time_that_the_clocks_repeat_survives_an_edit(app, visitor):
    Schedules(app).save("a", "job", "2036-10-26T02:30+01:00", timezone="Europe/Paris")
    visitor.open("/entry/edit", name="a")
    assert "02:30:00 CET" in visitor.press("Save").text


def test_removing_says_what_goes_on_if_the_code_has_an_entry_of_that_name(app, visitor):
    Schedules(app).save("both", "job", "1h")
    app.conf.beat_schedule = {name: {"task": "job", "schedule": 60} for name in ("both", "coded")}
    assert "The store has an entry of this name too" in visitor.open("/entry", name="both").text
    assert "No further slot" not in visitor.follow("Remove…").text
    assert "goes on running" in visitor.page.text
    assert [visitor.open("/entry/remove", name=name).buttons for name in ("coded", "absent")] == [{}, {}]
