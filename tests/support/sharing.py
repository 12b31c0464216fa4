"""Projects with shared limits, and the trials that both the tests and the benchmarks put them through."""

import itertools
import random
import time
from collections import defaultdict

from celery_dblock import Locks
from tests.support.processes import wait_for

IMPORTS = "from celery_dblock import Limit, SingletonTask, ThrottledTask\n"

TRANSFER = (
    IMPORTS
    + """
accounts = [Limit("account", key=key, concurrency=1) for key in ("source", "target")]

@app.task(name="transfer", base=ThrottledTask, bind=True, shared=False, lock_limits=accounts)
def transfer(self, source, target, number):
    began = time.monotonic()
    time.sleep(0.005)
    journal.note("transfer", accounts=[source, target], number=number, began=began)
"""
)

CHARGE = (
    IMPORTS
    + """
@app.task(name="charge", base=SingletonTask, bind=True, shared=False, acks_late=True,
          lock_key="invoice", lock_done_for="62 days", lock_on_conflict="defer")
def charge(self, invoice):
    journal.note("start", id=self.request.id)
    journal.wait_at("all sent")
    if len([note for note in journal.read() if note["event"] == "start"]) == 1:
        raise ConnectionError("the card was declined")
    journal.note("charged", id=self.request.id)
    return "charged"
"""
)


def limited(name, limits, base="ThrottledTask", options=""):
    """The source of a task like `job`'s. Its limits and further options are source too."""
    return f"""{IMPORTS}
@app.task(name={name!r}, base={base}, bind=True, shared=False, lock_limits=[{limits}], {options})
def {name}(self, key=None, seconds=0, gate=None, value=None, fail=0):
    return journal.work(self, key, seconds, gate, value, fail)
"""


def send_transfers(project, count, accounts=20):
    """Return when each was sent."""
    generator, sent = random.Random(1), []
    for number in range(count):
        sent.append(time.monotonic())
        project.transfer.delay(*generator.sample(range(accounts), 2), number)
    return sent


def overlaps(transfers):
    runs = defaultdict(list)
    for note in transfers:
        for account in note["accounts"]:
            runs[account].append((note["began"], note["at"]))
    return sum(later[0] < earlier[1] for each in runs.values() for earlier, later in itertools.pairwise(sorted(each)))


def charge_many_times(project, duplicates):
    """The first run fails. Afterwards the message that succeeded is handed back. Returns the results, and its id."""
    results = [project.charge.delay(7) for _ in range(duplicates + 1)]
    wait_for(lambda: Locks(project.app).status("charge:7").waiting == duplicates, "the duplicates to be parked")
    project.journal.open("all sent")
    wait_for(lambda: all(result.ready() for result in results), "the duplicates to end")
    [charged] = project.notes("charged")
    project.charge.apply_async([7], task_id=charged["id"], headers={"dblock_notes": '{"resumed": true}'})
    wait_for(lambda: f"charge[{charged['id']}] dropped" in project.logs, "the copy to be dropped")
    return results, charged["id"]
