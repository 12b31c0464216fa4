"""The source of the project that suffers the faults."""

from tests.support.project import in_processes

TTL = 2

# For each task: its concurrency, its interval in seconds, and its rate as starts a second.
LIMITS = {
    "mutex": (1, None, None),
    "pair": (2, None, None),
    "roomy": (3, None, 60),
    "spaced": (1, 1, None),
    "paced": (None, None, 3),
    "merged": (1, None, None),
    "hurried": (1, None, None),
    "crowded": (40, None, None),
    "ordered": (1, None, None),
    "relay": (1, None, None),
    "charge": (1, None, None),
}

# Two tasks share these limits, and list them in opposite orders. The arguments of their calls say what they cost.
SHARERS = ["reader", "writer"]
SLOTS, TOKENS_A_SECOND, WRITER_WEIGHT = 3, 12, 3

# These have a worker each, on a queue of their name. It is never stopped, and it waits longer for the store.
OWN_WORKERS = {"hurried": {"concurrency": 2}, "crowded": {"pool": "gevent", "concurrency": 200}}
OWN_WORKERS["relay"] = {"concurrency": 2}

RELAY_TTL = 60
"""A wake-up that is lost leaves a lock idle for its lease or ``dblock_max_delay``. Both are long for the relay."""

SOFT_TIME_LIMIT = 4

# The seconds that may lie between two slots of each entry. "tick" is in beat_schedule, and the others are stored. The
# arguments of "edited" keep changing, as does the period of "switched". "rested" is paused now and then.
GAPS = {"tick": {1}, "edited": {1}, "switched": {1, 2}, "rested": {1}}

