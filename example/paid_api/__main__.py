"""Three tenants call one paid API through two workers: a backlog, two small tenants, a 429, and a pause."""

import argparse
import signal
import sys
import time

from kombu.exceptions import OperationalError

from celery_dblock import DblockError, Locks
from example.paid_api.server import RETRY_AFTER
from example.paid_api.trial import Trial


def play(trial):
    """Yield what should have happened, and whether it did."""
    locks = Locks(trial.app)
    trial.park_backlog(100)
    print(f"bigcorp has sent 100 calls, and {locks.status('plan:bigcorp').waiting} of them are parked.")

    took = trial.time_small_tenant("solo")
    yield (
        f"solo's five calls took turns with that backlog, and finished in {took:.0f} s",
        locks.status("llm").waiting > 50,
    )

    gap = trial.time_back_off()
    yield f"after a 429 with Retry-After: {RETRY_AFTER}, no worker called for {gap:.1f} s", gap >= RETRY_AFTER

    locks.pause("plan:bigcorp")
    in_force = time.monotonic() + 2
    took = trial.time_small_tenant("acme")
    yield (
        f"while bigcorp was paused, only acme's five calls ran, in {took:.0f} s",
        not trial.api.served(in_force, "bigcorp"),
    )

    locks.resume("plan:bigcorp")
    trial.wait_until(lambda: trial.api.served(in_force, "bigcorp"), "bigcorp to go on")
    yield f"the API served {len(trial.api.served())} requests, and saw no quota exceeded", not trial.exceeded()


def main():
    parser = argparse.ArgumentParser(prog="python -m example.paid_api", description=__doc__)
    parser.add_argument("--backend", metavar="URL", help="the store for locks (default: an SQLite file)")
    parser.add_argument("--broker", metavar="URL", help="the broker (default: an SQLite file)")
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    all_kept = True
    with Trial(arguments.backend, arguments.broker) as trial:
        for promise, kept in play(trial):
            print(f"{'kept  ' if kept else 'BROKEN'}  {promise}", flush=True)
            all_kept &= kept
    return 0 if all_kept else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
    except (DblockError, OperationalError, RuntimeError) as error:
        sys.exit(f"The example failed: {error}")
