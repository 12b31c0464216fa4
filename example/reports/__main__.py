"""Customers subscribe to reports, change their minds and leave, while two beats and a worker keep running."""

import argparse
import importlib
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from kombu.exceptions import OperationalError

from celery_dblock import DblockError, Schedules
from example.demo.cluster import Cluster


def wait_until(condition, what):
    give_up = time.monotonic() + 90
    while not condition():
        if time.monotonic() > give_up:
            raise RuntimeError(f"gave up waiting for {what}")
        time.sleep(0.1)


def play(tasks, cluster):
    """Yield what should have happened, and whether it did."""
    schedules = Schedules(tasks.app)

    def reports(customer):
        path = Path(cluster.folder, f"reports-{customer}.txt")
        return sorted(path.read_text().split()) if path.exists() else []

    def wait_for_more(customer, count):
        wanted = len(reports(customer)) + count
        wait_until(lambda: len(reports(customer)) >= wanted, f"the reports of {customer}")

    tasks.subscribe("acme", "0 9 * * mon-fri", "Europe/Paris")
    tasks.subscribe("yeti", "0 9 * * *", "Asia/Kathmandu")
    tasks.subscribe("solo", "@monthly", "America/New_York")
    for entry in schedules.list("report-"):
        print(f"{entry.name} has {entry.schedule!r} in {entry.timezone}, which is next at {entry.next:%F %R} UTC.")

    tasks.subscribe("acme", "1s", "Europe/Paris")
    tasks.subscribe("solo", "1s", "America/New_York")
    wait_for_more("acme", 2)
    cluster.kill("beat1")
    wait_for_more("acme", 3)
    yield (
        "acme's new schedule gave each report once, although a beat was killed",
        (len(set(reports("acme"))) == len(reports("acme"))),
    )

    tasks.unsubscribe("acme")
    wait_for_more("solo", 3)
    before = reports("acme")
    wait_for_more("solo", 2)
    yield "acme got no more reports after leaving, and solo's went on", reports("acme") == before

    schedules.backfill("report-yeti", "2026-03-01", "2026-03-04")
    missed = [f"2026-03-0{day}T09:00:00+05:45" for day in (1, 2, 3)]
    wait_until(lambda: len(reports("yeti")) >= len(missed), "the backfill")
    yield "yeti got the three reports of a backfill, each for 09:00 in Kathmandu", reports("yeti")[:3] == missed


def main():
    parser = argparse.ArgumentParser(prog="python -m example.reports", description=__doc__)
    parser.add_argument("--backend", metavar="URL", help="the store for schedules (default: an SQLite file)")
    parser.add_argument("--broker", metavar="URL", help="the broker (default: an SQLite file)")
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    all_kept = True
    with (
        tempfile.TemporaryDirectory(prefix="dblock-reports-") as folder,
        Cluster(folder, "example.reports.tasks") as cluster,
    ):
        os.environ["EXAMPLE_BACKEND"] = arguments.backend or f"sqlite:///{folder}/locks.sqlite"
        os.environ["EXAMPLE_BROKER"] = arguments.broker or f"sqla+sqlite:///{folder}/broker.sqlite"
        os.environ["EXAMPLE_NAME"] = os.path.basename(folder)
        tasks = importlib.import_module("example.reports.tasks")
        cluster.start("worker", "worker", "--concurrency", "2")
        wait_until(lambda: cluster.has_said("worker", " ready."), "the worker to start")
        for beat in ("beat1", "beat2"):
            cluster.start(beat, "beat")
            wait_until(lambda beat=beat: cluster.has_said(beat, "celery-dblock uses"), f"{beat} to start")
        try:
            for promise, kept in play(tasks, cluster):
                print(f"{'kept  ' if kept else 'BROKEN'}  {promise}", flush=True)
                all_kept &= kept
        finally:
            for customer in ("acme", "yeti", "solo"):
                tasks.unsubscribe(customer)
    return 0 if all_kept else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (DblockError, OperationalError, RuntimeError) as error:
        sys.exit(f"The example failed: {error}")
