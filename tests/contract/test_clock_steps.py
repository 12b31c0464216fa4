"""A real server whose clock is stepped."""

import contextlib
import time

import pytest

from celery_dblock import LockBusy, lock
from celery_dblock.control import explaining
from celery_dblock.locks.acquisition import acquire
from celery_dblock.policy.model import Attempt, Limits, Outcome
from celery_dblock.stores.connect import store_for
from tests.support.clocks import Clock
from tests.support.processes import wait_for
from tests.support.servers import KINDS


@pytest.fixture(scope="module", params=["redis", "postgresql"])
def stepped(request):
    server = KINDS[request.param]()
    clock = Clock(server)
    with server:
        yield server, clock


@pytest.fixture
def app(stepped, make_app):
    return make_app(stepped[0].new_url(), dblock_timeout=30)


@pytest.fixture
def set_clock(stepped, make_app):
    onlooker = store_for(make_app(stepped[0].new_url(), dblock_timeout=30))

    def set_to(seconds_ahead):
        stepped[1].set(seconds_ahead)
        # Redis goes on for a moment with the time that it last read.
        wait_for(lambda: abs(onlooker.read("key")[1] / 1e6 - time.time() - seconds_ahead) < 10)

    set_to(0)
    return set_to


def tokens_of_starts(app, count, **limits):
    tokens = []
    for _ in range(count):
        with lock("key", app=app, wait=20, **limits) as lease:
            tokens.append(lease.token)
    return tokens


@pytest.mark.parametrize("step", [90, 7200])
@pytest.mark.parametrize("second_has_ended", [False, True])
def test_after_a_step_forward_a_holder_learns_of_a_takeover_at_its_next_renewal(app, set_clock, step, second_has_ended):
    with lock("key", app=app) as first, contextlib.ExitStack() as second:
        set_clock(step)
        assert second.enter_context(lock("key", app=app)).token > first.token
        if second_has_ended:
            second.close()
        first._keeper.renew()
        assert first.lost


@pytest.mark.parametrize("offsets", [(3600, 0), (0, -30)], ids=["an hour ahead for a moment", "30 s back"])
def test_a_rate_flows_again_after_a_step_back_and_tokens_still_grow(app, set_clock, offsets):
    limits = {"concurrency": None, "rate": "10/s"}
    set_clock(offsets[0])
    tokens = tokens_of_starts(app, 10, **limits)
    set_clock(offsets[1])
    began = time.monotonic()
    tokens += tokens_of_starts(app, 11, **limits)
    assert tokens == sorted(set(tokens))
    assert time.monotonic() - began > 1


def test_the_lease_of_a_dead_holder_ends_although_the_clock_has_stepped_back(app, set_clock):
    set_clock(3600)
    with lock("key", app=app, ttl=2) as dead:
        dead._keeper.is_released = True
    set_clock(0)
    assert tokens_of_starts(app, 1)[0] - dead.token >= 2_000_000


def test_a_live_holder_and_an_interval_outlast_a_step_back_and_show_true_times(app, set_clock):
    set_clock(3600)
    with lock("key", app=app, interval=600, ttl=3) as lease:
        set_clock(0)
        wait_for(lease._keeper.renew)
        with pytest.raises(LockBusy) as busy, lock("key", app=app, interval=600):
            pass
        assert not lease.lost
    assert 540 < busy.value.retry_after <= 600
    assert 540 < explaining.explain(app, "key").status.next_start.timestamp() - time.time() <= 600


def test_an_interval_that_a_slot_began_holds_after_a_step_back(app, set_clock):
    set_clock(3600)
    tokens_of_starts(app, 1)
    set_clock(0)
    store, limits = store_for(app), Limits(interval=600_000_000)
    acquire(store, "key", Attempt(limits, "drop", "slot", slot=store.read("key")[1]), None).release(Outcome.RESULT)
    assert acquire(store, "key", Attempt(limits, "drop", "by hand"), None).reason == "interval"
