"""Workers and beats of the first release and of today, side by side on one store."""

import itertools
import os
import signal

import pytest

from celery_dblock import Limit, Locks, Schedules, TaskDropped, lock
from celery_dblock.locks.records import change_lock
from celery_dblock.policy import done
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import DAY, SECOND
from tests.compat.released import python_path
from tests.support.beats import FAULTS, assert_each_slot_runs_once, every, inject
from tests.support.processes import wait_for
from tests.support.project import ROOT, in_processes, job
from tests.support.waiting import is_tidy

BY_KEY = {"lock_key": "key", "lock_on_conflict": "drop"}
SAY_WHICH_CODE = in_processes("""
    import celery_dblock
    print("Running", celery_dblock.__path__[0], flush=True)
""")
SOURCE = (
    SAY_WHICH_CODE
    + job("mutex", lock_ttl=3, **BY_KEY)
    + job("spaced", lock_interval=600, **BY_KEY)
    + job("waiting", lock_key="key", lock_on_conflict="defer")
    + job("unique", lock_unique=True, **BY_KEY)
    + job("debounced", lock_debounce=600, **BY_KEY)
    + job("pooled", lock_concurrency=3, **BY_KEY)
    + job("paced", "ThrottledTask", lock_rate="5/s", lock_key="key")
    + """
@app.task(name="send", shared=False)
def send(name, key, queue):
    return app.tasks[name].apply_async([key], queue=queue).id
"""
)

each_way = pytest.mark.parametrize(("one", "other"), [("old", "new"), ("new", "old")])


def start_both(project, released, start):
    """Start a process of each release with ``start(name, env)``, and check that it runs the code that it should."""
    processes = {}
    for name, folder in {"old": released, "new": ROOT}.items():
        processes[name] = start(name, python_path(folder, project.folder))
        processes[name].wait_for_log(f"Running {folder}/celery_dblock")
    return processes


@pytest.fixture(scope="module", params=["redis", "postgresql"])
def p(request, shared_project, released):
    """Two workers, each of which reads a queue that is named after its release."""
    p = shared_project(SOURCE, store=request.param)
    p.fleet = start_both(p, released, lambda name, env: p.worker("-Q", name, "-n", f"{name}@test", env=env))
    return p


@pytest.fixture
def key():
    return f"k{os.urandom(4).hex()}"


def hold(p, task, key, queue):
    result = task.apply_async([key], {"gate": key}, queue=queue)
    p.wait("start", id=result.id)
    return result


def reason_for_dropping(result):
    with pytest.raises(TaskDropped) as caught:
        result.get(timeout=60)
    return caught.value.reason


@each_way
def test_a_lock_that_one_release_holds_and_renews_stops_the_other(p, key, one, other):
    running = hold(p, p.mutex, key, one)
    [first] = p.mutex.lock_status(key).holders
    wait_for(lambda: any(holder.expires > first.expires for holder in p.mutex.lock_status(key).holders))
    assert reason_for_dropping(p.mutex.apply_async([key], queue=other)) == "held"
    p.journal.open(key)
    running.get(timeout=60)
    p.mutex.apply_async([key], queue=other).get(timeout=60)
    earlier, later = p.notes("start", key=key)
    assert earlier["token"] < later["token"]


@each_way
def test_an_interval_that_one_release_began_stops_the_other(p, key, one, other):
    p.spaced.apply_async([key], queue=one).get(timeout=60)
    assert reason_for_dropping(p.spaced.apply_async([key], queue=other)) == "interval"


def test_the_first_release_counts_a_weighted_holder_rightly(p, key):
    with lock(Limit(f"pooled:{key}", concurrency=3, cost=2), app=p.app):
        running = hold(p, p.pooled, key, "old")
        assert reason_for_dropping(p.pooled.apply_async([key], queue="old")) == "held"
        assert len(p.pooled.lock_status(key).holders) == 2
        p.journal.open(key)
        running.get(timeout=60)
    assert p.pooled.lock_status(key).holders == []


def test_the_first_release_does_not_shorten_the_memory_of_a_success(p, key):
    store = store_for(p.app)
    change_lock(store, f"mutex:{key}", done.note_success, "id", 62 * DAY)
    p.mutex.apply_async([key], queue="old").get(timeout=60)
    (data, now), record = store.update(f"lock:mutex:{key}", lambda *seen: (seen, None, 0))
    assert record.expires == data["done"][0] > now + 61 * DAY


def test_both_releases_keep_to_one_rate(p, key):
    for result in [p.paced.apply_async([key], queue=queue) for queue in ["old", "new"] * 10]:
        result.get(timeout=60)
    tokens = sorted(note["token"] for note in p.notes("start", key=key))
    assert len(tokens) == 20
    assert all(later - earlier > SECOND for earlier, later in zip(tokens, tokens[5:], strict=False))


@each_way
def test_a_call_that_one_release_deferred_is_run_by_the_other(p, key, one, other):
    def tell(worker, command):
        assert command(key, destination=[f"{worker}@test"], reply=True, timeout=60)

    running = hold(p, p.waiting, key, one)
    tell(one, p.app.control.add_consumer)
    waiting = p.waiting.apply_async([key], {"value": "waited"}, queue=key)
    p.fleet[one].wait_for_log(f"[{waiting.id}] deferred")
    tell(one, p.app.control.cancel_consumer)
    tell(other, p.app.control.add_consumer)
    if other == "old":
        # This is a downgrade, and the first release does not look for parked calls.
        assert p.celery("dblock", "requeue").stdout.endswith("Sent 1 call(s) to the broker.\n")
    p.fleet[other].wait_for_log(f"[{waiting.id}] deferred")
    p.journal.open(key)
    assert (running.get(timeout=60), waiting.get(timeout=60)) == (None, "waited")
    p.fleet[other].wait_for_log(f"[{waiting.id}] succeeded")
    assert p.most_at_once(key=key) == 1


