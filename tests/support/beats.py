"""Source for projects with schedules, and faults to put in a beat's way."""

import itertools
from datetime import datetime

from tests.support.processes import wait_for
from tests.support.project import in_processes

FAULTS = in_processes("""
from celery_dblock.beat.sender import Sender
real_send = Sender.send

def send(self, entry, slot, token):
    # Whichever replica takes the file suffers the fault that it names, once.
    try:
        os.rename(journal.folder / "fault", taken := journal.folder / token)
    except FileNotFoundError:
        return real_send(self, entry, slot, token)
    fault = taken.read_text()
    journal.note("fault", fault=fault)
    if fault == "failed publish":
        self._producer.publish = lambda *_, **__: os.read(-1, 1)
    elif fault == "stall":
        journal.wait_at("stall")
    result = None if fault == "kill before publish" else real_send(self, entry, slot, token)
    if fault.startswith("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    return result

Sender.send = send
""")

SKEW = """
if skew := os.environ.get("SKEW"):
    import time_machine
    time_machine.travel(time.time() + float(skew)).start()
"""


def every(seconds, task="job", name="entry", kwargs=None, **options):
    entry = {"task": task, "schedule": seconds, "kwargs": kwargs or {}, "options": options}
    return f"\napp.conf.beat_schedule[{name!r}] = {entry!r}\n"


def inject(project, fault):
    before = len(project.notes("fault"))
    (project.folder / "next-fault").write_text(fault)
    (project.folder / "next-fault").rename(project.folder / "fault")
    project.wait("fault", before + 1)


def slots_run(project, **wanted):
    return sorted(datetime.fromisoformat(note["slot"]) for note in project.notes("start", **wanted))


def gaps(slots):
    return [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(slots)]


def more_runs(p, count, **wanted):
    p.wait("start", len(p.notes("start", **wanted)) + count, **wanted)


def assert_each_slot_runs_once(p, period=1, **wanted):
    """A slot that was taken over runs after later ones, so a gap is only final once it has had time to close."""
    last = slots_run(p, **wanted)[-1]

    def so_far():
        return gaps([slot for slot in slots_run(p, **wanted) if slot <= last])

    wait_for(lambda: max(so_far()) <= period, "every slot to run")
    assert set(so_far()) == {period}
