"""Background timers."""

import threading
import time

from celery_dblock.threads import Timer
from tests.support.racing import race


def test_a_timer_never_oversleeps_a_job_that_is_due_at_once_or_nearly():
    def run_jobs(*_):
        timer = Timer(most_runners=1)
        for number in range(20_000):
            done = threading.Event()
            timer.set(done.set, time.monotonic() + number % 100 * 1e-6)
            assert done.wait(30), f"job {number} never ran"

    # A timer's threads last as long as their process, so it gets a process of its own.
    race(1, run_jobs)
