"""The demo: real workers and beats, many triggers, three tenants, two kills, and a timeline of what happened."""

import argparse
import os
import signal
import sys
import tempfile
import threading

from kombu.exceptions import OperationalError
from rich.console import Console

from celery_dblock import DblockError
from example.demo import journal, picture, report, showcase
from example.demo.cluster import Cluster
from example.demo.story import Story


def main():
    parser = argparse.ArgumentParser(prog="python -m example", description=__doc__)
    parser.add_argument("--backend", metavar="URL", help="the store for locks (default: an SQLite file)")
    parser.add_argument("--broker", metavar="URL", help="the broker (default: an SQLite file)")
    parser.add_argument("--web", action="store_true", help="keep running, with tenants, schedules and the dashboard")
    parser.add_argument("--svg", metavar="FILE", help="also save the timeline as a picture")
    arguments = parser.parse_args()
    console = Console(highlight=False, markup=False)
    # A handler that raised might do so inside a finalizer, where Python ignores it.
    interrupted = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: interrupted.set())

    app = "example.tenants" if arguments.web else "example.tasks"
    with tempfile.TemporaryDirectory(prefix="dblock-demo-") as folder, Cluster(folder, app) as cluster:
        os.environ["EXAMPLE_BACKEND"] = arguments.backend or f"sqlite:///{folder}/locks.sqlite"
        os.environ["EXAMPLE_BROKER"] = arguments.broker or f"sqla+sqlite:///{folder}/broker.sqlite"
        os.environ["EXAMPLE_NAME"] = os.path.basename(folder)
        story = Story(cluster, console, interrupted)
        story.start()
        if arguments.web:
            showcase.run(story)
            return 0
        story.play()
        notes = journal.read(folder)

    # The picture has only the report, and not the progress above it.
    console.print()
    console.record = True
    console.print(*report.timeline(notes), "", sep="\n")
    verdicts = list(report.promises(notes, story.triggers))
    for promise, kept in verdicts:
        console.print(f"{'kept  ' if kept else 'BROKEN'}  {promise}", style="green" if kept else "bold red")
    if arguments.svg:
        picture.save(console.export_text(styles=True), arguments.svg)
    return 0 if all(kept for _, kept in verdicts) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (DblockError, OperationalError, OSError, RuntimeError) as error:
        sys.exit(f"The demo failed: {error}")
