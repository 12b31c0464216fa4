"""History on every store, with several writers, and when it cannot be written."""

import logging
import re
import uuid

import pytest

from celery_dblock import Locks, SingletonTask
from celery_dblock.history import recorder
from celery_dblock.history.model import Category
from celery_dblock.stores.connect import store_for
from celery_dblock.util import jitter
from tests.contract.test_drivers import RIGHTS, url_with_rights
from tests.support.commands import failure
from tests.support.processes import wait_for
from tests.support.racing import app_on, as_task, race
from tests.support.servers import REAL_STORES, Redis
from tests.support.visitor import Visitor


def drop(app, *ids, key="job"):
    for task_id in ids:
        recorder.note(store_for(app), "dropped", key=key, task_id=str(task_id), reason="held", holder="first")


def counted(app, key="job"):
    return sum(line.count for line in Locks(app).history(key))


def wait_until_written(app):
    def is_written():
        recorder.flush(store_for(app))
        mine = recorder._recorders[store_for(app)]
        return not (mine._collecting or mine._unwritten or mine._writing.locked())

    wait_for(is_written, "history to be written")


@pytest.mark.oldest
@pytest.mark.parametrize("kind", REAL_STORES)
def test_ten_thousand_drops_from_four_processes_are_a_handful_of_lines_that_add_up(kind, servers):
    app = app_on(servers.url(kind), dblock_timeout=60)
    assert counted(app) == 0

    def storm(number, barrier):
        for batch in range(10):
            drop(app, *(f"{number}-{batch}-{each}" for each in range(250)))
            barrier.wait()
            wait_until_written(app)
            barrier.wait()

    race(4, storm)
    lines = Locks(app).history("job")
    assert (sum(line.count for line in lines), {line.holder for line in lines}) == (10_000, {"first"})
    assert len(lines) <= 8
    assert [line.reason for number in range(4) for line in Locks(app).history(task_id=f"{number}-0-9")] == ["held"] * 4


@pytest.mark.parametrize("kind", REAL_STORES)
def test_any_text_is_found_again_and_the_oldest_lines_make_room(kind, make_app, monkeypatch):
    monkeypatch.setattr(jitter, "chance", lambda _: True)
    monkeypatch.setattr(Category.TROUBLE, "for_one", 3)
    app, text = make_app(kind, dblock_timeout=60), "é'\"%s\\ \0*\ud800\n"
    for number in range(150):
        recorder.note(store_for(app), "lost", key=text, task_id=f"{text}{number}")
    recorder.note(store_for(app), "missed", entry=text, slot=1, reason="late")
    wait_until_written(app)
    assert [line.task_id for line in Locks(app).history(text)] == [f"{text}{number}" for number in (149, 148, 147)]
    assert [line.reason for line in Locks(app).history(entry=text)] == ["late"]
    assert [len(Locks(app).history(task_id=f"{text}{number}")) for number in (146, 147)] == [0, 1]


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
def test_a_write_whose_reply_is_lost_counts_nothing_twice(kind, proxy, make_app):
    link = proxy(kind)
    app = make_app(link.url, dblock_timeout=60)
    assert counted(app) == 0
    for total in (2, 12, 22):
        link.lose_reply_to = rb"dropped"
        drop(app, *range(total - min(total, 10), total))
        wait_until_written(app)
        assert (link.lose_reply_to, counted(app)) == (None, total)


def test_what_happens_in_an_outage_is_written_after_it_and_history_declares_no_outage(proxy, make_app, heard, caplog):
    link, failures = proxy("redis"), heard("store_failed")
    app, elsewhere = make_app(link.url, dblock_timeout=60), make_app(link.url, dblock_timeout=60)
    link.break_link()
    drop(app, "a", "b")
    wait_for(lambda: "Cannot write history" in caplog.text)
    link.mend()
    wait_for(lambda: counted(elsewhere) == 2)
    assert failures == []


def test_a_history_that_cannot_be_written_changes_no_outcome_and_is_logged_once(cleanup, make_app, caplog):
    caplog.set_level(logging.INFO, "celery_dblock")
    app = make_app(url_with_rights([cleanup.enter_context(Redis())], RIGHTS), dblock_timeout=60)
    task = as_task(app, lambda: "ran", name="job", base=SingletonTask, lock_interval="1h")
    assert task.apply().state == "SUCCESS"
    for _ in range(3):
        assert task.apply().state == "REVOKED"
        wait_until_written(app)
    [logged] = [record for record in caplog.records if vars(record).get("action") == "history_failed"]
    assert re.search("grant its user ZADD.*, or set dblock_history = False", logged.message)
    assert "grant its user ZADD" in failure(app, "history")
    visitor = Visitor(app)
    pages = ["/", "/locks", "/lock?key=job", "/schedules", "/history"]
    assert [visitor.open(address).status for address in pages] == [200, 200, 200, 200, 400]


def test_history_takes_only_a_small_share_of_a_small_redis(cleanup, make_app):
    server = cleanup.enter_context(Redis("--maxmemory", "4mb", "--maxmemory-policy", "noeviction"))
    app = make_app(server.new_url(), dblock_timeout=60)
    for batch in range(20):
        for number in range(500):
            drop(app, uuid.uuid4(), key=f"job:{batch}:{number}")
        wait_until_written(app)
    newest, *older = Locks(app).history(limit=10_000)
    assert (newest.key, 50 < len(older) < 200) == ("job:19:499", True)
