"""One lock's record and a clock, for testing the pure rules."""

import json

from celery_dblock.policy import admit, concurrency
from celery_dblock.policy.model import Attempt, Outcome, Owner, Submission
from celery_dblock.policy.record import LockRecord
from celery_dblock.stores.rules import as_rule


class Key:
    """One record and a clock. Each rule's data goes through JSON, as in a store."""

    def __init__(self, limits):
        self.limits, self.now = limits, 10**15
        self.body, self.expires, self.writes, self.calls = "{}", 0, 0, 0

    def apply(self, change, *arguments):
        self.now += 1
        data = json.loads(self.body) if self.expires > self.now else {}
        result, data, expires = as_rule(LockRecord, change, *arguments)(data, self.now)
        if data is not None:
            self.body, self.expires, self.writes = json.dumps(data), expires, self.writes + 1
        return result

    def call(self, on_conflict="drop", task_id=None, **fields):
        self.calls += 1
        task_id = task_id or f"id{self.calls}"
        return Attempt(self.limits, on_conflict, task_id, task_id, waits_in_broker=True, **fields)

    def admit(self, attempt=None, owner_id=None):
        return self.apply(admit.decide, attempt or self.call(), Owner(owner_id or f"owner{self.now}", "host", 1))

    def release(self, run, outcome=Outcome.RESULT):
        return self.apply(concurrency.release_if_held, run.holder, outcome)

    def send(self, rule, task_id, **fields):
        return self.apply(rule, Submission(self.limits, task_id, **fields))
