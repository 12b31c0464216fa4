"""The rules for slots, with replicas that stall and die at any point."""

import itertools
import json

import pytest
from celery.beat import ScheduleEntry
from celery.schedules import crontab
from hypothesis import given, settings
from hypothesis import strategies as st

from celery_dblock.beat import ledger, visits
from celery_dblock.beat.entries import entry_of
from celery_dblock.stores.rules import as_rule
from celery_dblock.util.units import DAY, HOUR, MINUTE, SECOND
from tests.support.racing import app_on

MIDNIGHT = 20_000 * DAY


def entry(schedule=10, deadline=None, loaded_at=MIDNIGHT, **options):
    app = app_on("memory://", beat_cron_starting_deadline=deadline)
    made = entry_of(app, ScheduleEntry("entry", "task", schedule=schedule, options=options, app=app), "latest")
    made.loaded_at = loaded_at
    return made


class Record:
    def __init__(self, first_seen=None):
        self.now, self.body, self.tokens = MIDNIGHT, "{}", itertools.count()
        if first_seen:
            assert self.visit(first_seen).claims == []

    def apply(self, change, *arguments):
        verdict, data, expires = as_rule(ledger.Ledger, change, *arguments)(json.loads(self.body), self.now)
        if data is not None:
            assert expires > self.now
            self.body = json.dumps(data)
        return verdict

    def visit(self, entry):
        return self.apply(visits.visit, entry, f"token{next(self.tokens)}-", True)

    def send(self, entry, at):
        """The slots that a healthy replica sends, and the numbers of those that it skips, by reason."""
        self.now, sent, missed = MIDNIGHT + at, [], {}
        for _ in range(200):
            visit = self.visit(entry)
            self.apply(ledger.confirm, visit.claims, [])
            sent += [claim.slot - MIDNIGHT for claim in visit.claims]
            missed |= {miss.reason: miss.skipped for miss in visit.missed}
            if not visit.claims:
                return sent, missed
        raise AssertionError("it never ends")


# Hypothesis takes about as long to draw a ready-made pair as to draw either half of one.
EVENTS = list(itertools.product(["visit", "step", "step", "die", "arrive", "wait"], range(6)))


@settings(max_examples=300)
@given(st.lists(st.sampled_from(EVENTS), min_size=30))
def test_each_slot_runs_once_whatever_replicas_and_workers_do(events):
    every = entry(dblock_catchup="all")
    record, replicas, queue, runs = Record(every), {number: [] for number in range(3)}, [], []

    def step(plan):
        action, claim = plan.pop(0)
        queue.append(claim) if action == "publish" else record.apply(ledger.confirm, [claim], [])

    def arrive(claim):
        runs.extend([claim.slot] if record.apply(ledger.accept_message, claim.slot, claim.token) else [])

    def visit():
        return [(action, claim) for claim in record.visit(every).claims for action in ("publish", "confirm")]

    for event, number in events:
        plan = replicas[number % 3]
        if event == "visit" and not plan:
            plan += visit()
        elif event == "step" and plan:
            step(plan)
        elif event == "die":
            plan.clear()
        elif event == "arrive" and queue:
            arrive(queue.pop(number % len(queue)))
        elif event == "wait":
            record.now += number * 2 * SECOND
    record.now += ledger.CLAIM_TIME
    for _ in range(100):
        before = record.body
        for plan in (visit(), *replicas.values()):
            while plan:
                step(plan)
        # The clock stands still, so a round that changes nothing would only be repeated.
        if record.body == before:
            break
    for claim in queue:
        arrive(claim)
    assert sorted(runs) == list(range(MIDNIGHT + 10 * SECOND, record.now + 1, 10 * SECOND))


def test_an_interval_keeps_its_grid_through_lateness_and_restarts():
    record = Record(entry())
    assert record.send(entry(), 9 * SECOND) == ([], {})
    assert record.send(entry(loaded_at=MIDNIGHT + 12 * SECOND), 13 * SECOND) == ([10 * SECOND], {})
    assert record.visit(entry()).next_visit == MIDNIGHT + 20 * SECOND


@pytest.mark.parametrize(
    ("options", "at", "sent", "missed"),
    [
        ({}, 35, [30], {"catchup": 2}),
        ({"dblock_catchup": "all"}, 35, [10, 20, 30], {}),
        ({"dblock_catchup": "all"}, 10_505, list(range(510, 10_501, 10)), {"catchup": 50}),
        ({"dblock_catchup": "none"}, 30.5, [30], {"catchup": 2}),
        ({"dblock_catchup": "none"}, 32, [], {"late": 3}),
        ({"deadline": 240}, 35, [], {"late": 3}),
        ({"deadline": 960, "dblock_catchup": "all"}, 35, [20, 30], {"late": 1}),
    ],
)
def test_missed_slots_are_sent_or_skipped_as_the_catch_up_option_says(options, at, sent, missed):
    for schedule in (600, crontab("*/10")):
        every = entry(schedule, **options)
        assert Record(every).send(every, round(at * MINUTE)) == ([minutes * MINUTE for minutes in sent], missed)


def test_an_edit_does_not_fire_for_a_past_time():
    record, edited = Record(entry(crontab(0, 12))), entry(crontab(0, 9), loaded_at=MIDNIGHT + 10 * HOUR)
    assert record.send(edited, 10 * HOUR) == ([], {})
    assert record.send(edited, 33 * HOUR) == ([33 * HOUR], {})


