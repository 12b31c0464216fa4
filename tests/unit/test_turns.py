"""When deferred calls are told to come back."""

import heapq
import random

import pytest

from celery_dblock.policy.model import Limits, Run
from celery_dblock.util.units import MILLISECOND, SECOND, Rate
from tests.support.one_key import Key

_TRIP = 3 * MILLISECOND


def drain(key, calls, run_time):
    """Play a backlog out on workers that never lack room. Returns its length in time, and the deliveries a call."""
    began, deliveries = key.now, 0
    agenda = [(began + number * 2 * MILLISECOND, number, key.call("defer")) for number in range(calls)]
    while agenda:
        at, number, item = heapq.heappop(agenda)
        key.now = max(key.now, at)
        if isinstance(item, Run):
            key.release(item)
            continue
        deliveries += 1
        if isinstance(decision := key.admit(item), Run):
            heapq.heappush(agenda, (key.now + run_time(), number, decision))
        else:
            heapq.heappush(agenda, (key.now + decision.delay + _TRIP, number, item.after(decision)))
    return key.now - began, deliveries / calls


@pytest.mark.parametrize("calls", [200, 2000])
@pytest.mark.parametrize(
    ("limits", "each", "spread"),
    [
        (Limits(concurrency=None, rate=Rate(30, SECOND)), SECOND // 30, 0),
        (Limits(interval=SECOND), SECOND, 0),
        (Limits(concurrency=1), 100 * MILLISECOND, 0),
        (Limits(concurrency=1), 2 * SECOND, 0),
        (Limits(concurrency=4), 100 * MILLISECOND, 0.9),
    ],
)
def test_turns_drain_a_backlog_in_few_deliveries(limits, each, spread, calls):
    generator = random.Random(1)
    run = MILLISECOND if limits.rate or limits.interval else each * limits.concurrency
    took, deliveries = drain(Key(limits), calls, lambda: round(run * generator.uniform(1 - spread, 1 + spread)))
    assert took <= 1.35 * calls * each
    assert deliveries <= 5


@pytest.mark.parametrize("pause", [300 * MILLISECOND, 10 * SECOND])
def test_a_line_of_calls_that_never_come_back_does_not_keep_later_ones_waiting(pause):
    key = Key(Limits(concurrency=None, rate=Rate(2, SECOND)))
    for _ in range(1000):
        key.admit(key.call("defer"))
    key.now += pause
    assert drain(key, 6, lambda: 1)[0] < 8 * SECOND
