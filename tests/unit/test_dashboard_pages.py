"""What the dashboard's pages show."""

import re
from datetime import datetime, timedelta, timezone

import pytest

from celery_dblock import Limit, Locks, Schedules, SingletonTask, lock
from celery_dblock.control.history import HistoryLine
from celery_dblock.history import recorder
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import HOUR, MINUTE
from celery_dblock.web import chart, formats
from tests.support.processes import free_port
from tests.support.racing import as_task
from tests.support.visitor import Visitor
from tests.support.waiting import NOW, SECRET, park

PAGES = ["/", "/locks", "/lock?key=a", "/lock?key=a:*", "/schedules", "/entry?name=a", "/history"]
AWKWARD = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 7 * 7 }} %s %(a)s {0}",
    "../../a/b?c=d&key=e#f+g%2F",
    " spaces  at the ends ",
    "line\r\nends\tand \x1b[31m \u202e",
    "é😀 * [a] _ \\",
]


@pytest.fixture
def visitor(app, dblock):
    app.conf.result_expires = None
    return Visitor(app)


def use(app, key):
    with lock(key, app=app, interval="1h"):
        pass


def labels_of_links(page, start):
    return [label for label, address in page.links if address.startswith(start)]


@pytest.mark.parametrize("address", PAGES)
def test_an_empty_page_says_what_would_appear_there(visitor, address):
    assert re.search("appears? here", visitor.open(address).text)


def test_the_overview_has_health_backlogs_waiters_and_pauses(app, visitor):
    park(app, "long", 7, since=NOW + HOUR)
    park(app, "old", 2)
    Locks(app).pause("plan:*")
    Locks(app).override("llm", rate="5/m")
    Schedules(app).save("nightly", "job", "@daily")
    Schedules(app).pause("nightly")
    page = visitor.open("/")
    assert labels_of_links(page, "/lock?") == ["long", "old", "old", "long", "plan:*", "llm"]
    for words in ["No beat has been seen", "no worker serves them", "Parked calls 9", "The entry nightly is paused"]:
        assert words in page.text
    assert "old/q/0 2030-03-17 17:46:40 UTC" in page.text


def test_locks_are_searched_in_any_case_and_paged(app, visitor):
    keys = sorted(f"plan:Tenant{number}" for number in range(118))
    for key in [*keys[2:], "other"]:
        use(app, key)
    park(app, keys[0], 1)
    Locks(app).pause(keys[1])
    pages = [visitor.open("/locks", q=" tenant "), visitor.follow("Next page"), visitor.follow("Next page")]
    assert [labels_of_links(page, "/lock?") for page in pages] == [keys[:50], keys[50:100], keys[100:]]
    assert "Next page" not in dict(visitor.page.links)
    assert labels_of_links(visitor.follow("First page"), "/lock?") == keys[:50]
    assert "No key in use has “absent” in it" in visitor.open("/locks", q="absent").text


def test_a_locks_page_has_holders_usage_waiters_and_refusals_but_no_arguments(app, dblock, visitor):
    tokens = Limit("llm", rate="100/m", concurrency=1, cost=40)
    park(app, "llm", 12)
    with lock(tokens, app=app):
        page = visitor.open("/lock", key="llm")
    for words in ["A new call would be refused", "The lock is held", "unless it is renewed, until", "a lock() block"]:
        assert words in page.text
    for words in ["1 of 1 at once", "40 of 100 in 1m", "12 parked calls", "These are the oldest 10"]:
        assert words in page.text
    assert labels_of_links(page, "/history?task_id") == [f"llm/q/{number}" for number in range(10)]
    assert not any(SECRET in visitor.open(address.replace("=a", "=llm")).source for address in PAGES)


def test_a_locks_page_charts_its_history(app, dblock, visitor):
    task = as_task(app, lambda: None, name="job", base=SingletonTask)
    with dblock.hold(task):
        for _ in range(30):
            task.apply()
    page = visitor.open("/lock", key="job")
    assert "dropped 30 in all" in page.text
    assert [tag for tag, _ in page.tags].count("rect") == 1


