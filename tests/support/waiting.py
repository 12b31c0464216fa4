"""What tests of parked calls share."""

import json

from celery_dblock import Locks
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import SECOND
from celery_dblock.waiting.calls import Arrival, Calls
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import Call, Lane, State, new_place, route_of
from tests.support.processes import wait_for
from tests.support.project import in_processes, job

NOW = 1_900_000_000 * SECOND
SECRET = "the argument"

MUTEX = job(lock_key=[], lock_on_conflict="defer")
PLAIN = job("plain", base=None)

QUORUM = """
app.conf.update(task_default_queue_type="quorum", task_default_exchange_type="topic")
"""

COUNT_PUBLISHES = in_processes("""
    @signals.before_task_publish.connect
    def note_publish(headers, **_):
        journal.note("published", id=headers["id"])
""")

COUNT_DEFERRALS = in_processes("""
    from celery_dblock.signals import task_deferred

    @task_deferred.connect
    def note_deferral(task_id, reason, delay, **_):
        journal.note("deferred", id=task_id, reason=reason, delay=delay)
""")


def park(app, key, count, queue="q", since=NOW):
    """Put calls into the store as a worker would."""
    route = route_of("broker", queue)
    message = RawMessage(json.dumps([[SECRET], {}, {}]).encode(), "application/json", "utf-8", {}, {}, "", queue)
    for number in range(count):
        place, task_id = new_place(since + number * SECOND), f"{key}/{queue}/{number}"
        call = Call(State.WAITING, Lane((key,), route), place, task_id, "job", queue, route)
        Calls(store_for(app)).park([Arrival(call, message, call.id)])


def parked(project, count, key="job"):
    """Wait until exactly so many calls are parked for a key."""
    wait_for(lambda: Locks(project.app).status(key).waiting == count, f"{count} calls to be parked for {key}")


def started(project, **wanted):
    """The values of the calls that have started, in the order of their admission."""
    return [note["value"] for note in sorted(project.notes("start", **wanted), key=lambda note: note["token"])]


def is_tidy(app):
    """Whether the store has nothing left of any parked call."""
    collections = store_for(app).collections
    return not any(collections.first(collections.named(name).starting_with("")) for name in ("calls", "call-names"))
