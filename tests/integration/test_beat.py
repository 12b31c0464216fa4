"""Real beats and real workers."""

import signal
import time
from datetime import datetime

import pytest

from celery_dblock.beat import Scheduler
from tests.support.beats import FAULTS, SKEW, assert_each_slot_runs_once, every, gaps, inject, more_runs, slots_run
from tests.support.processes import free_port, wait_for
from tests.support.project import job

PLAIN = job(base=None)
# With "all", no slot is skipped because this machine was busy, so each gap must be exactly one period.
EVERY_SECOND = every(1, dblock_catchup="all")


@pytest.mark.parametrize("kind", [pytest.param("redis", marks=pytest.mark.oldest), "mysql", "sqlite"])
def test_three_beats_double_no_slot_and_keep_firing_while_two_are_killed(kind, project):
    p = project(PLAIN + EVERY_SECOND, store=kind)
    p.worker()
    for beat in p.beats(3)[:2]:
        more_runs(p, 2)
        beat.kill()
    more_runs(p, 2)
    assert_each_slot_runs_once(p)
    assert not list(p.folder.glob("celerybeat-schedule*"))


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
def test_no_fault_between_claim_and_confirm_loses_or_doubles_a_slot(kind, project):
    p = project(PLAIN + every(2, dblock_catchup="all") + FAULTS, store=kind, task_track_started=True)
    beats = p.beats(3)
    # With no worker to confirm it, the slot that was published is taken over too, and reaches the queue twice.
    inject(p, "kill after publish")
    wait_for(lambda: "Took over" in p.logs)
    worker = p.worker()
    worker.wait_for_log("another message for this slot came first")
    inject(p, "stall")
    wait_for(lambda: p.logs.count("Took over") >= 2)
    p.journal.open("stall")
    wait_for(lambda: worker.log.count("another message for this slot came first") >= 2)
    inject(p, "failed publish")
    inject(p, "kill before publish")
    more_runs(p, 2)
    assert_each_slot_runs_once(p, period=2)
    assert sum(beat.is_alive for beat in beats) == 1
    assert {p.app.AsyncResult(note["id"]).get(timeout=60) for note in p.notes("start")} == {None}


def test_a_beat_that_stalls_for_several_slots_repeats_none(project):
    p = project(PLAIN + EVERY_SECOND)
    p.worker()
    stalled, *others = p.beats(3)
    more_runs(p, 1)
    stalled.signal(signal.SIGSTOP)
    more_runs(p, 4)
    stalled.signal(signal.SIGCONT)
    for beat in others:
        beat.kill()
    more_runs(p, 3)
    assert_each_slot_runs_once(p)


@pytest.mark.parametrize("kind", ["redis", "mariadb"])
def test_replicas_with_wrong_clocks_change_nothing(kind, project):
    hourly = "app.conf.beat_schedule['hourly'] = {'task': 'job', 'schedule': crontab(MINUTE), 'args': ['hourly']}\n"
    p = project(
        SKEW + PLAIN + EVERY_SECOND + hourly.replace("MINUTE", str((time.gmtime().tm_min + 30) % 60)), store=kind
    )
    p.worker()
    ahead, behind = (p.beats(1, env={"SKEW": skew})[0] for skew in ("86400", "-30"))
    # Together, and then each alone.
    for resting in (None, ahead, behind):
        if resting:
            resting.signal(signal.SIGSTOP)
        more_runs(p, 3)
        if resting:
            resting.signal(signal.SIGCONT)
    assert_each_slot_runs_once(p)
    assert p.notes("start", key="hourly") == []
    assert all(0 <= note["wall"] - datetime.fromisoformat(note["slot"]).timestamp() < 25 for note in p.notes("start"))


def test_beats_that_start_apart_share_one_grid_and_a_restart_sends_one_late_slot(project):
    p = project(PLAIN + every(3))
    p.worker()
    beats = p.beats(1)
    time.sleep(1)
    beats += p.beats(1)
    p.wait("start", 2)
    for beat in beats:
        beat.kill()
    time.sleep(6.5)
    [restarted] = p.beats(1)
    restarted.wait_for_log("a later slot is due")
    more_runs(p, 1)
    assert all(gap > 0 and gap % 3 == 0 for gap in gaps(slots_run(p)))


