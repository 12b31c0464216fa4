"""An app whose messages are caught and delivered by hand, and whose store is read and written behind its back.

It uses only what is public, so that it works with any release.
"""

import contextlib
import json
import sqlite3

import redis
from celery import Celery
from celery.app.trace import trace_task
from celery.signals import before_task_publish

from celery_dblock import SingletonTask, signals
from tests.support.commands import run_json
from tests.support.racing import as_task

_TABLE = """CREATE TABLE IF NOT EXISTS celery_dblock (
    name BLOB NOT NULL PRIMARY KEY, version BIGINT NOT NULL, expires BIGINT NOT NULL, body TEXT NOT NULL
)"""


class Stage(contextlib.ExitStack):
    def __init__(self, url):
        super().__init__()
        self.url, self.messages, self._outcome = url, [], None
        self.app = self.enter_context(Celery(set_as_current=False, broker="memory://"))
        self.app.conf.update(dblock_backend=url, dblock_namespace="a b", dblock_ttl="1h", result_expires=None)
        self.during_run = lambda task: None
        for signal, receiver in {
            before_task_publish: self._on_publish,
            signals.task_dropped: lambda reason, holder, **_: self._note("dropped", reason, holder),
            signals.task_deferred: lambda reason, holder, **_: self._note("deferred", reason, holder),
        }.items():
            signal.connect(receiver, weak=False)
            self.callback(signal.disconnect, receiver)

    def define(self, base=SingletonTask, **options):
        def job(task, tenant="acme"):
            self._note("ran")
            during_run, self.during_run = self.during_run, lambda task: None
            during_run(task)

        self.task = as_task(self.app, job, name="job", bind=True, base=base, **options)

    def deliver(self, message):
        """Handle a message, or a bare task id, as a worker would. Returns what became of it."""
        message = {"id": message, "retries": 0, "headers": {}} if isinstance(message, str) else message
        request, self._outcome = {**message, "delivery_info": {"exchange": "", "routing_key": "celery"}}, None
        trace_task(self.task, message["id"], (), {}, request, app=self.app)
        return self._outcome

    def command(self, *arguments):
        """The JSON that a command prints, without the fields that the first release did not have."""
        answer = run_json(self.app, *arguments)
        for each in answer if isinstance(answer, list) else [answer]:
            assert (each.pop("waiting", 0), each.pop("oldest_waiting", None)) == (0, None)
            for name in ("task", "source", "paused", "schedule", "timezone"):
                each.pop(name, None)
        return answer

    def snapshot(self):
        """The stored records and the messages sent so far. The items of collections are left out."""
        if self.url.startswith("redis"):
            with redis.Redis.from_url(self.url, protocol=2, decode_responses=True) as client:
                keys = [key for key in client.keys("*") if not key.startswith("dblock:{")]
                rows = [(key.removeprefix("dblock:"), *client.get(key).split(" ", 2)) for key in keys]
        else:
            with self._file() as file:
                query = (
                    "SELECT CAST(name AS TEXT), version, expires, body FROM celery_dblock WHERE NOT instr(name, x'00')"
                )
                rows = file.execute(query).fetchall()
        records = {
            key: {"version": int(version), "expires": int(expires), "body": json.loads(body)}
            for key, version, expires, body in rows
            if body
        }
        return {"records": records, "messages": list(self.messages)}

    def plant(self, records):
        for key, record in records.items():
            row = (record["version"], record["expires"], json.dumps(record["body"]))
            if self.url.startswith("redis"):
                with redis.Redis.from_url(self.url, protocol=2) as client:
                    client.set(f"dblock:{key}", " ".join(map(str, row)))
            else:
                with self._file() as file:
                    file.execute(_TABLE)
                    file.execute("INSERT INTO celery_dblock VALUES (?, ?, ?, ?)", (key.encode(), *row))

    def _file(self):
        return contextlib.closing(sqlite3.connect(self.url.removeprefix("sqlite:///"), isolation_level=None))

    def _on_publish(self, headers, **_):
        ours = {name: value for name, value in headers.items() if name.startswith(("dblock_", "celery_beat_"))}
        self.messages.append({"id": headers["id"], "retries": headers["retries"], "headers": ours})

    def _note(self, *outcome):
        self._outcome = list(outcome)
