"""What history records, how it merges storms, and how it is searched."""

import itertools
from datetime import timedelta

import pytest

from celery_dblock import (
    ConfigurationError,
    LockBusy,
    Locks,
    Schedules,
    SingletonTask,
    StoreUnavailable,
    ThrottledTask,
    lock,
)
from celery_dblock.control.slots import latest_fates
from celery_dblock.history import batch, recorder
from celery_dblock.history.layout import Layout
from celery_dblock.history.model import Category, Event
from celery_dblock.stores.connect import store_for
from celery_dblock.util import jitter
from celery_dblock.util.units import DAY, HOUR, to_datetime
from tests.support.commands import failure, run, run_json
from tests.support.racing import as_task
from tests.support.replicas import MIDNIGHT, Replicas
from tests.support.waiting import park

FIELDS = ["time", "action", "key", "task_id", "reason", "holder", "count"]


def drop(app, count=1, key="job", first=0, **fields):
    for number in range(first, first + count):
        recorder.note(store_for(app), "dropped", key=key, task_id=f"id{number}", **{"reason": "held", **fields})


def stored(app, name):
    collections = store_for(app).collections
    return collections.count(collections.named(name, store_for(app).settings.history).starting_with(""))


def test_one_command_says_who_was_in_the_way_of_a_call_that_was_dropped_yesterday(app, dblock):
    task = as_task(app, lambda secret: None, name="job", base=SingletonTask, lock_interval="1h")
    first, second = task.apply(["hunter2"]), task.apply(["hunter2"])
    dblock.advance("1d")
    [line] = run_json(app, "history", "--task-id", f" {second.id.upper()} ")
    assert list(line) == FIELDS
    assert list(line.values())[1:] == ["dropped", task.lock_status("hunter2").key, second.id, "interval", first.id, 1]
    table = run(app, "history", "--task-id", second.id, "--since", "2 Days").stdout
    assert first.id in table and "the interval has not passed" in table and "hunter2" not in table
    assert run_json(app, "history", "--since", "23h") == []


def test_one_command_says_what_became_of_the_slots_that_were_missed_yesterday(app, monkeypatch):
    with Replicas(app, monkeypatch) as replicas:
        replicas.kill(replicas.start(timedelta(hours=1)))
        replicas.run(3.5 * 3600)
        replicas.kill(replicas.add())
        replicas.elapsed += DAY
        sent, missed = Locks(app).history(entry="entry")
        assert "no beat sent it before a later slot was due" in run(app, "history", "--entry", "entry").stdout
    assert (missed.action, missed.reason, missed.count) == ("missed", "catchup", 2)
    assert (sent.action, sent.task_id) == ("sent", replicas.sent[0].headers["id"])
    assert sent.slot - missed.slot == timedelta(hours=1)
    assert missed.slot - to_datetime(MIDNIGHT + 2 * HOUR) < timedelta(seconds=1)


def test_a_storm_is_a_handful_of_lines_whose_counts_add_up(app, dblock):
    for number in range(100):
        drop(app, 100 if number else 3, first=100 * number, holder=f"holder{number}")
        recorder.flush()
        dblock.advance("10s")
    drop(app, 97, first=3)
    lines = Locks(app).history("job")
    assert sum(line.count for line in lines) == 10_000
    assert [line.task_id for line in lines] == [None, None, "id2", "id1", "id0"]
    assert lines[1].until - lines[1].time == timedelta(minutes=10)
    [early] = Locks(app).history(task_id="id555")
    assert (early.action, early.holder, early.count) == ("dropped", "holder5", 1)
    assert stored(app, "history") <= 5 + 2 * batch.FOUND_IN_A_STORM


