"""Keeps changing stored entries while the faults go on."""

import time
from datetime import datetime, timedelta, timezone
from functools import partial

from celery_dblock import Schedules
from tests.chaos.faults import insist

_REST_EVERY = 25
"""So many edits lie between two pauses. That is long enough for a slot, so each gap belongs to one pause."""


def edit_entries(app, history, generator, until):
    schedules = Schedules(app)

    def save(name, schedule):
        history.edits += 1
        insist(partial(schedules.save, name, "tick", schedule, args=[history.edits], options={"dblock_catchup": "all"}))

    def timed(command):
        before = time.time()
        insist(partial(command, "rested"))
        return before, time.time()

    for name in ("edited", "switched", "rested"):
        save(name, 1)
    while time.monotonic() < until:
        pause = timed(schedules.pause)
        time.sleep(2.5)
        history.rests.append((*pause, *timed(schedules.resume)))
        save(name := f"once {history.edits}", datetime.now(timezone.utc) + timedelta(seconds=generator.uniform(-1, 3)))
        history.one_offs.append(name)
        for _ in range(_REST_EVERY):
            save(*generator.choice([("edited", 1), ("switched", 1), ("switched", 2)]))
            time.sleep(generator.uniform(0, 0.4))
