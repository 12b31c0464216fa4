"""Headers that are not as we wrote them."""

import pytest

from celery_dblock import ConfigurationError, SingletonTask
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest

SLOT = "2030-01-31T09:00:00+00:00"
MALFORMED = [
    *({"dblock_notes": notes} for notes in ("{", "[]", 5, '{"turn": [1]}', '{"turn": "abc"}', '{"outages": "x"}')),
    {"dblock_notes": "[" * 100_000},
    *({"dblock_slot": slot} for slot in ("soon", "2030-01-31T09:00", 5, "")),
    {"dblock_token": "a"},
    {"dblock_token": "a", "dblock_entry": "entry"},
    {"dblock_token": ["a"], "dblock_entry": "entry", "dblock_slot": SLOT},
]


@pytest.fixture
def task(app):
    return as_task(app, lambda: "ran", base=SingletonTask)


@pytest.mark.parametrize("headers", MALFORMED, ids=lambda headers: str(headers)[:50])
def test_a_malformed_header_fails_the_call_with_a_clear_error(task, headers):
    with pytest.raises(ConfigurationError, match=f"The header {next(iter(headers))}") as caught:
        task.apply(headers=headers).get()
    assert len(str(caught.value)) < 300


@pytest.mark.parametrize("slot", [SLOT, "2030-01-31T09:00Z", " 2030-01-31 10:00+01:00", "2030-01-31t09:00z"])
def test_a_slot_may_be_spelled_in_any_iso_form(task, slot):
    assert task.apply(headers={"dblock_slot": slot}).get() == "ran"