def test_a_chart_spreads_a_storm_and_loses_no_count():
    now = datetime(2030, 1, 1, 12, 0, 30, tzinfo=timezone.utc)
    began = now - timedelta(minutes=30)
    storm = HistoryLine(began, "dropped", "a", None, "held", None, 1003, until=began + timedelta(minutes=9))
    drawn = chart.of_lines([HistoryLine(now, "lost", "a", None, None, None, 1), storm], now)
    assert (drawn.width, drawn.starts[-1]) == (MINUTE, now.replace(second=0))
    assert drawn.rows == {"dropped": [0] * 17 + [101] * 3 + [100] * 7 + [0] * 21, "lost": [0] * 47 + [1]}
    for age in (0, 469, 470, 471, 3 * 86400, 400 * 86400):
        line = HistoryLine(now - timedelta(seconds=age), "lost", "a", None, None, None, 1)
        drawn = chart.of_lines([line], now)
        assert drawn.starts[drawn.rows["lost"].index(1)] <= line.time


def test_schedules_have_zones_next_runs_and_a_sign_for_each_fate(app, visitor):
    coded = {"task": "job", "schedule": 60}
    app.conf.beat_schedule = {"coded": coded, "broken": coded | {"options": {"dblock_catchup": "some"}}}
    Schedules(app).save("report", "job", "0 9 * * *", timezone="Asia/Tokyo")
    fates = ["succeeded", "failed", "dropped", "missed", "sent"]
    for number, fate in enumerate(fates, 1):
        for action in {fate, "sent"} - ({"sent"} if fate == "missed" else set()):
            recorder.note(store_for(app), action, entry="report", slot=number * HOUR)
    page = visitor.open("/schedules")
    assert labels_of_links(page, "/entry?") == ["coded", "report"]
    assert re.search(r"Asia/Tokyo \S+ 09:00:00 JST .* ✓ ✕ ↓ ∅ →", page.text)
    assert "Entry broken" in page.text
    described = [each["aria-label"] for _, each in page.tags if each.get("role") == "img"]
    assert described == [f"1970-01-01 {hour}:00:00 JST: {fate}" for hour, fate in enumerate(fates, 10)]
    assert visitor.follow("report").text.count("09:00:00 JST") == 5
    assert (visitor.open("/entry", name="broken").status, visitor.open("/entry", name="absent").status) == (200, 404)


def test_entries_of_all_sources_are_searched_and_paged_together(app, visitor):
    names = [f"Report {number:02}" for number in range(60)]
    app.conf.beat_schedule = {name: {"task": "job", "schedule": 60} for name in names[::7]}
    for name in {*names, "other"} - set(app.conf.beat_schedule):
        Schedules(app).save(name, "job", "1h")
    pages = [visitor.open("/schedules", q="rEPORT"), visitor.follow("Next page"), visitor.follow("Next page")]
    assert [labels_of_links(page, "/entry?") for page in pages] == [names[:25], names[25:50], names[50:]]


def test_history_is_filtered_by_key_task_id_entry_and_time(app, dblock, visitor):
    recorder.note(store_for(app), "dropped", key="a", task_id="ab-1", reason="held", holder="ab-0")
    dblock.advance("1d")
    recorder.note(store_for(app), "missed", entry="nightly", slot=HOUR, reason="late")

    def found(**typed):
        text = visitor.open("/history", **typed).text
        return [words for words in ("the lock is held holder ab-0", "no beat sent it in time") if words in text]

    dropped, missed = found()
    assert found(key=" a ") == found(task_id=" AB-1 ") == found(until="1h") == found(key="a:*", entry=" ") == [dropped]
    assert found(entry="nightly") == found(since=" 1 Hour") == [missed]
    assert found(key="a", entry="nightly") == []
    page = visitor.open("/history", key="a", since="last week")
    assert (page.status, page.fields["key"], page.fields["since"]) == (400, "a", "last week")
    assert "give how long ago" in page.text


def test_history_is_paged_without_gaps_or_repeats(app, visitor):
    for number in range(230):
        recorder.note(store_for(app), "lost" if number % 3 else "sent", key="a", task_id=str(number))
    pages = [visitor.open("/history", key="a"), visitor.follow("Older"), visitor.follow("Older")]
    assert [int(each) for page in pages for each in labels_of_links(page, "/history?task_id")] == [*range(230)][::-1]