def test_the_first_slot_after_an_edit_survives_a_restart_across_it():
    record = Record(entry(crontab(0, 3)))
    assert record.send(entry(crontab(0, 4), loaded_at=MIDNIGHT + HOUR), HOUR) == ([], {})
    assert record.send(entry(crontab(0, 4), loaded_at=MIDNIGHT + 5 * HOUR), 5 * HOUR) == ([4 * HOUR], {})


def test_no_replica_catches_up_on_the_time_for_which_an_entry_was_disabled():
    record, enabled_again = Record(entry(60)), entry(60, loaded_at=MIDNIGHT + 200 * SECOND)
    enabled_again.is_new = True
    assert record.send(enabled_again, 200 * SECOND) == record.send(entry(60), 210 * SECOND) == ([], {})


def test_old_and_new_replicas_double_nothing_in_a_rolling_deploy():
    old, new = entry(crontab("*/10")), entry(crontab("*/5"))
    record = Record(old)
    sent = [slot for at in range(1, 31) for replica in (old, new) for slot in record.send(replica, at * MINUTE)[0]]
    assert sent == [minutes * MINUTE for minutes in range(5, 31, 5)]


def test_a_store_that_comes_back_empty_keeps_the_grid_and_causes_no_flood():
    every = entry(dblock_catchup="all")
    every.last_seen = MIDNIGHT + 10 * SECOND
    record = Record()
    assert record.send(every, 1005 * SECOND) == ([], {"forgotten": 99})
    assert record.send(every, 1010 * SECOND) == ([1010 * SECOND], {})


def test_a_visit_whose_reply_was_lost_finds_its_claim():
    record = Record(every := entry())
    record.now += 10 * SECOND
    first, again = (record.apply(visits.visit, every, "token", True) for _ in range(2))
    assert len(first.claims) == 1
    assert first.claims == again.claims


def test_open_claims_block_no_later_slot_and_stay_bounded():
    record = Record(every := entry(1))
    for second in range(1, 300):
        record.now = MIDNIGHT + second * SECOND
        for _ in range(100):
            if record.now in [claim.slot for claim in record.visit(every).claims]:
                break
        else:
            raise AssertionError("a slot was never claimed")
    assert len(json.loads(record.body)["claims"]) <= 100


def test_an_entry_that_was_last_sent_to_another_queue_is_reported():
    record = Record(entry())
    record.send(entry(queue="staging"), 10 * SECOND)
    record.now += 10 * SECOND
    assert record.visit(entry(queue="production")).other_queue == "staging"


def sent_through(record, every, *spans):
    """The slots that are sent, in seconds, as the store's clock runs through each span of seconds in turn."""
    return [slot // SECOND for span in spans for at in span for slot in record.send(every, at * SECOND)[0]]


@pytest.mark.parametrize("schedule", [60, crontab()])
def test_a_clock_that_is_an_hour_ahead_for_a_moment_neither_doubles_nor_silences(schedule):
    record = Record(every := entry(schedule))
    assert sent_through(record, every, [60, 3690], range(95, 200, 5)) == [60, 3660, 120, 180]
    assert record.visit(every).next_visit <= MIDNIGHT + 240 * SECOND
    assert sent_through(record, every, range(200, 3800, 20)) == [*range(240, 3660, 60), 3720, 3780]


def test_a_clock_that_goes_back_repeats_no_slot():
    record = Record(every := entry())
    assert sent_through(record, every, range(61), range(30, 81)) == list(range(10, 81, 10))


@settings(max_examples=150)
@given(
    st.sampled_from(["latest", "all", "none"]),
    st.lists(st.sampled_from([7, 7, 60, 60, -30, 600, -600, 3600, -3600]), min_size=10, max_size=30),
)
def test_no_steps_of_the_clock_double_a_slot(catchup, steps):
    every = entry(120, dblock_catchup=catchup)
    sent = sent_through(Record(every), every, itertools.accumulate(steps))
    assert len(sent) == len(set(sent))


def test_an_entry_that_was_first_seen_while_the_clock_was_ahead_is_not_silent():
    record, every = Record(), entry(60)
    assert sent_through(record, every, [3600], range(5, 130, 5)) == [60, 120]


def test_a_claim_that_was_made_while_the_clock_was_ahead_is_taken_over_when_it_is_back():
    record = Record(every := entry(3600))
    record.now += HOUR
    [abandoned] = record.visit(every).claims
    assert record.send(every, SECOND)[0] == [abandoned.slot - MIDNIGHT]


def test_an_empty_store_whose_clock_is_behind_repeats_no_slot():
    every = entry()
    every.last_seen = MIDNIGHT + 60 * SECOND
    assert sent_through(Record(), every, range(30, 81)) == [70, 80]


@pytest.mark.parametrize(
    ("schedule", "started", "sent"),
    [
        (86_400, -2, [-2, 86_398]),
        (86_400, -400 * 86_400 + 600, [0, 86_400]),
        (crontab(0, 12), -2, [0, 43_200]),
        (crontab(0, 12), 1, [1, 43_200]),
        (crontab(0, 12), 100, [43_200]),
        (86_400, 100, [100]),
    ],
)
def test_a_row_that_has_never_run_starts_at_once_if_its_start_time_has_passed(schedule, started, sent):
    record, replicas = Record(), [entry(schedule, dblock_catchup="all") for _ in range(2)]
    for row in replicas:
        row.not_before, row.has_never_run = MIDNIGHT + started * SECOND, True
    times = (0, 1, 100, 700, 43_200, 86_400)
    assert [slot for at in times for row in replicas for slot in sent_through(record, row, [at])] == sent
