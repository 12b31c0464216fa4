"""One task, unlocked and under each lock, each with a real worker of its own."""

import contextlib
import time

import psutil

from tests.support.project import Project

BARE_LIMITER = """
local count = redis.call('INCR', KEYS[1])
if count == 1 then redis.call('EXPIRE', KEYS[1], ARGV[2]) end
return count <= tonumber(ARGV[1]) and 1 or 0
"""
"""The least that a shared rate can cost: one round trip, for a fixed window, with no lease."""

_TASK = """
done = os.open(journal.folder / "done", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

@app.task(name="task", shared=False, **options)
def task(number, hold=False):
    if hold:
        journal.note("start", number=number)
        journal.wait_at(number)
    os.write(done, b".")
"""
_OURS = "from celery_dblock import SingletonTask\noptions = dict(base=SingletonTask{})"
# They never refuse a call, and all calls share the first two.
_SHARED = """
from celery_dblock import Limit, ThrottledTask
requests = Limit("requests", rate="1000000/m", concurrency=50)
tokens = Limit("tokens", rate="1000000000/m", cost=lambda number, **_: number % 500)
plan = Limit("plan", key=lambda number, **_: number % 20, concurrency=lambda number, **_: 10)
options = dict(base=ThrottledTask, lock_limits=[{}])
"""
# Merely being installed makes a worker look at each message for a slot, which the others should not pay for.
_WITHOUT_US = "from celery_dblock.worker import patches\nsignals.worker_init.disconnect(patches._on_worker_init)\n"
# Each peer keeps its first connection for good, which would leave a sender on an earlier contender's database.
_SET_UPS = {
    "unlocked": "options = {}",
    # A refusal as Celery itself offers it.
    "unlocked, raises Ignore": (
        "from celery import Task, exceptions\n"
        "class Refusing(Task):\n"
        "    def __call__(self, number, hold=False):\n"
        "        if hold and (journal.folder / 'held').exists(): raise exceptions.Ignore\n"
        "        if hold: (journal.folder / 'held').touch()\n"
        "        return self.run(number, hold)\n"
        "options = dict(base=Refusing)"
    ),
    "celery-once": (
        "from celery_once import QueueOnce\n"
        "import celery_once.backends.redis as backend; backend.redis = None\n"
        "app.conf.ONCE = {'backend': 'celery_once.backends.Redis', 'settings': {'url': app.conf.broker_url}}\n"
        "options = dict(base=QueueOnce, once={'graceful': True})"
    ),
    "celery-singleton": (
        "from celery_singleton import Singleton, backends; backends._backend = None\n"
        "app.conf.singleton_backend_url = app.conf.broker_url\n"
        "options = dict(base=Singleton)"
    ),
    "celery-heimdall": (
        "from celery_heimdall import HeimdallTask, RateLimit\n"
        "options = dict(base=HeimdallTask, heimdall={'key': 'shared', 'rate_limit': RateLimit((1_000_000, 60))})"
    ),
    "bare Lua limiter": (
        "import redis\nfrom celery import Task\n"
        f"admits = redis.Redis.from_url(app.conf.broker_url).register_script({BARE_LIMITER!r})\n"
        "class Limited(Task):\n"
        "    def __call__(self, *args):\n"
        "        return admits(['shared'], [1_000_000, 60]) and self.run(*args)\n"
        "options = dict(base=Limited)"
    ),
    "dblock, lock_rate": (
        "from celery_dblock import ThrottledTask\noptions = dict(base=ThrottledTask, lock_rate='1000000/m')"
    ),
    "dblock": _OURS.format(""),
    "dblock, lock_unique": _OURS.format(", lock_unique=True"),
    "dblock, one limit": _SHARED.format("requests"),
    "dblock, three limits": _SHARED.format("requests, tokens, plan"),
}


class Contender(contextlib.AbstractContextManager):
    def __init__(self, servers, name, store="redis"):
        is_ours = name.startswith("dblock")
        self.name = f"{name} on {store}" if is_ours else name
        source = ("" if is_ours else _WITHOUT_US) + _SET_UPS[name] + _TASK
        url = servers.url(store) if is_ours else None
        self.project = Project(source, url, servers.url("redis"), task_ignore_result=True)
        self.task = self.project.task
        self.calls = 0

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.push(self)
            self.start_worker()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.project.__exit__()

    def start_worker(self):
        self.worker = self.project.start_worker(level="WARNING")
        self.run(100)

    @property
    def done(self):
        return (self.project.folder / "done").stat().st_size

    @property
    def processor_time(self):
        """The seconds that the worker and its children have used."""
        processes = [psutil.Process(self.worker.pid), *self.worker.children()]
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    def run(self, count):
        """Tasks a second, from the first publish to the end of the last body. Each call has a key of its own."""
        target, began = self.done + count, time.perf_counter()
        for number in range(self.calls, self.calls + count):
            self.task.delay(number)
        self.calls += count
        while self.done < target:
            assert time.perf_counter() - began < 60 + count / 20, self.project.report()
            time.sleep(0.005)
        return count / (time.perf_counter() - began)
