"""Subclasses of the scheduler see and change what they would under stock beat."""

import re
from datetime import timedelta

import pytest
from celery import beat
from celery.schedules import crontab, schedule

from celery_dblock.beat import Scheduler
from celery_dblock.util.units import DAY, HOUR, MINUTE, SECOND, to_datetime
from tests.support.project import ROOT
from tests.support.replicas import MIDNIGHT, Replicas

pytestmark = pytest.mark.oldest


@pytest.fixture
def replicas(app, monkeypatch):
    with Replicas(app, monkeypatch) as replicas:
        yield replicas


def test_each_slot_passes_through_the_overridable_methods_in_celerys_order(replicas):
    calls = []

    def noting(name):
        def method(self, *args, **kwargs):
            calls.append(name)
            return getattr(Scheduler, name)(self, *args, **kwargs)

        return method

    names = ["reserve", "apply_entry", "apply_async", "send_task", "sync"]
    replicas.app.conf.beat_sync_every = 1
    scheduler = replicas.start(10, type("Noting", (Scheduler,), {name: noting(name) for name in names}))
    replicas.run(25)
    assert calls == names * 2
    assert scheduler.schedule["entry"].total_run_count == 2


def test_what_a_hook_writes_into_an_entry_reaches_only_its_own_slot(replicas):
    class Stamping(Scheduler):
        def apply_entry(self, entry, producer=None):
            entry.options["headers"].setdefault("number", len(replicas.sent))
            self.apply_async(entry, producer=producer)

    scheduler = replicas.start(10, Stamping, options={"headers": {"team": "a"}})
    replicas.run(25)
    assert [(each.headers["number"], each.headers["team"]) for each in replicas.sent] == [(0, "a"), (1, "a")]
    assert len({each.headers["id"] for each in replicas.sent}) == 2
    assert scheduler.schedule["entry"].options == {"headers": {"team": "a"}}


def test_several_calls_for_one_slot_have_an_id_each(replicas):
    class ForEachTenant(Scheduler):
        def apply_entry(self, entry, producer=None):
            for tenant in "abc":
                entry.args = [tenant]
                super().apply_entry(entry, producer=producer)

    replicas.start(10, ForEachTenant)
    replicas.run(25)
    assert len({each.headers["id"] for each in replicas.sent}) == 6


@pytest.mark.parametrize("method", ["apply_entry", "apply_async", "send_task"])
@pytest.mark.parametrize(("error", "slots", "missed"), [(OSError, [10, 20], 0), (TypeError, [20], 1)])
def test_a_failed_publish_is_retried_and_an_unsendable_one_reported(method, error, slots, missed, replicas, heard):
    errors, skipped = [error()], heard("slot_missed")

    def fail_once(self, *args, **kwargs):
        if errors:
            raise errors.pop()
        return getattr(Scheduler, method)(self, *args, **kwargs)

    replicas.start(10, type("Failing", (Scheduler,), {method: fail_once}))
    replicas.run(25)
    assert (errors, replicas.slots) == ([], slots)
    assert [each["reason"] for each in skipped] == ["unsendable"] * missed


def test_a_failed_publish_is_retried_even_if_a_subclass_swallows_the_error(replicas):
    errors = [OSError()]

    class Quiet(Scheduler):
        def apply_async(self, *args, **kwargs):
            try:
                return super().apply_async(*args, **kwargs)
            except beat.SchedulingError:
                return None

        def send_task(self, *args, **kwargs):
            if errors:
                raise errors.pop()
            return super().send_task(*args, **kwargs)

    replicas.start(10, Quiet)
    replicas.run(15)
    assert (errors, replicas.slots) == ([], [10])


def test_a_slot_that_a_subclass_passes_over_is_neither_retried_nor_announced(replicas, heard):
    offered, announced = [], heard("slot_sent")

    class Paused(Scheduler):
        def apply_entry(self, entry, producer=None):
            offered.append(entry.name)

    replicas.start(10, Paused)
    replicas.run(19)
    assert (offered, replicas.sent, announced) == (["entry"], [], [])


@pytest.mark.parametrize("owner", ["scheduler", "entry"])
def test_an_overridden_is_due_decides(owner, replicas):
    def unless_paused(answer):
        return (False, 1) if 15 * SECOND < replicas.elapsed < 33 * SECOND else answer

    class Pausing(Scheduler):
        def is_due(self, entry):
            return unless_paused(super().is_due(entry))

    class WithPausingEntries(Scheduler):
        class Entry(beat.ScheduleEntry):
            def is_due(self):
                return unless_paused(super().is_due())

    for _ in range(2):
        replicas.start(
            schedule(10, nowfun=replicas.host_clock()), Pausing if owner == "scheduler" else WithPausingEntries
        )
    replicas.run(50)
    assert replicas.times == [10, 33, 43]


def test_slots_go_through_the_schedulers_connection_and_producer_class(replicas):
    used = []

    class Producer(replicas.app.amqp.Producer):
        def publish(self, *args, **kwargs):
            used.append(self.connection.hostname)
            return super().publish(*args, **kwargs)

    class Elsewhere(Scheduler):
        connection = property(lambda self: self.app.connection_for_write("memory://elsewhere"))

    replicas.start(10, lambda app: Elsewhere(app, Producer=Producer))
    replicas.run(15)
    assert used == ["elsewhere"]


def test_the_examples_in_the_docs_run(replicas, tmp_path, monkeypatch, capsys):
    defined = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/beat.md").read_text(), re.DOTALL):
        exec(example, defined)
    monkeypatch.chdir(tmp_path)
    replicas.start(defined["WhenFilesArrive"](nowfun=replicas.host_clock()), defined["Audited"])
    (tmp_path / "inbox").mkdir()
    (tmp_path / "inbox/file").touch()
    replicas.run(15)
    assert replicas.times == [10]
    assert capsys.readouterr().out.startswith("sending entry 20")


def test_an_entry_that_is_updated_in_place_follows_its_new_schedule(replicas):
    scheduler = replicas.start(10)
    replicas.run(15)
    scheduler.merge_inplace({"entry": {"task": "job", "schedule": 3}})
    replicas.run(9)
    assert replicas.slots[-2:] == [19, 22]


@pytest.mark.parametrize(
    ("every", "ago", "slots"),
    [
        (60, 50 * SECOND, [10, 70]),
        (60, -20 * SECOND, [80]),
        (3600, HOUR + 59 * MINUTE, [0]),
        (schedule(timedelta(days=1), relative=True), 3 * DAY, [0]),
        (crontab(0, 23), 2 * HOUR, [-3600]),
        (crontab(0, 23), 30 * MINUTE, []),
        (crontab(), 2000 * 365 * DAY, [0, 60]),
    ],
)
def test_last_run_at_counts_when_the_store_first_sees_an_entry(every, ago, slots, replicas):
    fields = {"last_run_at": to_datetime(MIDNIGHT - ago), "options": {"dblock_catchup": "all"}}
    for _ in range(2):
        replicas.start(every, **fields)
        replicas.run(45)
    assert replicas.slots == slots


def test_last_run_at_counts_for_an_entry_that_code_adds(replicas):
    scheduler = replicas.start(3600)
    scheduler.add(name="added", task="job", schedule=3600, last_run_at=to_datetime(MIDNIGHT - DAY))
    replicas.run(5)
    assert [each.headers["dblock_entry"] for each in replicas.sent] == ["added"]


def test_a_last_run_at_that_is_no_time_is_reported(replicas, caplog):
    replicas.start(10, last_run_at="yesterday")
    assert "Entry entry is not scheduled: last_run_at is not valid" in caplog.text
