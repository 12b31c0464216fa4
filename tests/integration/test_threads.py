"""Background timers."""

import subprocess
import sys
import threading
import time

from celery_dblock.util.threads import Timer
from tests.support.racing import race


def test_a_timer_never_oversleeps_a_job_that_is_due_at_once_or_nearly():
    def run_jobs(*_):
        timer = Timer(most_runners=1)
        for number in range(20_000):
            done = threading.Event()
            timer.schedule(done.set, time.monotonic() + number % 100 * 1e-6)
            assert done.wait(30), f"job {number} never ran"

    # A timer's threads last as long as their process, so it gets a process of its own.
    race(1, run_jobs)


def test_under_gevent_a_background_job_can_wait_for_a_lock_of_the_main_thread():
    script = """
from gevent import monkey; monkey.patch_all()
import threading, time
from celery_dblock.util.threads import heartbeat
mutex, seen = threading.Lock(), []
with mutex:
    heartbeat.schedule(lambda: seen.append("waiting") or seen.append(mutex.acquire()), 0)
    while not seen:
        time.sleep(0.2)
    time.sleep(0.2)
while len(seen) < 2:
    time.sleep(0.01)
print(seen)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "['waiting', True]\n"