def test_a_slot_past_the_deadline_is_skipped_with_a_log_line(project):
    p = project(PLAIN + every(4), beat_cron_starting_deadline=1)
    scheduler = Scheduler(p.app)
    scheduler.tick()
    [beat] = p.beats(1)

    def pause_and_look():
        beat.signal(signal.SIGSTOP)
        time.sleep(2.5)
        beat.signal(signal.SIGCONT)
        time.sleep(0.7)
        return "too late" in beat.log

    wait_for(pause_and_look)
    scheduler.close()
    assert "WARNING" in next(line for line in beat.log.splitlines() if "too late" in line)


def test_a_beat_outlives_outages_of_the_store_and_the_broker(project, proxy):
    store, broker = proxy("redis"), proxy("redis")
    p = project(PLAIN + EVERY_SECOND, store=store.url, broker=broker.url, dblock_timeout=1)
    store.break_link()
    [beat] = p.beats(1)
    beat.wait_for_log("is unavailable")
    time.sleep(2)
    assert "Sent slot" not in beat.log
    assert beat.log.count("is unavailable") == 1
    store.mend()
    beat.wait_for_log("Sent slot")
    broker.break_link()
    beat.wait_for_log("cannot publish")
    time.sleep(3)
    broker.mend()
    beat.wait_for_log("takes messages again")
    assert beat.log.count("cannot publish") == 1
    p.worker()
    p.wait("start", 6)
    assert_each_slot_runs_once(p)


def test_a_store_that_comes_back_empty_causes_no_flood(project, servers):
    p = project(PLAIN + EVERY_SECOND)
    p.worker()
    p.beats(1)
    p.wait("start", 2)
    servers["redis"].client(db=int(p.app.conf.dblock_backend.rpartition("/")[2])).flushdb()
    more_runs(p, 3)
    assert all(gap > 0 and gap % 1 == 0 for gap in gaps(slots_run(p)))


@pytest.fixture(scope="module")
def busy(shared_project):
    """One project with many kinds of entry, on two beats and an embedded one, over RabbitMQ."""
    source = (
        PLAIN
        + job("spaced", lock_interval=2)
        + job("slow")
        + every(2, "spaced", "spaced", dblock_catchup="all")
        + every(1, "slow", "slow", {"gate": "never"})
        + every(1, "job", "overlapping", {"key": "overlapping", "seconds": 1.6}, dblock_catchup="all")
        + every(2, "job", "retrying", {"key": "retrying", "fail": 1}, dblock_catchup="all")
        + every(1, "job", "each", {"key": "each"}, dblock_every_replica=True)
        + every(1, "job", "wrong", dblock_catchup="some")
        + """
from datetime import timedelta
from celery.schedules import BaseSchedule

class EveryOtherSecond(BaseSchedule):
    def is_due(self, last_run_at):
        return self.now() - last_run_at >= timedelta(seconds=2), 0.2

app.conf.beat_schedule["own"] = {"task": "job", "schedule": EveryOtherSecond(), "args": ["own"]}

class EvenSeconds(BaseSchedule):
    def is_due(self, last_run_at):
        now = self.now().timestamp()
        return now // 2 > last_run_at.timestamp() // 2, 2 - now % 2

app.conf.beat_schedule["recurring"] = {"task": "job", "schedule": EvenSeconds(), "args": ["recurring"]}
app.conf.beat_schedule["unsendable"] = {"task": "job", "schedule": 1, "args": [object()]}

@app.on_after_finalize.connect
def add(sender, **_):
    sender.add_periodic_task(1, job.s("added"), name="added")
"""
    )
    p = shared_project(source, broker="rabbitmq", beat_scheduler="celery_dblock.beat:Scheduler")
    p.embedded = p.worker("-B", concurrency=6)
    p.replicas = p.beats(2)
    return p


