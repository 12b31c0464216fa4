"""What a call costs, counted on the wire."""

import re

import pytest

from celery_dblock import Limit, LockBusy, Locks, SingletonTask, ThrottledTask
from celery_dblock.locks import joint, steering
from celery_dblock.stores import store as store_module
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import MINUTE
from tests.support.proxy import WRITE
from tests.support.racing import as_task

BUDGETS = {"redis": 2, "mysql": 2, "mariadb": 2, "postgresql": 2}


@pytest.fixture(params=BUDGETS)
def wired(request, proxy, make_app, monkeypatch):
    # On a busy machine the estimate of the clock can be off, which costs a trip that is not the protocol's.
    monkeypatch.setattr(store_module, "CLOCK_ERROR", MINUTE)
    link = proxy(request.param)
    options = {"connect_args": {"ssl_disabled": True}} if request.param == "mysql" else {}
    app = make_app(link.url, dblock_backend_options=options, dblock_timeout=60, dblock_history=False)
    store_for(app).read("connect")
    return link, app, BUDGETS[request.param]


def trips(link, action):
    link.requests, link.recording = [], True
    action()
    link.recording = False
    return link.requests


@pytest.mark.parametrize("options", [{}, {"lock_rate": "100/m"}, {"lock_interval": 600}], ids=str)
def test_a_run_takes_two_round_trips(wired, options):
    link, app, budget = wired
    task = as_task(app, lambda key: key, name="task", base=SingletonTask, **options)
    for key in [1, 2] if "lock_interval" in options else [1, 1, 2]:
        assert len(trips(link, lambda: task(key))) == budget  # noqa: B023


def test_pauses_and_overrides_add_none_even_when_each_call_checks_for_them(wired, monkeypatch):
    link, app, budget = wired
    monkeypatch.setattr(steering, "_TRUST_FOR", 0)
    task = as_task(app, lambda key: key, name="task", base=SingletonTask)
    Locks(app).override("task:*", concurrency=2)
    Locks(app).pause("other")
    task("to read the change")
    for key in [1, 1, 2]:
        assert len(trips(link, lambda: task(key))) == budget  # noqa: B023


def test_each_of_several_limits_costs_what_one_does(wired, monkeypatch):
    link, app, budget = wired
    monkeypatch.setattr(joint, "_refused_at", {})
    monkeypatch.setattr(steering, "_TRUST_FOR", 0)
    task = as_task(
        app, lambda: None, name="task", base=ThrottledTask, lock_limits=[Limit(name, rate="9/m") for name in "abc"]
    )
    assert [len(trips(link, task)) for _ in range(2)] == [3 * budget] * 2


def test_a_dropped_call_costs_one_trip_and_no_write(wired, make_app):
    link, app, _ = wired
    task = as_task(app, lambda: None, name="task", base=SingletonTask, lock_interval=600)
    task()
    before = store_for(app).update("lock:task", lambda *_: (None, None, 0))[1]

    def call():
        with pytest.raises(LockBusy):
            task()

    for _ in ("with the record remembered", "without"):
        [request] = trips(link, call)
        assert store_for(app).backend.swaps_without_reading or not re.search(WRITE, request)
        store_for(app)._recent.clear()
    assert store_for(app).update("lock:task", lambda *_: (None, None, 0))[1] == before
