"""Log records."""

import logging

import pytest

from celery_dblock import LockBusy, SingletonTask
from tests.support.racing import as_task


def test_each_decision_is_one_record_with_stable_fields(app, dblock, caplog):
    caplog.set_level(logging.DEBUG, "celery_dblock")
    task = as_task(
        app, lambda: None, name="task", base=SingletonTask, lock_name="a\nb", lock_interval=60, lock_on_conflict="drop"
    )
    first = task.apply()
    with pytest.raises(LockBusy):
        task()
    records = [record for record in caplog.records if vars(record).get("key") == "a\nb"]
    assert [(record.action, record.levelname) for record in records] == [
        ("acquired", "DEBUG"),
        ("released", "DEBUG"),
        ("dropped", "INFO"),
    ]
    assert (records[-1].task, records[-1].reason, records[-1].holder) == ("task", "interval", first.id)
    assert records[-1].getMessage() == rf"task[-] dropped on a\nb: the interval has not passed (task {first.id})"
