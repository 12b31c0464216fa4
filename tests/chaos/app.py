"""The source of the project that suffers the faults."""

TTL = 2

# For each task: its concurrency, its interval in seconds, and its rate as starts a second.
LIMITS = {
    "mutex": (1, None, None),
    "pair": (2, None, None),
    "spaced": (1, 1, None),
    "paced": (None, None, 3),
    "merged": (1, None, None),
}

SOURCE = """
from celery_dblock import SingletonTask, ThrottledTask

def work(self, key, seconds, fails):
    about = {"run": os.urandom(6).hex(), "task": self.name, "id": self.request.id, "key": key}
    journal.note("start", wall=time.time(), token=self.lease.token, retries=self.request.retries, **about)
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(min(0.1, seconds))
        before = time.monotonic()
        if not self.lease.lost:
            journal.note("holding", until=before, run=about["run"])
    if self.request.retries < fails:
        raise self.retry(countdown=0)

for name, options in {
    "mutex": dict(base=SingletonTask, lock_on_conflict="defer"),
    "pair": dict(base=ThrottledTask, lock_concurrency=2),
    "spaced": dict(base=SingletonTask, lock_interval=1, lock_on_conflict="drop"),
    "paced": dict(base=ThrottledTask, lock_rate="3/s"),
    "merged": dict(base=SingletonTask, lock_on_conflict="coalesce"),
}.items():
    app.task(work, name=name, bind=True, lock_key="key", shared=False, **options)

@app.task(name="tick", bind=True, shared=False)
def tick(self):
    journal.note("slot", slot=self.request.headers["dblock_slot"], id=self.request.id)

app.conf.beat_schedule["tick"] = {"task": "tick", "schedule": 1, "options": {"dblock_catchup": "all"}}
"""

BROKEN = """
from celery_dblock.beat import ledger
from celery_dblock.locks import lease
from celery_dblock.policy import concurrency, interval, rate

concurrency.check = interval.check = rate.check = lambda *_: None
lease.Lease.token = property(lambda self: self._keeper.holder.token // 10**6 * 10**6)
ledger._starting_point = lambda record, entry: max(record.cursor - 10**6 * (os.urandom(1)[0] < 100), 1)
"""
"""Takes out the limits, the tokens' order and the slots' bookkeeping, for the checker to notice."""
