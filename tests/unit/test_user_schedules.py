"""A schedule class that a user wrote fires as often under several replicas as under one stock beat."""

import itertools
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from celery.schedules import BaseSchedule, crontab, schedule
from dateutil import rrule

from celery_dblock.beat.slots import Crontab, UserWritten, timetable_of
from celery_dblock.errors import StoreUnavailable
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import DAY, HOUR, SECOND, to_datetime
from tests.support.replicas import MIDNIGHT, Replicas

pytestmark = pytest.mark.oldest


@pytest.fixture
def replicas(app, monkeypatch):
    with Replicas(app, monkeypatch) as replicas:
        replicas.run(1)
        yield replicas


class Recurrence(BaseSchedule):
    def is_due(self, last_run_at):
        rule = rrule.rrule(rrule.SECONDLY, last_run_at.replace(second=0, microsecond=0), interval=10)
        now = self.now()
        return rule.after(last_run_at) <= now, (rule.after(now) - now).total_seconds()


class PolledRecurrence(Recurrence):
    def is_due(self, last_run_at):
        return super().is_due(last_run_at)[0], 0.3


class Elapsed(BaseSchedule):
    def is_due(self, last_run_at):
        return self.now() - last_run_at >= timedelta(seconds=9.9), 0.5


class Naive(Elapsed):
    def now(self):
        return super().now().replace(tzinfo=None)


class Tolerant(BaseSchedule):
    """It is due throughout every tenth second, and counts on the wait to fire only once in it."""

    def is_due(self, last_run_at):
        return (True, 9.9) if self.now().second % 10 == 0 else (False, 0.3)


class Always(BaseSchedule):
    def __init__(self, wait=10, **arguments):
        super().__init__(**arguments)
        self.wait = wait

    def is_due(self, last_run_at):
        return True, self.wait


class Counting(BaseSchedule):
    asked = 0

    def is_due(self, last_run_at):
        self.asked += 1
        return self.asked % 10 == 0, 1


class Remembering(BaseSchedule):
    next_run = None

    def is_due(self, last_run_at):
        self.next_run = self.next_run or self.now() + timedelta(seconds=10)
        if is_due := self.now() >= self.next_run:
            self.next_run += timedelta(seconds=10)
        return is_due, 0.3


class Rounded(schedule):
    def __init__(self, **arguments):
        super().__init__(10, **arguments)

    def remaining_estimate(self, last_run_at):
        return super().remaining_estimate(last_run_at.replace(microsecond=0))


@pytest.mark.parametrize("skews", [(0, 0, 0), (0.04, -0.04, 0), (-3, 4, 0), (0, 86_400, -3600)], ids=str)
@pytest.mark.parametrize(
    "kind", [Recurrence, PolledRecurrence, Elapsed, Naive, Tolerant, Always, Counting, Remembering, Rounded]
)
def test_three_replicas_fire_once_in_each_period_whatever_their_clocks(kind, skews, replicas):
    for skew in skews:
        replicas.start(kind(nowfun=replicas.host_clock(skew)))
        replicas.run(0.11)
    replicas.run(55)
    pauses = [round((later.at - earlier.at) / SECOND) for earlier, later in itertools.pairwise(replicas.sent)]
    assert pauses in ([10] * 4, [10] * 5)


def test_a_subclass_of_crontab_fires_once_a_minute(replicas):
    class Workdays(crontab):
        def is_due(self, last_run_at):
            return super().is_due(last_run_at)

    for skew in (2, 0, -2):
        replicas.start(Workdays(nowfun=replicas.host_clock(skew)))
    replicas.run(130)
    assert replicas.times == [58, 118]


def test_a_period_that_is_computed_is_read_each_time(replicas):
    class Slowing(schedule):
        run_every = property(lambda _: timedelta(seconds=20 if replicas.sent else 5), lambda *_: None)

    replicas.start(Slowing(nowfun=replicas.host_clock()))
    replicas.run(30)
    assert replicas.times == [6, 26]


@pytest.mark.parametrize("kind", [PolledRecurrence, Elapsed, Always])
@pytest.mark.parametrize("skew", [0, 7, -7, 86_400, -86_400])
def test_the_next_replica_neither_repeats_a_run_nor_waits_out_the_other_clock(kind, skew, replicas):
    first = replicas.start(kind(nowfun=replicas.host_clock(skew)))
    replicas.start(kind(nowfun=replicas.host_clock()))
    replicas.run(24)
    replicas.kill(first)
    before = len(replicas.sent)
    replicas.run(50)
    last, *later = replicas.times[before - 1 :]
    assert len(later) >= 3
    assert 6 <= later[0] - last <= 21


def test_a_long_wait_outlasts_the_replica_that_was_given_it(replicas):
    first, _ = (replicas.start(Always(100, nowfun=replicas.host_clock())) for _ in range(2))
    replicas.kill(first)
    replicas.run(110)
    assert replicas.times == [1, 101]


def test_a_long_wait_ends_when_the_class_is_given_other_arguments(replicas):
    replicas.kill(replicas.start(Always(86_400, nowfun=replicas.host_clock())))
    replicas.start(Always(20, nowfun=replicas.host_clock()))
    replicas.run(60)
    assert replicas.times == [1, 35, 55]


def test_a_yes_is_kept_through_an_outage_of_the_store(replicas, monkeypatch):
    def update(*arguments):
        if counting.asked == 10 and replicas.elapsed < 12 * SECOND:
            raise StoreUnavailable("down")
        return real_update(*arguments)

    store, counting = store_for(replicas.app), Counting(nowfun=replicas.host_clock())
    real_update = store.update
    monkeypatch.setattr(store, "update", update)
    replicas.start(counting)
    replicas.run(15)
    assert replicas.times == [12]


def test_a_store_that_comes_back_empty_does_not_end_the_wait(replicas):
    replicas.start(Always(20, nowfun=replicas.host_clock()))
    replicas.run(5)
    store_for(replicas.app).backend._records.clear()
    replicas.run(20)
    assert replicas.times == [1, 21]


@pytest.mark.parametrize("step", [HOUR, -HOUR])
def test_a_step_of_the_stores_clock_silences_no_class(step, replicas):
    for _ in range(2):
        replicas.start(Recurrence(nowfun=replicas.host_clock()))
    for error, seconds in ((0, 15), (step, 10), (0, 30)):
        replicas.store_error = error
        replicas.run(seconds)
    assert replicas.times == [10, 20, 30, 40, 50]


def test_the_class_is_given_the_last_run_of_its_entry(replicas):
    for _ in range(2):
        replicas.start(Elapsed(nowfun=replicas.host_clock()), last_run_at=to_datetime(MIDNIGHT - DAY))
    replicas.run(12)
    assert replicas.times == [1, 11]


class InKolkata(crontab):
    tz = ZoneInfo("Asia/Kolkata")


def test_a_crontab_with_a_zone_of_its_own_is_left_to_celery(app):
    given, plain = crontab(0, 6, app=app), crontab(0, 6, app=app)
    given.tz = InKolkata.tz
    plain.is_due(app.now())
    kinds = [type(timetable_of(each, app.timezone)) for each in (InKolkata(0, 6, app=app), given, plain)]
    assert kinds == [UserWritten, UserWritten, Crontab]
