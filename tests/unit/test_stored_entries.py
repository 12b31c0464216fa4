"""Stored entries and pauses under real schedulers, on clocks that the test moves."""

import contextlib
import itertools
import logging
from datetime import datetime, timedelta

import pytest
from celery.schedules import BaseSchedule, crontab

from celery_dblock import ConfigurationError, Schedules, StoreUnavailable
from celery_dblock.beat import Scheduler, ledger
from celery_dblock.beat.sender import Sender
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.rules import as_rule
from celery_dblock.util.units import DAY, HOUR, SECOND, to_datetime, to_moment
from tests.support.commands import run, run_json
from tests.support.replicas import MIDNIGHT, Replicas

ALL = {"dblock_catchup": "all"}
OPERATIONS = ("read", "swap", "add_items", "replace_item", "remove_items", "read_items")


class Killed(BaseException):
    pass


@pytest.fixture
def beats(app, monkeypatch):
    with Replicas(app, monkeypatch) as replicas:
        yield replicas


@pytest.fixture
def schedules(app, beats):
    return Schedules(app)


@pytest.fixture
def at_step(app, monkeypatch):
    """Has something happen just before the store's next operation but so many. Returns a list that says if it has."""
    backend, plans = store_for(app).backend, []

    def watched(operation):
        def step(*arguments):
            if plans and not backend._mutex.locked() and next(plans[0][0]) == 0:
                _, action, happened = plans.pop()
                happened.append(True)
                action()
            return operation(*arguments)

        return step

    for name in OPERATIONS:
        monkeypatch.setattr(backend, name, watched(getattr(backend, name)))

    def plan(steps, action):
        plans[:] = [(itertools.count(steps, -1), action, happened := [])]
        return happened

    return plan


def at(seconds):
    return to_datetime(MIDNIGHT) + timedelta(seconds=seconds)


def die():
    raise Killed


def left_for_ever(app):
    """What the store will still have in three days. A beat's own sighting expires."""
    backend = store_for(app).backend
    records = [key for key, record in backend._records.items() if record.expires > backend.now() + 3 * DAY]
    return records + [name for name, _ in backend._items if not name.startswith(":beats")]


def test_three_replicas_send_each_slot_once_and_follow_a_save_a_change_a_pause_and_a_delete(beats, schedules):
    for _ in range(3):
        beats.add()
    schedules.save("entry", "job", "2s", args=["first"])
    beats.run(5)
    schedules.save("entry", "job", 2, args=["second"])
    beats.run(2)
    schedules.save("entry", "job", 3, args=["second"])
    beats.run(6)
    schedules.pause("entry")
    beats.run(6)
    assert (schedules.resume("entry"), schedules.resume("entry")) == (True, False)
    beats.run(3)
    assert (schedules.delete("entry"), schedules.delete("entry")) == (True, False)
    beats.run(6)
    assert beats.slots == beats.times == [2, 4, 6, 9, 12, 21]
    assert [message.args for message in beats.sent] == [["first"]] * 2 + [["second"]] * 4
    assert left_for_ever(beats.app) == []


def test_saving_the_same_again_writes_nothing_and_moves_no_slot(app, beats, schedules):
    beats.add()
    for spelling in ("10s", 10, timedelta(seconds=10), "PT10S"):
        schedules.save("entry", "job", spelling, kwargs={"a": 1, "b": 2})
        before = list(store_for(app).backend._items)
        schedules.save("entry", "job", spelling, kwargs={"b": 2, "a": 1})
        assert store_for(app).backend._items == before
        beats.run(6)
    assert beats.slots == [10, 20]


def test_a_new_schedule_has_no_slots_from_before_it_was_saved(beats, schedules):
    beats.add()
    schedules.save("entry", "job", "@yearly", options=ALL)
    beats.run(630)
    schedules.save("entry", "job", "* * * * *", options=ALL)
    beats.run(100)
    assert beats.slots == [660, 720]


def test_slots_that_were_due_before_a_change_are_still_sent(beats, schedules):
    schedules.save("entry", "job", "* * * * *", options=ALL)
    beats.run(150)
    schedules.save("entry", "job", "*/5 * * * *", options=ALL)
    beats.run(200)
    schedules.save("entry", "job", "100s", options=ALL)
    beats.add()
    beats.run(100)
    assert beats.slots == [60, 120, 300, 400]