def test_pages_say_so_if_history_is_off(make_app):
    visitor = Visitor(make_app(dblock_history=False))
    assert all("No history is kept" in visitor.open(address).text for address in ("/history", "/lock?key=a"))


@pytest.mark.parametrize("text", [*AWKWARD, "lone \ud800"])
def test_a_key_stays_text_and_its_links_and_actions_reach_that_very_key(app, visitor, text):
    use(app, text)
    park(app, text, 1, queue=text)
    [address] = [address for _, address in visitor.open("/locks", q=text).links if address.startswith("/lock?")]
    pages = [visitor.page, visitor.open(address), visitor.follow("Pause…"), visitor.press("Pause")]
    pages += [visitor.follow("Purge…"), visitor.open("/"), visitor.open("/history", key=text, task_id=text)]
    assert [line.key for line in Locks(app).history()] == [text]
    assert_is_only_text(text, pages)


@pytest.mark.parametrize("text", AWKWARD)
def test_a_name_stays_text_and_its_links_and_actions_reach_that_very_entry(app, visitor, text):
    Schedules(app).save(text, text, "1h", args=["</textarea>", text])
    [address] = [address for _, address in visitor.open("/schedules").links if address.startswith("/entry?")]
    pages = [visitor.page, visitor.open(address), visitor.press("Pause"), visitor.follow("Edit"), visitor.open("/")]
    assert Schedules(app).get(text).paused
    assert_is_only_text(text, pages)


def assert_is_only_text(text, pages):
    shown = " ".join("".join(char if char.isprintable() else ascii(char)[1:-1] for char in text).split())
    for page in pages:
        tags = [tag for tag, _ in page.tags]
        assert (page.status, tags.count("script"), tags.count("img")) == (200, 1, 0)
        assert shown in page.text or text.encode(errors="replace").decode() in page.fields.values()
        assert "\u202e" not in page.text


@pytest.mark.parametrize("address", ["/lock", "/entry?name=", "/lock?key=%ff", "/lock?key=:*", "/history?after=zz"])
def test_a_bad_address_gets_a_message(visitor, address):
    page = visitor.open(address)
    assert page.status == 400
    assert re.search("lacks its|not valid|does not exist", page.text)


def test_an_outage_is_a_message_without_the_password_and_a_form_keeps_its_input(make_app, app):
    visitor = Visitor(make_app(f"redis://:hunter2@127.0.0.1:{free_port()}", dblock_timeout=0.2))
    pages = [visitor.open(address) for address in PAGES]
    visitor.open("/entry/new")
    # This form needs the store to be shown, so it comes from before the outage.
    token, visitor.page = visitor.page.fields["csrf_token"], Visitor(app).open("/lock/pause", key="a")
    visitor.page.fields["csrf_token"] = token
    pages.append(visitor.press("Pause", duration="7m"))
    visitor.open("/entry/new")
    pages.append(visitor.press("Save", name="a", task="job", schedule="1h"))
    assert (pages[-2].fields["duration"], pages[-1].fields["schedule"]) == ("7m", "1h")
    for page in pages:
        assert (page.status, "is unavailable" in page.text, "hunter2" in page.source) == (503, True, False)


@pytest.mark.parametrize(("seconds", "words"), [(0, "now"), (-75, "1m15s ago"), (5430, "in 1h30m"), (90100, "in 1d1h")])
def test_times_are_also_told_from_now(seconds, words, time_machine):
    time_machine.move_to(now := datetime(2030, 1, 1, tzinfo=timezone.utc), tick=False)
    assert formats.from_now(now + timedelta(seconds=seconds)) == words


@pytest.mark.parametrize("typed", ["müller", "MÜLLER 😀", "plan:Müller", 'plan:"M\\u00fc', "plan:*"])
def test_a_key_is_found_by_the_value_that_it_was_made_from(app, visitor, typed):
    with lock(Limit("plan", key="tenant", interval="1h"), app=app, arguments={"tenant": "Müller 😀"}):
        use(app, "other")
    assert len(labels_of_links(visitor.open("/locks", q=typed), "/lock?key=plan:%22M")) == 1
    assert "No key in use" not in visitor.page.text
    assert "other" not in visitor.page.text
