"""Stored entries on each kind of store."""

import re
from datetime import datetime, timezone

import pytest

from celery_dblock import ConfigurationError, Schedules
from celery_dblock.beat import Scheduler
from celery_dblock.stores.connect import store_for
from tests.contract.test_collections import settings, url
from tests.contract.test_drivers import RIGHTS, url_with_rights
from tests.support.commands import run, run_json
from tests.support.processes import wait_for
from tests.support.racing import app_on, race
from tests.support.servers import Redis

__all__ = ["settings", "url"]

pytestmark = pytest.mark.oldest


def stored(app, name):
    collections = store_for(app).collections
    return list(collections.each(collections.named(name).starting_with("", 100)))


def test_names_are_exact_and_stay_text(url, settings, make_app):
    schedules = Schedules(app := make_app(url, result_expires=None, **settings))
    names = ["a", "A", "a ", "á", "a*", "a%", "a%20", "a b", "{a}", "a\n'\"; --", "😀" * 50]
    for name in names:
        schedules.save(name, "job", "@yearly", args=[name, "x" * 60_000])
    assert sorted(entry.name for entry in schedules.list()) == sorted(names)
    assert [sorted(entry.name for entry in schedules.list(prefix)) for prefix in ("a%", "a*")] == [
        ["a%", "a%20"],
        ["a*"],
    ]
    schedules.pause("a")
    assert [name for name in names if schedules.get(name).paused] == ["a"]
    assert (schedules.get("x" * 2000), schedules.delete("x" * 2000), list(schedules.list("x" * 2000))) == (
        None,
        False,
        [],
    )
    assert all(map(schedules.delete, names))
    assert stored(app, "entries") + stored(app, "reminders") == []


def test_a_beat_sends_an_entry_once_and_removes_it_after_its_one_run(url, settings, make_app, cleanup, heard):
    app, sent = make_app(url, result_expires=None, **settings), heard("slot_sent")
    Schedules(app).save("once", "job", datetime.now(timezone.utc))
    cleanup.callback((scheduler := Scheduler(app)).close)
    wait_for(lambda: scheduler.tick() >= 0 and not stored(app, "reminders"))
    assert ([each["entry"] for each in sent], stored(app, "entries"), stored(app, "ended-entries")) == (
        ["once"],
        [],
        [],
    )
    # A beat gives its sign of life only a second, and tries again later.
    assert len(wait_for(lambda: scheduler.tick() >= 0 and run_json(app, "health")["beats"])) == 1


@pytest.mark.parametrize("kind", ["redis", "mysql", "postgresql", "sqlite"])
def test_saves_that_race_leave_one_entry_with_its_reminder(kind, servers, make_app):
    url = servers.url(kind)

    def work(number, barrier):
        schedules = Schedules(app_on(url, dblock_timeout=60))
        for turn in range(15):
            schedules.save("entry", "job", f"{number} {turn} 1 1 *")

    race(4, work)
    app = make_app(url)
    [entry], [reminder] = stored(app, "entries"), stored(app, "reminders")
    assert reminder.position.split()[1] in entry.body


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
@pytest.mark.parametrize("write", range(3))
def test_a_save_whose_reply_is_lost_still_works(kind, write, proxy, make_app):
    link = proxy(kind)
    schedules = Schedules(app := make_app(link.url, dblock_timeout=60))
    if write:
        schedules.save("entry", "job", "@yearly")
    link.lose_reply_to = re.compile([rb"marker", rb"marker", rb"reminders"][write])
    schedules.save("entry", "job", "0 0 2 1 *", args=["marker"])
    [entry], [reminder] = stored(app, "entries"), stored(app, "reminders")
    assert (link.lose_reply_to, "marker" in entry.body, reminder.position.split()[1] in entry.body) == (
        None,
        True,
        True,
    )


def test_with_the_rights_of_the_first_release_a_beat_and_its_pauses_work_and_a_save_says_what_to_grant(
    cleanup, make_app, heard, caplog
):
    entries = {"entry": {"task": "job", "schedule": 0.1}}
    app = make_app(url_with_rights([cleanup.enter_context(Redis())], RIGHTS), beat_schedule=entries, dblock_timeout=60)
    sent, missed = heard("slot_sent"), heard("slot_missed")
    cleanup.callback((scheduler := Scheduler(app)).close)
    wait_for(lambda: scheduler.tick() >= 0 and sent)
    Schedules(app).pause("entry")
    wait_for(lambda: scheduler.tick() >= 0 and any(each["reason"] == "paused" for each in missed))
    assert ("entry" in run(app, "schedule").stdout, "grant" in caplog.text) == (True, False)
    with pytest.raises(ConfigurationError, match="grant its user ZADD"):
        Schedules(app).save("other", "job", "1h")
    assert "grant its user ZADD" in run(app, "health").stdout