def test_a_half_upgraded_fleet_drains_one_backlog_from_the_broker_and_the_store(p, key):
    """A worker of the first release wakes no lane. One that waited for the end of its lease would take a minute."""
    running = hold(p, p.waiting, key, "old")
    results = [p.waiting.apply_async([key, 0.02], queue=queue) for queue in ["new", "old"] * 15]
    wait_for(lambda: p.waiting.lock_status(key).waiting == 15)
    p.journal.open(key)
    for result in [running, *results]:
        result.get(timeout=45)
    assert (len(p.notes("start", key=key)), p.most_at_once(key=key)) == (31, 1)


def test_after_requeue_the_first_release_runs_every_parked_call_with_its_workflow(project, released):
    p = project(SOURCE, store="mysql", broker="rabbitmq", accept_content=["json", "pickle"])
    new = p.worker()
    with lock("waiting:a", app=p.app), lock("waiting:b", app=p.app):
        results = [p.waiting.delay("ab"[number % 2], value=number) for number in range(20)]
        first = p.waiting.si("a").set(serializer="pickle", compression="zlib")
        results.append((first | p.waiting.si("b", value=20)).delay())
        wait_for(lambda: len(Locks(p.app).waiting("waiting:*")) == 21)
        new.popen.terminate()
        new.popen.wait(60)
    assert Locks(p.app).requeue() == 21
    old = p.worker(env=python_path(released, p.folder))
    assert f"Running {released}/celery_dblock" in old.log
    assert [result.get(timeout=60) for result in results] == list(range(21))
    assert (len(p.notes("start")), is_tidy(p.app)) == (22, True)


@each_way
def test_a_copy_is_discarded_by_one_release_once_the_other_has_run_the_original(p, key, one, other):
    running = hold(p, p.mutex, key, one)
    p.mutex.apply_async([key], task_id=running.id, queue=other)
    p.fleet[other].wait_for_log(f"[{running.id}] deferred")
    p.journal.open(key)
    p.fleet[other].wait_for_log(f"[{running.id}] dropped on mutex:{key}: a copy of this message has already run")
    assert len(p.notes("start", key=key)) == 1


@each_way
def test_a_unique_call_that_one_release_sent_stands_in_for_the_others(p, key, one, other):
    ids = [p.send.apply_async(["unique", key, "unread"], queue=queue).get(timeout=60) for queue in (one, other)]
    assert ids[0] == ids[1]


@each_way
def test_a_debounced_call_of_one_release_is_superseded_by_the_others(p, key, one, other):
    first, last = (p.send.apply_async(["debounced", key, "unread"], queue=q).get(timeout=60) for q in (one, other))
    # As the first message would arrive once its pause is over.
    early = p.debounced.apply_async([key], task_id=first, queue=one, headers={"dblock_notes": '{"noted": true}'})
    assert (reason_for_dropping(early), early.result.holder) == ("superseded", last)


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
def test_beats_of_both_releases_share_the_slots_and_take_over_from_each_other(kind, project, released):
    p = project(SAY_WHICH_CODE + job(base=None) + every(1, dblock_catchup="all") + FAULTS, store=kind)
    beats = start_both(p, released, lambda name, env: p.beats(1, env=env)[0])
    # One beat stalls before it publishes, and the other takes the slot over. So the slot reaches the queue twice.
    inject(p, "stall")
    wait_for(lambda: "Took over" in p.logs)
    p.journal.open("stall")
    workers = start_both(p, released, lambda name, env: p.worker(env=env))
    wait_for(lambda: "another message for this slot came first" in p.logs)
    for processes, sign_of_work in ((beats, "Sent slot"), (workers, "succeeded")):
        for resting, working in itertools.permutations(processes.values()):
            resting.signal(signal.SIGSTOP)
            wait_for_two_more(working, sign_of_work)
            resting.signal(signal.SIGCONT)
    assert_each_slot_runs_once(p)


def wait_for_two_more(process, text):
    before = process.log.count(text)
    wait_for(lambda: process.log.count(text) >= before + 2, repr(text))


def test_the_first_release_runs_the_calls_of_stored_entries_but_its_beat_ignores_them_and_pauses(project, released):
    p = project(SOURCE + job(base=None) + every(1, kwargs={"key": "configured"}))
    env, schedules = python_path(released, p.folder), Schedules(p.app)
    schedules.save("stored", "job", 1, args=["stored"], options={"dblock_catchup": "all"})
    schedules.save("manual", "mutex", "@yearly", args=["manual"])
    schedules.pause("entry")
    worker, [old] = p.worker(env=env), p.beats(1, env=env)
    p.wait("start", 2, key="configured")
    assert (p.notes("start", key="stored"), schedules.get("entry").paused) == ([], True)
    old.kill()
    p.beats(1)
    with lock("mutex:manual", app=p.app):
        result = schedules.run_now("manual")
        worker.wait_for_log(f"[{result.id}] deferred")
    result.get(timeout=60)
    p.wait("start", 4, key="stored")
    assert_each_slot_runs_once(p, key="stored")
    assert "without checking for doubles" not in worker.log