def test_a_storm_hides_no_other_key_reason_or_slot(app, dblock):
    drop(app, 50)
    drop(app, key="other")
    drop(app, reason="rate")
    for slot in range(1, 8):
        drop(app, entry="nightly", slot=slot * HOUR)
    found = [(line.key, line.reason, line.count, line.entry) for line in Locks(app).history()]
    singles = [("job", "held", 1, "nightly")] * 7 + [("job", "rate", 1, None), ("other", "held", 1, None)]
    assert found == [*singles, ("job", "held", 50, None)]


def test_a_storm_that_lasted_into_the_time_of_a_search_is_found(app, dblock):
    for _ in range(2):
        drop(app, 10)
        recorder.flush()
        dblock.advance("5m")
    assert [[line.count for line in Locks(app).history(since=since)] for since in ("6m", "4m")] == [[20], []]


def test_a_process_keeps_only_so_many_events_but_goes_on_counting_a_storm(app, dblock, monkeypatch):
    monkeypatch.setattr(batch, "MOST_EVENTS", 20)
    drop(app, 10)
    for number in range(50):
        drop(app, key=f"key{number}")
    drop(app, 90)
    recorder.note(store_for(app), "lost", key="job", count=7)
    assert [line.count for line in Locks(app).history()] == [7, *[1] * 10, 100]


def test_it_is_bounded_for_a_key_and_in_all_and_a_flood_pushes_out_no_other_kind(app, dblock, monkeypatch):
    monkeypatch.setattr(jitter, "chance", lambda _: True)
    monkeypatch.setattr(Category.TROUBLE, "for_one", 30)
    monkeypatch.setattr(Category.TROUBLE, "in_all", 250)
    drop(app, key="busy")
    for number in range(400):
        recorder.note(store_for(app), "lost", key="busy", task_id=str(number))
    assert [line.task_id for line in Locks(app).history("busy")] == [*map(str, range(399, 369, -1)), "id0"]
    for number in range(400):
        recorder.note(store_for(app), "lost", key=f"key{number}", task_id=str(number))
    assert [line.key for line in Locks(app).history(limit=999)] == [*(f"key{n}" for n in range(399, 149, -1)), "busy"]
    assert (stored(app, "history"), stored(app, "history-index")) == (251, 502)


def test_old_lines_are_hidden_at_once_and_removed_by_the_next_writer(make_app, dblock, monkeypatch):
    monkeypatch.setattr(recorder, "_EXPIRE_EVERY", 0)
    app = make_app(dblock_history=" 2 Hours ")
    for key in ("old", "newer"):
        drop(app, key=key)
        recorder.flush()
        dblock.advance("61m")
    assert [line.key for line in Locks(app).history()] == ["newer"]
    drop(app, key="newest")
    recorder.flush()
    assert (stored(app, "history"), stored(app, "history-index")) == (2, 4)


def test_a_name_covers_its_keys_and_no_others(app, dblock):
    for key in ["plan", "plan:a", 'plan:"é"', "planet", "other:plan", "pl%"]:
        drop(app, key=key)
    assert [line.key for line in Locks(app).history("plan:*")] == ['plan:"é"', "plan:a", "plan"]
    assert [line.key for line in Locks(app).history("plan:*", limit=1)] == ['plan:"é"']
    assert [line.key for line in Locks(app).history("pl%")] == ["pl%"]


def test_a_lost_lease_and_a_back_off_are_recorded(app, dblock):
    with lock("taken", app=app) as lease:
        run(app, "release", "taken", "--yes")
        dblock.advance("1m")
        assert lease.lost
    task = as_task(app, lambda self: self.back_off("1m"), name="job", base=ThrottledTask, lock_rate="9/s", bind=True)
    with pytest.raises(LockBusy):
        task()
    found = [(line.action, line.key, line.reason) for line in Locks(app).history()]
    released = ("released", "taken", "from the command line")
    assert found == [("backed_off", "job", "paused"), ("lost", "taken", None), released]


