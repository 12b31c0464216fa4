"""Several limits at once, and steering, on every store."""

import contextlib
import itertools
import os
import signal
import time

import pytest

from celery_dblock import Limit, LockBusy, Locks, lock
from celery_dblock.locks import joint, steering
from celery_dblock.locks.records import read_lock
from celery_dblock.stores.connect import store_for
from tests.support.processes import wait_for
from tests.support.proxy import WRITE
from tests.support.racing import app_on, race
from tests.support.servers import REAL_STORES
from tests.support.topologies import redis_cluster

pytestmark = pytest.mark.oldest

MUTEXES = [Limit(name, concurrency=1) for name in "abc"]
TOKENS = Limit("tokens", rate="100/h", cost=lambda size=1: size)


@pytest.fixture(scope="module", params=[*REAL_STORES, "cluster"])
def url(request, servers):
    with contextlib.ExitStack() as stack:
        if request.param == "cluster":
            yield f"redis+cluster://127.0.0.1:{stack.enter_context(redis_cluster())[0].port}"
        else:
            yield servers.url(request.param)


@pytest.fixture
def settings():
    return {"dblock_namespace": os.urandom(4).hex(), "dblock_timeout": 60}


def charged(app):
    windows = read_lock(store_for(app), "tokens").record.windows
    return sum(cost for window in windows for _, cost in window.buckets)


def is_free(app, key):
    with contextlib.suppress(LockBusy), lock(key, app=app):
        return True
    return False


def test_processes_that_list_limits_in_any_order_never_overlap_and_are_charged_only_for_starts(url, settings, make_app):
    def work(number, barrier):
        app, holds = app_on(url, **settings), []
        limits = [*list(itertools.permutations(MUTEXES, 2))[number], TOKENS]
        for _ in range(8):
            with lock(limits[:: 1 if number % 2 else -1], app=app, wait=120):
                began = time.monotonic()
                time.sleep(0.002)
                holds.append((began, time.monotonic()))
        return holds

    # Any two of the pairs share a mutex.
    holds = sorted(itertools.chain(*race(6, work)))
    assert all(earlier[1] <= later[0] for earlier, later in itertools.pairwise(holds))
    assert len(holds) == charged(make_app(url, **settings)) == 48


def test_a_process_that_is_killed_between_two_reservations_only_errs_on_the_strict_side(url, settings, make_app):
    if not (child := os.fork()):
        try:
            reserve = joint.reserve
            joint.reserve = lambda store, key, *rest: (
                os.kill(os.getpid(), signal.SIGKILL) if key == "z" else reserve(store, key, *rest)
            )
            with lock([MUTEXES[0], TOKENS, Limit("z", concurrency=1)], app=app_on(url, **settings), ttl=2):
                pass
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    app = make_app(url, **settings)
    [dead] = read_lock(store_for(app), "a").record.holders
    assert is_free(app, "z")
    with lock(MUTEXES[0], app=app, wait=60) as lease:
        assert (lease.token >= dead.expires, charged(app)) == (True, 1)


def test_a_process_sees_each_change_that_another_makes(url, settings, make_app, monkeypatch):
    monkeypatch.setattr(steering, "_TRUST_FOR", 0)
    app, locks = make_app(url, **settings), Locks(make_app(url, **settings))
    assert is_free(app, "plan:acme")
    for stop, go in [
        (locks.pause, locks.resume),
        (lambda key: locks.override(key, concurrency=0), locks.clear_override),
    ]:
        stop("plan:*")
        assert not is_free(app, "plan:acme")
        assert not is_free(make_app(url, **settings), "plan:other")
        go("plan:*")
        assert is_free(app, "plan:acme")


@pytest.mark.parametrize("kind", ["redis", "postgresql"])
@pytest.mark.parametrize("true_cost", [10, 50])
def test_a_settlement_whose_reply_is_lost_counts_once(kind, proxy, make_app, true_cost):
    link = proxy(kind)
    app = make_app(link.url, dblock_timeout=60)
    with lock(TOKENS, app=app, arguments={"size": 40}), lock(TOKENS, app=app, arguments={"size": 30}) as lease:
        link.lose_reply_to = WRITE
        lease.settle(TOKENS, true_cost)
        assert (link.lose_reply_to, charged(app)) == (None, 40 + true_cost)


def test_a_settlement_in_an_outage_is_made_afterwards(proxy, make_app):
    link = proxy("redis")
    app = make_app(link.url, dblock_timeout=1)
    with lock(TOKENS, app=app, arguments={"size": 40}) as lease:
        link.break_link()
        lease.settle(TOKENS, 5)
        link.mend()
        wait_for(lambda: store_for(app).answers() and charged(app) == 5)