SOURCE = (
    f"SOFT_TIME_LIMIT, RELAY_TTL = {SOFT_TIME_LIMIT}, {RELAY_TTL}"
    + f"\nSLOTS, TOKENS_A_SECOND, WRITER_WEIGHT = {SLOTS}, {TOKENS_A_SECOND}, {WRITER_WEIGHT}"
    + """
import sys
from celery.exceptions import SoftTimeLimitExceeded
from celery_dblock import Limit, SingletonTask, ThrottledTask

app.conf.dblock_timeout = int(os.environ.get("STORE_TIMEOUT", 2))
if any(argument.endswith("-relay") for argument in sys.argv):
    app.conf.dblock_max_delay = RELAY_TTL // 2
app.conf.task_routes = {name: {"queue": f"{app.main}-{name}"} for name in ("hurried", "crowded", "relay")}

def work(self, key, seconds, fails, **more):
    about = {"run": os.urandom(6).hex(), "task": self.name, "id": self.request.id, "key": key, **more}
    about["asked"] = self.request.asked
    journal.note("start", wall=time.time(), token=self.lease.token, retries=self.request.retries, **about)
    until = time.monotonic() + seconds
    try:
        while time.monotonic() < until:
            time.sleep(min(0.1, seconds))
            before = time.monotonic()
            if not self.lease.lost:
                journal.note("holding", until=before, run=about["run"])
    except SoftTimeLimitExceeded:
        if seconds < SOFT_TIME_LIMIT:
            raise
    journal.note("end", run=about["run"])
    if self.request.retries < fails:
        raise self.retry(countdown=0)

for name, options in {
    "mutex": dict(base=SingletonTask, lock_on_conflict="defer"),
    "pair": dict(base=ThrottledTask, lock_concurrency=2),
    "roomy": dict(base=ThrottledTask, lock_concurrency=3, lock_rate="60/s"),
    "spaced": dict(base=SingletonTask, lock_interval=1, lock_on_conflict="drop"),
    "paced": dict(base=ThrottledTask, lock_rate="3/s"),
    "merged": dict(base=SingletonTask, lock_on_conflict="coalesce"),
    "hurried": dict(base=SingletonTask, lock_on_conflict="defer", soft_time_limit=SOFT_TIME_LIMIT),
    "crowded": dict(base=ThrottledTask, lock_concurrency=40, lock_ttl=30, lock_on_store_error="run"),
    "ordered": dict(base=SingletonTask, lock_ordered=True),
    "relay": dict(base=SingletonTask, lock_on_conflict="defer", lock_ttl=RELAY_TTL),
}.items():
    app.task(work, name=name, bind=True, lock_key="key", shared=False, **options)

tokens = Limit("tokens", rate=f"{TOKENS_A_SECOND}/s", cost=lambda estimate, **_: estimate)
tenant = Limit("tenant", key="key", concurrency=lambda key, **_: 1)

def share(self, key, seconds, fails, estimate, backs_off):
    if backs_off and not (journal.folder / f"gate-{self.request.id}").exists():
        journal.open(self.request.id)
        self.lease.settle(tokens, 0)
        raise self.back_off(1, limit=tokens)
    self.lease.settle(tokens, cost := estimate - estimate // 3)
    work(self, key, seconds, fails, cost=cost, charged_at=self.lease._keeper.at("tokens").holder.token)

for name, limits in {
    "reader": [Limit("slots", concurrency=SLOTS), tokens, tenant],
    "writer": [tenant, tokens, Limit("slots", concurrency=SLOTS, cost=WRITER_WEIGHT)],
}.items():
    app.task(share, name=name, bind=True, base=ThrottledTask, lock_limits=limits, shared=False)

app.task(work, name="charge", bind=True, base=SingletonTask, lock_key="key", lock_done_for="1 day",
         lock_on_conflict="defer", shared=False)

@app.task(name="tick", bind=True, shared=False)
def tick(self, edit=None):
    headers = self.request.headers
    journal.note("slot", slot=headers["dblock_slot"], entry=headers["dblock_entry"], id=self.request.id)

@app.task(name="bystander", bind=True, shared=False)
def bystander(self):
    journal.note("bystander", id=self.request.id)

app.conf.beat_schedule["tick"] = {"task": "tick", "schedule": 1, "options": {"dblock_catchup": "all"}}
"""
    + in_processes("""
# No key here is as busy as those that the store edits itself, so have it edit all that it can.
from celery_dblock.locks import shortcuts
shortcuts.is_busy = lambda *_: True

@signals.task_prerun.connect
def note_when_asked(task, **_):
    task.request.asked = time.monotonic()

@signals.task_success.connect
def note_when_done(sender, **_):
    from celery_dblock import StoreUnavailable
    from celery_dblock.locks.records import read_lock
    from celery_dblock.stores.connect import store_for
    try:
        if sender.name == "charge" and read_lock(store_for(app), f"charge:{sender.request.args[0]}").record.done:
            journal.note("done", key=sender.request.args[0])
    except StoreUnavailable:
        pass
""")
)

BROKEN = """
from celery_dblock.beat import pauses as entry_pauses, visits
from celery_dblock.locks import lease
from celery_dblock.policy import concurrency, done, interval, lanes, pauses, rate

concurrency.check = interval.check = rate.check = done.check = lanes.check = pauses.check = lambda *_: None
lease.Lease.token = property(lambda self: self._keeper.holder.token // 10**6 * 10**6)
entry_pauses.covers = lambda *_: False
entry_pauses.due = lambda ledger, timetable, start, end, _: timetable.due(start, end)
visits._starting_point = lambda record, entry: max(record.cursor - 10**6 * (os.urandom(1)[0] < 100), 1)
"""
"""Takes out the limits, the tokens' order and the slots' bookkeeping, for the checker to notice."""

LOST_WAKE_UP = """
from celery_dblock.policy import record

record.PARTS -= {"lanes"}
"""
"""A lock's record no longer lists the lanes that wait, so a release wakes none."""

SLEEPING_WAITERS = """
from celery_dblock.tasks import parking
from celery_dblock.worker.intake import Intake

park = parking.wait_in_store
parking.wait_in_store = lambda *arguments: time.sleep(3) or park(*arguments)
Intake._sure_to_wait = lambda *_: None
"""
"""A call that must wait keeps its pool slot for a while."""