class TestEntries:
    def test_an_entry_as_frequent_as_its_tasks_interval_loses_no_run(self, busy):
        busy.wait("start", 3, task="spaced")
        assert_each_slot_runs_once(busy, period=2, task="spaced")

    def test_a_plain_task_overlaps_where_a_singleton_is_dropped(self, busy):
        wait_for(lambda: busy.logs.count("dropped on slow") >= 3 and busy.most_at_once(key="overlapping") > 1)
        assert len(busy.notes("start", task="slow")) == 1
        assert_each_slot_runs_once(busy, key="overlapping")

    def test_a_retry_keeps_its_slot_and_runs(self, busy):
        retry = busy.wait("start", key="retrying", retries=1)[0]
        assert [note["slot"] for note in busy.notes("start", id=retry["id"])] == [retry["slot"]] * 2

    def test_every_replica_sends_what_each_should(self, busy):
        for replica in (*busy.replicas, busy.embedded):
            replica.wait_for_log(" of each as ")

    def test_a_user_written_schedule_is_shared(self, busy):
        busy.wait("start", 3, key="own")
        assert min(gaps(slots_run(busy, key="own"))) > 1.9

    def test_each_occurrence_of_a_recurrence_runs_at_most_once(self, busy):
        busy.wait("start", 3, key="recurring")
        occurrences = [slot.timestamp() // 2 for slot in slots_run(busy, key="recurring")]
        assert len(occurrences) == len(set(occurrences))

    def test_add_periodic_task_is_seen(self, busy):
        busy.wait("start", 3, key="added")
        assert min(gaps(slots_run(busy, key="added"))) >= 1

    def test_bad_entries_are_reported_and_block_nothing(self, busy):
        wait_for(lambda: busy.logs.count("of unsendable: its message cannot be sent") >= 3)
        assert "Entry unsendable cannot be sent: EncodeError" in busy.logs
        assert "Entry wrong is not scheduled: dblock_catchup is not valid" in busy.logs
        assert all(replica.is_alive for replica in busy.replicas)


def test_a_beat_that_never_imported_the_task_causes_no_overlap(project):
    only_in_workers = "import sys\nif 'beat' not in sys.argv:\n" + "".join(
        f"    {line}\n" for line in job().splitlines()
    )
    p = project(only_in_workers + every(1, kwargs={"gate": "never"}))
    worker = p.worker()
    p.beats(1)
    worker.wait_for_log("dropped on job")
    assert len(p.wait("start")) == 1


@pytest.mark.parametrize(("choice", "runs"), [("run", True), ("fail", False), ("defer", False)])
def test_the_workers_check_follows_the_choice_for_outages(choice, runs, project, proxy, servers):
    link = proxy(url := servers.url("redis"))
    p = project(PLAIN + EVERY_SECOND, store=url, dblock_on_store_error=choice, dblock_timeout=1)
    link.break_link()
    worker = p.worker(env={"CELERY_DBLOCK_BACKEND": link.url})
    p.beats(1)
    worker.wait_for_log({"run": "succeeded", "fail": "StoreUnavailable", "defer": "ignored"}[choice])
    assert bool(p.notes("start")) == runs
    if choice == "defer":
        link.mend()
        p.wait("start", 4)
        assert_each_slot_runs_once(p)


def test_a_worker_whose_store_does_not_know_the_entry_warns_and_runs(project):
    p = project(PLAIN + EVERY_SECOND)
    worker = p.worker(env={"CELERY_DBLOCK_BACKEND": "memory://"})
    p.beats(1)
    p.wait("start")
    assert "its store does not know the entry" in worker.log


def test_a_lazy_scheduler_connects_to_nothing_and_the_cleanup_entry_is_kept(make_app, heard, tmp_path):
    app = make_app(f"redis://127.0.0.1:{free_port()}", result_backend=f"db+sqlite:///{tmp_path}/results.db")
    failures = heard("store_failed")
    assert "redis://127.0.0.1" in Scheduler(app, lazy=True).info
    assert list(Scheduler(app).schedule) == ["celery.backend_cleanup"]
    assert [failure for failure in failures if failure["store"] == app.conf.dblock_backend] == []
