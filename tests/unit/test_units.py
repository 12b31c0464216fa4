from datetime import timedelta

import pytest

from celery_dblock.util.units import DAY, HOUR, MINUTE, SECOND, parse_duration, parse_rate


@pytest.mark.parametrize(
    "spelling",
    [
        5400,
        5400.0,
        timedelta(minutes=90),
        "5400",
        " 90m ",
        "90 Minutes",
        "1.5h",
        "1h30m",
        "1 hr 30 min",
        "PT1H30M",
        "pt90m",
    ],
)
def test_durations_are_read_as_people_type_them(spelling):
    assert parse_duration(spelling) == 90 * MINUTE


@pytest.mark.parametrize(
    "wrong",
    [0, -1, "-1", True, None, "", "m", "10x", "1h 30", "P1M", "PT", "P", float("nan"), float("inf"), [1], "1e400"],
)
def test_other_durations_are_refused_with_a_remedy(wrong):
    with pytest.raises(ValueError, match="give"):
        parse_duration(wrong)


@pytest.mark.parametrize(
    ("spelling", "rate"),
    [
        ("100/m", (100, MINUTE)),
        ("1 / Minute", (1, MINUTE)),
        ("1 per hour", (1, HOUR)),
        ("5/10m", (5, 10 * MINUTE)),
        ("1/day", (1, DAY)),
        ("10", (10, SECOND)),
        (10, (10, SECOND)),
        ("0.5/s", (1, 2 * SECOND)),
        ("2.5/s", (2, 800_000)),
        ("1000000000/h", (10**9, HOUR)),
    ],
)
def test_rates_are_read_as_people_type_them(spelling, rate):
    assert parse_rate(spelling) == rate


@pytest.mark.parametrize("wrong", [0, "0/s", "-1/s", "5/", "/m", "5/0s", "5/fortnight", True, "many"])
def test_other_rates_are_refused_with_a_remedy(wrong):
    with pytest.raises(ValueError, match="100/m"):
        parse_rate(wrong)
