"""One lock's record and a clock, for testing the pure rules."""

import json

from celery_dblock.locks import holders, marks, rules
from celery_dblock.locks.calls import Call
from celery_dblock.locks.state import LockState


class Key:
    """One record and a clock. Each rule's data goes through JSON, as in a store."""

    def __init__(self, limits):
        self.limits, self.now = limits, 10**15
        self.body, self.expires, self.writes, self.calls = "{}", 0, 0, 0

    def apply(self, change, *arguments):
        self.now += 1
        data = json.loads(self.body) if self.expires > self.now else {}
        verdict, data, expires = LockState.rule(change, *arguments)(data, self.now)
        if data is not None:
            self.body, self.expires, self.writes = json.dumps(data), expires, self.writes + 1
        return verdict

    def call(self, policy="drop", **fields):
        self.calls += 1
        return Call(
            self.limits, policy, f"owner{self.calls}", **{"task_id": f"id{self.calls}", "queues": True, **fields}
        )

    def admit(self, call=None):
        return self.apply(rules.admit, call or self.call(), "host", 1)

    def release(self, grant, outcome="result"):
        return self.apply(holders.hand_back, grant.holder, outcome)

    def send(self, rule, task_id, **fields):
        return self.apply(rule, marks.Sending(self.limits, task_id, 0, **fields))
