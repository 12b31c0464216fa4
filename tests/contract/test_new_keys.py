"""Many processes race for a key that has no record. This is slow, so CI does not repeat it on the oldest releases."""

import pytest

from celery_dblock import LockBusy, lock
from tests.support.racing import app_on, race
from tests.support.servers import REAL_STORES


@pytest.mark.parametrize("kind", REAL_STORES)
def test_sixteen_processes_racing_for_a_new_key_have_one_winner_a_round(kind, servers):
    app = app_on(servers.url(kind), dblock_timeout=60)

    def contend(_, barrier):
        won = []
        for round_ in range(500):
            barrier.wait()
            try:
                with lock(f"round {round_}", app=app, interval=3600):
                    won.append(round_)
            except LockBusy:
                pass
        return won

    assert sorted(round_ for won in race(16, contend) for round_ in won) == list(range(500))
