"""One key that many use: over a network, with many holders, and from many processes."""

import contextlib
import os
import statistics
import time

import redis

from benchmarks.contenders import BARE_LIMITER
from benchmarks.report import table
from celery_dblock import LockBusy, StoreUnavailable, lock
from tests.support.proxy import Proxy
from tests.support.racing import app_on, race
from tests.support.servers import REAL_STORES, SQL_SERVERS

LATENCY = 0.002
PROCESSES, ROUNDS, SECONDS = 8, 5, 1.5
CROWD, CROWD_SECONDS = 50, 10
RATE = {"concurrency": None, "rate": "1000000/m"}


def rounds_of(start):
    """Starts a second in each round, on separate keys and on one. The same processes take turns at both."""

    def contend(number, barrier):
        start(f"warm-up {number}")
        counts = []
        for key in [f"own {number}", "shared"] * ROUNDS:
            barrier.wait()
            count, until = 0, time.monotonic() + SECONDS
            while time.monotonic() < until:
                start(key)
                count += 1
            counts.append(count)
        return counts

    totals = [sum(each) / SECONDS for each in zip(*race(PROCESSES, contend), strict=True)]
    separate, shared = totals[::2], totals[1::2]
    ratios = [one / many for many, one in zip(separate, shared, strict=True)]
    speeds = (f"{statistics.median(each):,.0f}" for each in (separate, shared))
    return *speeds, f"{statistics.median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"


def over_a_network(servers):
    for kind in ["redis", *SQL_SERVERS]:
        with Proxy(servers.url(kind), LATENCY) as link:

            def start(key, app=app_on(link.url)):  # noqa: B008
                with lock(key, app=app, **RATE):
                    pass

            yield kind, *rounds_of(start)
    with Proxy(servers.url("redis"), LATENCY) as link:
        script = redis.Redis.from_url(link.url).register_script(BARE_LIMITER)
        yield "bare Lua limiter", *rounds_of(lambda key: script([key], [1_000_000, 60]))


def beside_holders(servers, kind, latency):
    """The median start and renewal beside no holder and beside 999, taking turns."""
    url, limits = servers.url(kind), {"concurrency": 1000, "ttl": 3600}
    with contextlib.ExitStack() as stack:
        others = app_on(url)
        for _ in range(999):
            stack.enter_context(lock("wide", app=others, **limits))
        app = app_on(stack.enter_context(Proxy(url, latency)).url if latency else url)
        starts, renewals = {"narrow": [], "wide": []}, {"narrow": [], "wide": []}
        for key in ["narrow", "wide"] * 200:
            began = time.perf_counter()
            with lock(key, app=app, **limits) as lease:
                started = time.perf_counter()
                assert lease._keeper.renew()
                renewals[key].append(time.perf_counter() - started)
                starts[key].append(started - began)
    row = [kind, f"{latency * 1000:.0f} ms"]
    for times in (starts, renewals):
        none, many = map(statistics.median, times.values())
        row += [f"{none * 1000:.2f} ms", f"{many * 1000:.2f} ms", f"{many / none:.1f}"]
    return row


def in_a_crowd(servers, kind, limits):
    app, key = app_on(servers.url(kind)), os.urandom(4).hex()

    def contend(*_):
        admitted = refused = errors = 0
        until = time.monotonic() + CROWD_SECONDS
        while time.monotonic() < until:
            try:
                with lock(key, app=app, **limits):
                    admitted += 1
            except LockBusy:
                refused += 1
            except StoreUnavailable:
                errors += 1
        return admitted, refused, errors

    admitted, refused, errors = map(sum, zip(*race(CROWD, contend), strict=True))
    return kind, "rate" if limits else "mutex", admitted // CROWD_SECONDS, refused // CROWD_SECONDS, errors


def main(servers):
    headings = ["Store", "Separate keys", "One key", "Ratio", "Range of the rounds"]
    table(f"Starts a second of {PROCESSES} processes, at {LATENCY * 1000:.0f} ms", headings, over_a_network(servers))
    headings = ["Store", "Latency", "Start", "Beside 999", "Ratio", "Renewal", "Beside 999", "Ratio"]
    places = [*((kind, 0) for kind in REAL_STORES), *((kind, LATENCY) for kind in ["redis", *SQL_SERVERS])]
    table("A semaphore of 1,000", headings, (beside_holders(servers, *place) for place in places))
    crowds = (in_a_crowd(servers, kind, limits) for kind in REAL_STORES for limits in ({}, RATE))
    table(
        f"{CROWD} processes on one key", ["Store", "Limit", "Admitted a second", "Refused a second", "Errors"], crowds
    )
