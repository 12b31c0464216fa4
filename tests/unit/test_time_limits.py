"""How much of a time limit the store may use."""

from types import SimpleNamespace

import pytest

from celery_dblock.stores import retrying
from celery_dblock.tasks.time_limits import TimeLimit


@pytest.mark.parametrize(
    ("limit", "deferrals", "seconds"), [(10, 0, 1), (10, 9, 2), (600, 9, 60), (1, 1, 0.2), (1, 9, 0.5)]
)
def test_the_admissions_share_grows_with_each_deferral_but_stays_small(limit, deferrals, seconds, monkeypatch):
    monkeypatch.setattr(retrying, "time", SimpleNamespace(monotonic=lambda: 0))
    with TimeLimit(0, (limit,)).before_body(deferrals):
        assert retrying.time_allowed(3600) == pytest.approx(seconds)