def test_an_operators_actions_are_recorded_unless_they_change_nothing(app, dblock):
    locks, schedules = Locks(app), Schedules(app)
    park(app, "a", 2)
    locks.pause("a", "90s")
    locks.override("a", rate="5/m")
    for _ in range(2):
        for act in (locks.resume, locks.clear_override, locks.purge, locks.requeue):
            act("a")
        schedules.save("e", "job", "1h")
    for act in (schedules.pause, schedules.resume, schedules.resume, schedules.delete, schedules.delete):
        act("e")
    assert [(line.action, line.reason, line.count) for line in reversed(locks.history())] == [
        ("paused", "for 1m30s", 1),
        ("overridden", "rate 5/60s", 1),
        *[(action, None, 1) for action in ("resumed", "override_cleared")],
        *[("revoked", "purged", 1)] * 2,
        ("purged", None, 2),
        *[(action, None, 1) for action in ("saved", "paused", "resumed", "removed")],
    ]


@pytest.mark.parametrize("off", [False, " FALSE ", 0])
def test_with_history_off_nothing_is_written_and_the_command_says_so(make_app, off):
    app = make_app(dblock_history=off)
    drop(app)
    recorder.flush()
    assert (Locks(app).history(), stored(app, "history")) == ([], 0)
    assert "dblock_history is False" in run(app, "history").stderr


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"since": "last night"}, "give how long ago"),
        ({"since": "20300131"}, "could be seconds or a time"),
        ({"since": "2030-02-30"}, "no such date"),
        ({"since": -5}, "above zero"),
        ({"limit": 0}, "whole number from 1"),
        ({"task_id": 7}, "give it as text"),
        ({"key": ""}, "is not valid"),
    ],
)
def test_a_bad_search_names_its_cause(app, given, problem):
    with pytest.raises(ConfigurationError, match=problem):
        Locks(app).history(**given)


def test_a_bad_setting_names_its_cause(make_app):
    assert "or False for no history" in failure(make_app(dblock_history="for ever"), "history")


def test_a_damaged_line_and_one_of_a_later_release_do_not_stop_a_search(app, dblock):
    drop(app, 2)
    recorder.flush()
    collections = store_for(app).collections
    later, damaged = collections.each(collections.named("history", 3 * DAY).starting_with(""))
    collections.replace(damaged, damaged._replace(body="{"))
    collections.replace(later, later._replace(body=later.body.replace("held", "new")[:-1] + ',"more"]'))
    assert [(line.task_id, line.reason) for line in Locks(app).history()] == [("id1", "new")]
    assert "new" in run(app, "history").stdout


def test_a_storm_whose_reply_is_lost_is_not_counted_twice_although_others_add_to_it_meanwhile(app, dblock, monkeypatch):
    layout = Layout(store_for(app).collections, DAY)
    real_replace, serials = layout.collections.replace, itertools.count()

    def batch_of(writer):
        made = batch.Batch()
        for _ in range(5):
            serial = f"{next(serials):06x}{writer:06x}"
            made.add(Event(Category.REFUSED, store_for(app).read("")[1], serial, "dropped", "job", reason="held"))
        return made

    def lose_the_reply(*items):
        real_replace(*items)
        raise StoreUnavailable("no answer")

    batch_of(0).write(layout)
    with monkeypatch.context() as patch, pytest.raises(StoreUnavailable):
        patch.setattr(layout.collections, "replace", lose_the_reply)
        (doubted := batch_of(1)).write(layout)
    for number in range(200):
        batch_of(2 + number % 50).write(layout)
    before = Locks(app).history()
    doubted.write(layout)
    assert [line.count for line in (*before, *Locks(app).history())] == [5 * 202] * 2


def test_a_backfill_does_not_hide_the_latest_slots(app, dblock):
    now = store_for(app).read("")[1]
    for action, hours in [("failed", range(5, 0, -1)), ("succeeded", range(200, 100, -1))]:
        for ago in hours:
            recorder.note(store_for(app), action, entry="e", slot=now - ago * HOUR)
    assert [line.action for line in latest_fates(app, "e", 6)] == ["succeeded", *["failed"] * 5]