CHANGES = {
    "arguments": ("* * * * *", [60, 120, 180, 240]),
    "schedule": ("*/2 * * * *", [60, 120, 240]),
    "kind": ("90s", [60, 150, 240]),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("steps", range(8))
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_change_at_any_step_of_a_visit_neither_doubles_nor_loses_a_slot(
    beats, schedules, at_step, change, steps, is_killed
):
    when, expected = CHANGES[change]
    schedules.save("entry", "job", "* * * * *", options=ALL)
    beats.run(60.5)

    def edit():
        schedules.save("entry", "job", when, args=[1], options=ALL)
        if is_killed:
            die()

    beats.app.conf.beat_schedule = {}
    first = Scheduler(beats.app)
    beats.callback(first.close)
    first._running = first._start()
    first._running.liveness.note_tick()
    happened = at_step(steps, edit)
    with contextlib.suppress(Killed):
        first.tick()
    assert happened
    beats.add()
    beats.run(200)
    assert slots_that_run(beats) == expected


def slots_that_run(beats):
    """After a takeover a slot has two messages, and a worker asks the ledger which of them runs."""

    def runs(message):
        slot = to_moment(datetime.fromisoformat(message.headers["dblock_slot"]))
        rule = as_rule(ledger.Ledger, ledger.accept_message, slot, message.headers["dblock_token"])
        return store_for(beats.app).update("beat:entry", rule)[0]

    return [slot for message, slot in zip(beats.sent, beats.slots, strict=True) if runs(message)]


@pytest.mark.parametrize("steps", range(5))
@pytest.mark.parametrize("stall", [0, 3, 90])
@pytest.mark.parametrize("is_killed", [False, True])
def test_a_save_that_stalls_or_dies_at_any_step_leaves_the_old_schedule_or_the_new(
    beats, schedules, at_step, steps, stall, is_killed
):
    beats.add()
    schedules.save("entry", "job", "100s")
    happened = at_step(steps, lambda: (beats.run(stall), is_killed and die()))
    with contextlib.suppress(Killed):
        schedules.save("entry", "job", "2s")
    is_changed = schedules.get("entry").schedule == "2s"
    beats.run(110.5 - stall)
    assert (bool(happened), is_changed or is_killed) == (True, True)
    assert beats.slots[-3:] == ([106, 108, 110] if is_changed else [100])
    assert len(set(beats.slots)) == len(beats.slots)
    schedules.delete("entry")
    beats.run(100)
    assert left_for_ever(beats.app) == []


@pytest.mark.parametrize("steps", range(5))
def test_of_two_saves_at_once_one_wins_whole(beats, schedules, at_step, steps):
    beats.add()
    schedules.save("entry", "job", "100s")
    at_step(steps, lambda: schedules.save("entry", "job", "7s", args=[7]))
    schedules.save("entry", "job", "5s", args=[5])
    beats.run(15.5)
    assert (beats.slots, beats.sent[0].args) in [([5, 10, 15], [5]), ([7, 14], [7])]


def test_a_replica_that_stalls_after_reading_an_entry_sends_nothing_for_later_times(beats, schedules, monkeypatch):
    schedules.save("entry", "job", "10s", options=ALL)
    beats.add()
    store, update = store_for(beats.app), store_for(beats.app).update

    def stall(*arguments):
        monkeypatch.setattr(store, "update", update)
        schedules.delete("entry")
        beats.elapsed += 60 * SECOND
        return update(*arguments)

    monkeypatch.setattr(store, "update", stall)
    beats.run(100)
    assert (beats.slots, left_for_ever(beats.app)) == ([10], [])


@pytest.mark.parametrize("seconds", [5, -5])
def test_a_time_runs_once_and_leaves_nothing_although_it_is_saved_again(beats, schedules, seconds):
    beats.add(), beats.add()
    for _ in range(3):
        schedules.save("entry", "job", at(seconds))
        beats.run(10)
        assert (beats.slots, schedules.get("entry"), left_for_ever(beats.app)) == ([seconds], None, [])


@pytest.mark.parametrize("steps", range(12))
@pytest.mark.parametrize("again", [5, 30])
def test_a_time_that_is_saved_again_during_its_run_is_not_lost(beats, schedules, at_step, steps, again):
    schedules.save("entry", "job", at(5))
    beats.add()
    beats.run(4.9)
    happened = at_step(steps, lambda: schedules.save("entry", "job", at(again), args=[1]))
    beats.run(40)
    assert happened
    assert beats.slots in [sorted({5, again}), [again]]
    assert left_for_ever(beats.app) == []


def test_a_time_that_passes_in_a_pause_is_skipped_and_goes_when_it_is_resumed(beats, schedules):
    schedules.save("entry", "job", at(5))
    beats.add()
    schedules.pause("entry")
    beats.run(10)
    assert schedules.get("entry").paused
    schedules.resume("entry")
    beats.run(3)
    assert (beats.slots, left_for_ever(beats.app)) == ([], [])


def test_an_entry_and_its_pause_outlast_years_without_a_beat(beats, schedules):
    for name in ("paused", "running"):
        schedules.save(name, "job", "@daily", args=[name])
    schedules.pause("paused")
    beats.run(3 * 365 * 86400 + 5)
    beats.add()
    beats.run(5)
    assert [message.args for message in beats.sent] == [["running"]]
    assert [entry.paused for entry in schedules.list()] == [True, False]


def test_deleting_an_entry_without_a_beat_leaves_nothing_not_even_its_pause(beats, schedules):
    for when in ("@yearly", "1h", at(500), "@daily"):
        schedules.save("entry", "job", when)
    schedules.pause("entry")
    schedules.delete("entry")
    assert left_for_ever(beats.app) == []


@pytest.mark.parametrize("source", ["config", "store", "every replica"])
@pytest.mark.parametrize("catchup", ["latest", "all"])
def test_slots_in_a_pause_are_skipped_for_any_source(beats, schedules, source, catchup, heard):
    options, missed = (
        {"dblock_catchup": catchup, "dblock_every_replica": source == "every replica"},
        heard("slot_missed"),
    )
    if source == "store":
        schedules.save("entry", "job", "* * * * *", options=options)
    beats.add() if source == "store" else beats.start(crontab(), options=options)
    beats.run(70)
    schedules.pause("entry")
    beats.run(120)
    assert (schedules.get("entry").paused, schedules.get("entry").next) == (True, None)
    schedules.resume("entry")
    beats.run(60)
    assert beats.slots == [60, 240]
    assert [(each["count"], each["reason"]) for each in missed] == [(1, "paused")] * 2


@pytest.mark.parametrize(("catchup", "expected"), [("all", [10, 20, 50, 80]), ("latest", [80])])
def test_pauses_while_no_beat_runs_skip_only_their_own_slots(beats, schedules, catchup, expected):
    schedules.save("entry", "job", 10, options={"dblock_catchup": catchup})
    for command, seconds in [(None, 25), (schedules.pause, 20), (schedules.resume, 10), (schedules.pause, 10)]:
        if command:
            command("entry")
        beats.run(seconds)
    beats.add()
    beats.run(10)
    assert beats.slots == []
    schedules.resume("entry")
    beats.run(10)
    assert beats.slots == expected


def test_a_slot_between_two_pauses_is_held_back_until_the_second_ends(beats, schedules):
    schedules.save("entry", "job", 100)
    for command, seconds in [(schedules.pause, 150), (schedules.resume, 60), (schedules.pause, 10)]:
        command("entry")
        beats.run(seconds)
    beats.add()
    beats.run(20)
    schedules.resume("entry")
    beats.run(5)
    assert (beats.slots, beats.times[0] >= 240) == ([200], True)


def test_a_paused_class_of_the_users_is_not_asked(beats, schedules):
    class Always(BaseSchedule):
        def is_due(self, last_run_at):
            return True, 10

    beats.start(Always(nowfun=beats.host_clock()))
    schedules.pause("entry")
    beats.run(60)
    schedules.resume("entry")
    beats.run(5)
    assert beats.times in ([0, 60], [0, 61])


def test_the_pause_of_an_entry_that_has_left_the_configuration_can_be_ended(beats, schedules):
    beats.app.conf.beat_schedule = {"entry": {"task": "job", "schedule": 10}}
    schedules.pause("entry")
    beats.app.conf.beat_schedule = {}
    assert schedules.resume("entry")
    with pytest.raises(ConfigurationError, match="There is no entry"):
        schedules.resume("entry")


def test_a_name_from_the_configuration_is_refused_and_wins_if_it_comes_later(beats, schedules, caplog):
    schedules.save("entry", "job", 3, args=["stored"])
    beats.start(10, args=["configured"])
    with pytest.raises(ConfigurationError, match="beat_schedule has that name"):
        schedules.save("entry", "job", 4)
    beats.run(25)
    assert [message.args for message in beats.sent] == [["configured"]] * 2
    assert "delete the stored one" in caplog.text
    assert "delete the stored one" in run_json(beats.app, "check")["problems"][0]
    schedules.pause("entry")
    assert schedules.delete("entry")
    assert [(entry.source, entry.paused) for entry in schedules.list()] == [("config", True)]
    with pytest.raises(ConfigurationError, match="remove it there"):
        schedules.delete("entry")


@pytest.mark.parametrize(
    "damage",
    [("{", "x"), ('"UTC"', '"Mars"'), ('"every"', '"lunar"'), ('"since"', '"x"'), ('"options":{}', '"options":1')],
)
def test_an_unreadable_entry_stops_no_other_and_can_be_saved_again(app, beats, schedules, damage, caplog):
    for name in ("a", "b", "c"):
        schedules.save(name, "job", 10, args=[name])
    collections = store_for(app).collections
    item = collections.first(collections.named("entries").starting_with("b "))
    collections.replace(item, item._replace(body=item.body.replace(*damage)))
    beats.add()
    beats.run(75)
    assert sorted(message.args[0] for message in beats.sent) == ["a"] * 7 + ["c"] * 7
    assert any(record.levelno == logging.ERROR and "Entry b" in record.message for record in caplog.records)
    assert {"a", "c"} <= {entry["name"] for entry in run_json(app, "schedule")}
    assert "A slot of b is overdue" in run(app, "health").stdout
    schedules.save("b", "job", 10, args=["mended"])
    beats.run(25)
    assert [message.args for message in beats.sent].count(["mended"]) == 2
    assert run(app, "health").exit_code == 0


def test_a_clock_that_was_an_hour_ahead_for_a_moment_silences_no_entry(beats, schedules):
    schedules.save("entry", "job", "* * * * *")
    beats.add()
    beats.run(70)
    beats.store_error = HOUR
    beats.run(2)
    beats.store_error = 0
    beats.run(180)
    assert beats.slots == [60, 3660, 120, 180, 240]


def test_an_idle_beat_reads_no_entry(app, beats, schedules, at_step):
    for number in range(300):
        schedules.save(f"entry {number}", "job", "@yearly")
    beats.add()
    too_many = at_step(70, lambda: None)
    beats.run(60)
    assert not too_many


def test_a_subclass_sends_stored_entries_through_its_own_methods(beats, schedules):
    seen = []

    class Audited(Scheduler):
        class Entry(Scheduler.Entry):
            label = "ours"

        def apply_entry(self, entry, producer=None):
            seen.append((entry.name, entry.label, entry.schedule.hour, str(entry.schedule.tz)))
            super().apply_entry(entry, producer=producer)

    schedules.save("entry", "job", "46 5 * * *", timezone="Asia/Kathmandu")
    beats.add(Audited)
    beats.run(70)
    assert (seen, beats.slots) == ([("entry", "ours", {5}, "Asia/Kathmandu")], [60])


def test_health_misses_a_beat_only_if_there_are_entries_and_soon_after_its_death(app, beats, schedules):
    app.conf.result_expires = 3600
    assert run(app, "health").exit_code == 0
    schedules.save("entry", "job", "@yearly")
    assert "No beat has been seen lately" in run(app, "health").stdout
    scheduler = beats.add()
    beats.run(100)
    report = run_json(app, "health")
    assert (report["healthy"], report["problems"], len(report["beats"])) == (True, [], 1)
    beats.kill(scheduler)
    beats.run(31)
    result = run(app, "health")
    assert (result.exit_code, "No beat has been seen for 3" in result.stdout) == (1, True)


@pytest.mark.parametrize("source", ["config", "store"])
@pytest.mark.parametrize("broken", ["is_ready", "send"])
def test_health_sees_an_overdue_slot_although_the_beat_is_alive(app, beats, schedules, monkeypatch, source, broken):
    if source == "store":
        schedules.save("entry", "job", "* * * * *")
    beats.add() if source == "store" else beats.start(crontab())
    with monkeypatch.context() as outage:
        outage.setattr(Sender, broken, lambda *_: None)
        beats.run(110)
        assert run(app, "health").exit_code == 0
        beats.run(20)
        [problem] = run_json(app, "health")["problems"]
        assert "A slot of entry is overdue by 1m10s" in problem
        schedules.pause("entry")
        assert run(app, "health").exit_code == 0
        schedules.resume("entry")
    beats.run(30)
    assert run(app, "health").exit_code == 0


def test_a_ledger_that_the_store_has_lost_replays_no_slot(app, beats, schedules):
    schedules.save("entry", "job", 10, options=ALL)
    beats.add()
    beats.run(35)
    store_for(app).backend._records.clear()
    beats.run(10)
    assert beats.slots == [10, 20, 30, 40]


def test_a_slot_that_could_not_be_sent_goes_with_its_entry(beats, schedules, monkeypatch):
    schedules.save("entry", "job", at(5))
    beats.add()
    with monkeypatch.context() as outage:
        outage.setattr(Sender, "send", lambda *_: None)
        beats.run(7)
        schedules.delete("entry")
    schedules.save("entry", "job", at(20))
    beats.run(20)
    assert beats.slots == [20]


@pytest.mark.parametrize("steps", range(12))
def test_a_pause_during_the_one_run_does_not_outlast_its_entry(beats, schedules, at_step, steps):
    def pause():
        with contextlib.suppress(ConfigurationError):
            schedules.pause("entry")

    schedules.save("entry", "job", at(5))
    beats.add()
    beats.run(4.9)
    at_step(steps, pause)
    beats.run(10)
    assert schedules.get("entry") or left_for_ever(beats.app) == []


@pytest.mark.parametrize("steps", range(1, 6))
def test_a_pause_does_not_remove_an_entry_that_is_deleted_and_saved_again_meanwhile(schedules, at_step, steps):
    schedules.save("entry", "job", 10)
    happened = []

    def delete():
        schedules.delete("entry")
        happened[:] = [at_step(steps - 1, lambda: schedules.save("entry", "job", 20))]

    at_step(2, delete)
    with contextlib.suppress(ConfigurationError):
        schedules.pause("entry")
    assert (schedules.get("entry") is not None) == bool(happened[0])


def test_a_time_neither_repeats_the_last_slot_nor_falls_in_the_pause_of_a_deleted_entry(beats, schedules):
    schedules.save("entry", "job", "* * * * *")
    beats.add()
    beats.run(65)
    schedules.save("entry", "job", at(60))
    beats.run(5)
    schedules.save("entry", "job", "@yearly"), schedules.pause("entry")
    beats.run(30)
    schedules.delete("entry"), schedules.save("entry", "job", at(90))
    beats.run(5)
    assert beats.slots == [60, 90]


def test_an_entry_that_was_saved_while_the_clock_was_ahead_runs_under_a_beat_that_starts_later(beats, schedules):
    beats.store_error = HOUR
    schedules.save("entry", "job", "* * * * *")
    beats.store_error = 0
    beats.add()
    beats.run(130)
    assert beats.slots == [60, 120]


def test_a_damaged_sighting_stops_no_beat(app, beats):
    collections = store_for(app).collections
    collections.add(collections.named("beats").item("other", "{"))
    beats.add()
    assert len(run_json(app, "health")["beats"]) == 1


def test_a_store_that_refuses_writes_is_not_asked_again_at_each_tick(app, beats, monkeypatch):
    tries = []

    def refuse(*_):
        tries.append(beats.elapsed)
        raise StoreUnavailable

    monkeypatch.setattr(store_for(app).collections, "add", refuse)
    beats.add()
    beats.run(19)
    assert len(tries) == 4


def test_health_calls_neither_a_time_that_was_just_saved_overdue_nor_a_hidden_entry(app, beats, schedules):
    schedules.save("entry", "job", 10)
    beats.start(10)
    beats.run(100.5)
    schedules.save("once", "job", at(-600))
    [problem] = run_json(app, "health")["problems"]
    assert "delete the stored one" in problem
