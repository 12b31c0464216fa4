"""Shared limits: the paid API of the example, transfers, steering, charging once, and the cost of three limits."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import throughput
from benchmarks.report import table
from celery_dblock import Locks
from example.paid_api import server
from example.paid_api.trial import Trial
from tests.support import sharing
from tests.support.processes import wait_for
from tests.support.project import Project

STORES = ["redis", "mysql", "postgresql"]
TRANSFERS = 2000


def paid_api(urls, binding, backlog, words):
    """The share of the quota is that of the second minute, in which the small tenant comes too."""
    with Trial(*urls) as trial:
        trial.park_backlog(backlog, words)
        time.sleep(max(trial.api.log[0].at + 62 - time.monotonic(), 0))
        began = time.monotonic()
        small = trial.time_small_tenant("solo")
        time.sleep(max(began + 60 - time.monotonic(), 0))
        served = trial.api.served(since=time.monotonic() - 60)
        used = {"requests": len(served) / server.REQUESTS_A_MINUTE}
        used["tokens"] = sum(each.tokens for each in served) / server.TOKENS_A_MINUTE
        gap = trial.time_back_off()
        return binding, backlog, len(trial.exceeded()), f"{used[binding]:.0%}", f"{small:.1f} s", f"{gap:.2f} s"


def paid_apis(servers):
    """Both trials of a store run side by side, since they mostly sleep."""
    for kind in STORES:
        with ThreadPoolExecutor() as threads:
            trials = [
                threads.submit(paid_api, (servers.url(kind), servers.url("redis")), *choice)
                for choice in [("requests", 5000, 40), ("tokens", 300, 280)]
            ]
            yield from ((kind, *trial.result()) for trial in trials)


def project_on(servers, kind, source):
    return Project(source, servers.url(kind), servers.url("redis"), servers.url("redis"), dblock_wait_in="store")


def transfers(servers, kind):
    with project_on(servers, kind, sharing.TRANSFER) as project:
        project.workers(2, concurrency=4)
        sent, give_up = sharing.send_transfers(project, TRANSFERS), time.monotonic() + 600
        while len(done := project.notes("transfer")) < TRANSFERS:
            assert time.monotonic() < give_up, project.report()
            time.sleep(1)
        waits = [note["began"] - sent[note["number"]] for note in done]
        took = max(note["at"] for note in done) - sent[0]
        distinct = len({note["number"] for note in done})
        figures = (f"{each:.1f} s" for each in (took, statistics.median(waits), max(waits)))
        return kind, distinct, sharing.overlaps(done), *figures


def steering(servers, kind):
    """Two workers start 20 calls a second from a backlog. Each figure is the longest of five."""
    with project_on(
        servers, kind, sharing.limited("job", 'Limit("api", interval=0.05), Limit("db", concurrency=4)')
    ) as project:
        workers, locks = project.workers(2), Locks(project.app)
        for _ in range(1500):
            project.job.delay()

        def delays(stop, go):
            stopped = time.monotonic()
            stop()
            time.sleep(3)
            last, before, went = project.notes("start")[-1]["at"], len(project.notes("start")), time.monotonic()
            go()
            return max(last - stopped, 0), project.wait("start", before + 1)[before]["at"] - went

        project.wait("start")
        pauses = [delays(lambda: locks.pause("api"), lambda: locks.resume("api")) for _ in range(5)]
        overrides = [
            delays(lambda: locks.override("db:*", concurrency=0), lambda: locks.clear_override("db:*"))
            for _ in range(5)
        ]
        locks.pause("api")
        for worker in workers:
            worker.kill()
        before = len(project.notes("start"))
        project.workers(2)
        time.sleep(3)
        longest = (f"{max(column):.2f} s" for rounds in (pauses, overrides) for column in zip(*rounds, strict=True))
        return kind, *longest, len(project.notes("start")) - before


def charges(servers, kind):
    with project_on(servers, kind, sharing.CHARGE) as project:
        project.workers(2)
        results, _ = sharing.charge_many_times(project, 50)
        wait_for(lambda: not Locks(project.app).status("charge:7").waiting)
        states = [result.state for result in results]
        return kind, len(project.notes("charged")), *map(states.count, ["SUCCESS", "FAILURE", "REVOKED"])


def three_limits(servers):
    choices = [("dblock, one limit",), ("dblock, three limits",)]
    sets = throughput.compare(servers, "One limit and three", choices, count=5, rounds=30)
    ratio = throughput.ratio(sets, "dblock, three limits on redis", "dblock, one limit on redis")
    table("Three limits against one, round by round", ["Ratio", "Range of the sets"], [ratio])


def main(servers):
    three_limits(servers)
    headings = ["Store", "Transfers", "Overlaps", "Took", "Median wait", "Longest wait"]
    table("Transfers between 20 accounts", headings, (transfers(servers, kind) for kind in STORES))
    headings = ["Store", "Pause", "Resume", "Override", "Clear", "Starts after a restart"]
    table("Steering", headings, (steering(servers, kind) for kind in STORES))
    headings = ["Store", "Charged", "Succeeded", "Failed", "Dropped"]
    table("Charging once", headings, (charges(servers, kind) for kind in STORES))
    headings = ["Store", "Binding quota", "Backlog", "Exceeded", "Quota used", "Small tenant", "Silence after a 429"]
    table("The paid API", headings, paid_apis(servers))
