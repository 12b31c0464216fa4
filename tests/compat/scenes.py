"""Situations that between them use every part of a record and every header.

A scene's `write` brings the situation about, and returns a snapshot of it. Its `read` runs on another store, in which
a snapshot has been planted, and returns what the code makes of it.
"""

from datetime import timedelta
from typing import ClassVar

from celery.schedules import crontab, schedule, solar

from celery_dblock import ThrottledTask, lock
from celery_dblock.beat import Scheduler
from tests.support.processes import free_port, wait_for

BY_TENANT = {"lock_key": "tenant", "lock_on_conflict": "drop"}


class Scene:
    options: ClassVar = BY_TENANT

    def __init__(self, stage):
        self.stage = stage
        stage.define(**self.options)

    def while_first_runs(self, action):
        snapshots = []
        self.stage.during_run = lambda task: (action(task), snapshots.append(self.stage.snapshot()))
        self.stage.deliver("first")
        return snapshots[0]

    def read(self, messages):
        stage = self.stage
        return {
            "list": stage.command("list"),
            "show": stage.command("show", "job:acme"),
            "a new call": stage.deliver("new"),
            "the messages": [stage.deliver(message) for message in messages],
            "sent again": stage.messages,
            "release": stage.command("release", "job:acme", "--reset", "--yes"),
            "list afterwards": stage.command("list"),
        }


class RunningWithACopyWaiting(Scene):
    def write(self):
        return self.while_first_runs(lambda task: self.stage.deliver("first"))


class HeldOutsideATask(Scene):
    def write(self):
        with lock("job:acme", app=self.stage.app):
            return self.stage.snapshot()


class FreedByHand(Scene):
    def write(self):
        return self.while_first_runs(lambda task: task.unlock("acme"))


class FinishedWithinItsInterval(Scene):
    options: ClassVar = {**BY_TENANT, "lock_interval": "1h"}

    def write(self):
        self.stage.deliver("first")
        return self.stage.snapshot()

    def read(self, messages):
        return super().read(["first"])


class Retried(Scene):
    options: ClassVar = {**BY_TENANT, "lock_interval": "1h"}

    def write(self):
        self.stage.during_run = lambda task: task.retry(countdown=0, serializer="json")
        self.stage.deliver("first")
        return self.stage.snapshot()


class WaitingForARate(Scene):
    options: ClassVar = {"base": ThrottledTask, "lock_key": "tenant", "lock_rate": "1/h"}

    def write(self):
        self.stage.deliver("first")
        self.stage.deliver("second")
        return self.stage.snapshot()

    def read(self, messages):
        stage = self.stage
        return {"show": stage.command("show", "job:acme"), "second": stage.deliver(messages[0]), "sent": stage.messages}


class UniqueAndQueued(Scene):
    options: ClassVar = {**BY_TENANT, "lock_unique": True}

    def write(self):
        self.stage.task.apply_async(task_id="first")
        return self.stage.snapshot()

    def read(self, messages):
        return {"delay() returns": self.stage.task.delay().id, **super().read(messages)}


class Coalesced(Scene):
    options: ClassVar = {**BY_TENANT, "lock_on_conflict": "coalesce"}

    def write(self):
        return self.while_first_runs(lambda task: self.stage.deliver("second"))


class Debounced(Scene):
    options: ClassVar = {**BY_TENANT, "lock_debounce": "1h"}

    def write(self):
        for task_id in ("first", "second"):
            self.stage.task.apply_async(task_id=task_id)
        return self.stage.snapshot()

    def read(self, messages):
        return {"the messages first": [self.stage.deliver(message) for message in messages], **super().read([])}


class DebouncedUpToTheMaximum(Debounced):
    options: ClassVar = {**BY_TENANT, "lock_debounce": 1e-6, "lock_debounce_max": 1e-6}

    def read(self, messages):
        return self.stage.deliver(messages[0])


class DeferredInAnOutage(Scene):
    def write(self):
        conf = self.stage.app.conf
        conf.update(dblock_backend=f"redis://127.0.0.1:{free_port()}", dblock_timeout=0.05)
        self.stage.deliver("first")
        self.stage.deliver(self.stage.messages[0])
        return {"records": {}, "messages": self.stage.messages}

    def read(self, messages):
        return self.stage.deliver(messages[-1])


class SlotSent(Scene):
    options: ClassVar = {**BY_TENANT, "lock_interval": "1h"}

    def __init__(self, stage):
        super().__init__(stage)
        stage.app.conf.beat_schedule = {"entry": {"task": "job", "schedule": 0.2}}

    def write(self):
        scheduler = Scheduler(self.stage.app)
        wait_for(lambda: scheduler.tick() >= 0 and self.stage.messages)
        scheduler.close()
        self.stage.deliver(self.stage.messages[-1])
        return self.stage.snapshot() | {"messages": self.stage.messages[-1:]}

    def read(self, messages):
        return {"schedule": self.stage.command("schedule", "--next", "2"), **super().read(messages)}


class SlotThatCatchesUp(SlotSent):
    def write(self):
        self.stage.app.conf.beat_schedule["entry"]["options"] = {"dblock_catchup": "all"}
        return super().write()


SCENES = {
    scene.__name__: scene
    for scene in list(globals().values())
    if isinstance(scene, type) and issubclass(scene, Scene) and scene is not Scene
}


def fingerprints(stage):
    """Replicas tell by these whether they have the same schedule for an entry."""
    schedules = {
        "interval": 3600,
        "relative": schedule(timedelta(days=1), relative=True),
        "fixed time": crontab(30, 2, "mon-fri"),
        "elapsed time": crontab("*/15", 2),
        "solar": solar("sunrise", 51.48, 0),
    }
    stage.app.conf.timezone = "Europe/Paris"
    stage.app.conf.beat_schedule = {name: {"task": "job", "schedule": each} for name, each in schedules.items()}
    scheduler = Scheduler(stage.app)
    wait_for(lambda: scheduler.tick() >= 0 and len(stage.snapshot()["records"]) == len(schedules))
    scheduler.close()
    return {key: record["body"]["fingerprint"] for key, record in stage.snapshot()["records"].items()}


def upkeep(stage):
    """The JSON of the commands that no record affects."""
    report = stage.command("check")
    return {"check": report | {"store": report["store"].replace(stage.url, "URL")}, "prune": stage.command("prune")}
