"""How long each page takes with 100,000 keys, 50,000 parked calls, 100,000 entries and a full history."""

import statistics
import time
import uuid

from benchmarks import history, scale, schedules
from benchmarks.report import table
from celery_dblock.control.upkeep import count_parked
from celery_dblock.locks.needs import Needs
from celery_dblock.policy.model import Limits
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import MINUTE, Rate
from celery_dblock.waiting.calls import Arrival, Calls
from celery_dblock.waiting.choice import broker_name
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, Lane, State, new_place, route_of
from celery_dblock.waiting.needs import noted
from tests.support.http import Client, url_printed_by
from tests.support.project import Project

STORES = ["redis", "postgresql"]
KEYS, CALLS, ENTRIES, TRIES = 100_000, 50_000, 100_000, 5
PAGES = {
    "Overview": "",
    "Locks": "locks",
    "Locks, a late page": "locks?after=key+9000",
    "Locks, a search": "locks?q=77777",
    "A tenant's lock": "lock?key=plan:tenant7",
    "A limit that all share": "lock?key=llm",
    "All keys of a name": "lock?key=plan:*",
    "The question before a purge": "lock/purge?key=plan:*",
    "Schedules": "schedules",
    "Schedules, a search": "schedules?q=99999",
    "An entry": "entry?name=report-1",
    "An entry's form": "entry/edit?name=report-7",
    "History": "history",
    "History of a key": "history?key=plan:tenant7",
    "History of a name that has none": "history?key=absent:*",
}


def under_shared_limits(number):
    """Each of 10,000 tenants has a lane with a key of its own and a shared one. One tenant has half of the calls."""
    limits, tenant = Limits(concurrency=5, rate=Rate(60, MINUTE)), number % 10_000 if number < CALLS // 2 else 0
    return Needs("llm", limits, ((f"plan:tenant{tenant}", limits),))


SHAPES = {"10,000 lanes": under_shared_limits, "50,000 lanes": lambda number: Needs(f"key {number}", Limits())}


def park(app, needs_of):
    """Park the calls, in place of any earlier ones."""
    calls, route = Calls(store_for(app)), route_of(broker_name(app), "celery")
    collections = calls.store.collections
    while earlier := collections.read(calls.within(State.WAITING, "", 500)).ranges[0]:
        collections.remove(earlier)
    message, now = RawMessage(b"[[], {}, {}]", "application/json", "utf-8", {}, {}, "", "celery"), calls.now()
    for first in range(0, CALLS, 100):
        arrivals = []
        for number in range(first, first + 100):
            needs = needs_of(number)
            lane, place = Lane.of(needs.keys, route), new_place(now - CALLS + number)
            more = noted(needs, "code" if needs.others else "")
            call = Call(State.WAITING, lane, place, str(uuid.uuid4()), "job", "celery", route, **more)
            arrivals.append(Arrival(call, message, call.id))
        calls.park(arrivals)
    assert count_parked(app, None) == CALLS


def time_pages(project, url):
    times = {name: [] for name in PAGES}
    for _ in range(TRIES):
        for name, path in PAGES.items():
            began = time.perf_counter()
            assert Client().ask(url + path)[0] == 200, name
            times[name].append(time.perf_counter() - began)
    times["`dblock list` begins to print"] = [schedules.time_to_first_line(project, "list") for _ in range(TRIES)]
    return {name: f"{statistics.median(each):.2f}, {max(each):.2f}" for name, each in times.items()}


def measure(servers, kind):
    store = scale.filled(servers, kind, KEYS).conf.dblock_backend
    with Project("", store, servers.url("redis"), dblock_timeout=60) as project:
        history.fill(project.app)
        for number in range(ENTRIES):
            schedules.save("dblock", project.app, number)
        url = url_printed_by(project.start("dblock", "web", "--port", "0"))
        for shape, needs_of in SHAPES.items():
            park(project.app, needs_of)
            yield f"{kind}, {shape}", time_pages(project, url)


def main(servers):
    columns = {heading: times for kind in STORES for heading, times in measure(servers, kind)}
    rows = ((name, *(times[name] for times in columns.values())) for name in next(iter(columns.values())))
    table(f"The median and the slowest of {TRIES}, in seconds", ["", *columns], rows)
