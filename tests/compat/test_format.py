"""Records as released versions wrote them. Add samples for a new format, and never change these."""

import json

import pytest

from celery_dblock import LockBusy, lock
from celery_dblock.beat import ledger
from celery_dblock.policy.record import LockRecord
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.rules import as_rule

NOW, LATER = 1_800_000_000_000_000, 4_000_000_000_000_000

LOCK_1 = {
    "holders": [[LATER, "owner", NOW, "running", "0.0", "host", 42, 1, False]],
    "endings": [[LATER, "ended", "1.0", NOW]],
    "start": [LATER, NOW, 600_000_000, "running"],
    "windows": [[LATER, 100, 60_000_000, [[NOW, 3]]]],
    "line": [LATER, NOW, NOW + 2, NOW + 1, NOW, 20, 100_000],
    "queued": [LATER, "unique"],
    "pending": [LATER, "coalesced"],
    "burst": [LATER, "latest", NOW, NOW + 5],
    "overdue": [LATER, "sealed"],
    "ousted": [LATER, NOW - 1],
}
ENTRY_1 = {
    "cursor": NOW,
    "sent": NOW,
    "fingerprint": "0123456789abcdef",
    "queue": "celery",
    "spent": ["7 0 0123456789abcdef"],
    "edit": ["fedcba9876543210", NOW],
    "expires": LATER,
    "claims": [[NOW, "second", NOW + 4, 2]],
    "contests": [[NOW, "first", LATER]],
}


def test_a_lock_of_format_1_opens_whole():
    state = LockRecord(LOCK_1, NOW)
    assert json.loads(json.dumps(state.encode(NOW)[0])) == LOCK_1
    assert (state.holders[0].token, state.holders[0].task_id, state.holders[0].pid) == (NOW, "running", 42)
    assert (state.start.interval, state.windows[0].starts, state.line.next_turn) == (600_000_000, 100, NOW + 2)
    assert (state.burst.due, state.endings[0].attempt, state.ousted.token) == (NOW + 5, "1.0", NOW - 1)


def test_an_entry_of_format_1_opens_whole():
    wins, data, _ = as_rule(ledger.Ledger, ledger.accept_message, NOW, "first")(ENTRY_1 | {"later": 1}, NOW)
    assert (wins, json.loads(json.dumps(data))) == (True, ENTRY_1 | {"claims": [], "later": 1})
    assert as_rule(ledger.Ledger, ledger.accept_message, NOW, "second")(ENTRY_1, NOW)[0] is False


@pytest.mark.parametrize("kind", ["redis", "sqlite"])
def test_format_1_is_found_where_it_was_put(kind, servers, make_app):
    app, body = make_app(kind, dblock_namespace="a b"), json.dumps({"format": 1, "holders": LOCK_1["holders"]})
    if kind == "redis":
        client = servers[kind].client(db=int(app.conf.dblock_backend.rpartition("/")[2]))
        client.set("dblock:a%20b:lock:key", f"{NOW} {LATER} {body}")
    else:
        with store_for(app).backend._sessions._engine().connect() as connection:
            connection.exec_driver_sql("CREATE TABLE celery_dblock (name BLOB PRIMARY KEY, version, expires, body)")
            connection.exec_driver_sql(
                "INSERT INTO celery_dblock VALUES (?, ?, ?, ?)", (b"a%20b:lock:key", NOW, LATER, body)
            )
    with pytest.raises(LockBusy, match="task running"), lock("key", app=app):
        pass
