"""Bodies that run after the task's function has returned, and leases that are used after their run."""

import asyncio
import gc

import pytest

from celery_dblock import LeaseLost, LockBusy, SingletonTask, ThrottledTask, lock
from celery_dblock.locks.records import read_lock
from celery_dblock.stores.connect import store_for
from tests.support.processes import wait_for
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest


def state(task):
    return bool(task.lock_status().holders), task.lease.token is not None


async def coroutine(self):
    await asyncio.sleep(0)
    return [state(self)]


def generator(self):
    yield state(self)


async def async_generator(self):
    await asyncio.sleep(0)
    yield state(self)


async def collect(items):
    return [item async for item in items]


BODIES = {coroutine: asyncio.run, generator: list, async_generator: lambda items: asyncio.run(collect(items))}


def define(app, function):
    return as_task(app, function, base=SingletonTask, bind=True)


@pytest.mark.parametrize("function", BODIES)
@pytest.mark.parametrize("start", [lambda task: task(), lambda task: task.apply().result], ids=["direct", "eager"])
def test_the_lock_is_held_while_the_body_runs_and_no_longer(function, start, app):
    body = start(task := define(app, function))
    with pytest.raises(LockBusy):
        task()
    assert BODIES[function](body) == [(True, True)]
    assert state(task) == (False, False)


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.parametrize("function", BODIES)
def test_a_body_that_is_thrown_away_frees_its_lock(function, app):
    task = define(app, function)
    task()
    gc.collect()
    wait_for(lambda: not task.lock_status().holders)


def test_a_generator_still_takes_values_and_errors_and_hides_its_lease_between_steps(app):
    def echo(self):
        try:
            yield (yield "ready")
        except KeyError:
            yield "caught"

    steps = (task := define(app, echo))()
    assert [next(steps), steps.send("sent"), steps.throw(KeyError())] == ["ready", "sent", "caught"]
    assert state(task) == (True, False)
    steps.close()
    assert state(task) == (False, False)


def test_a_coroutine_that_is_cancelled_frees_its_lock(app):
    async def endless(self):
        await asyncio.sleep(60)

    task = define(app, endless)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(task(), 0.01))
    assert state(task) == (False, False)


def test_gathered_calls_take_turns_and_leave_the_loop_running(app):
    running, most = set(), []

    async def fetch(number):
        running.add(number)
        await asyncio.sleep(0.01)
        most.append(len(running))
        running.remove(number)
        return number

    async def gather():
        return await asyncio.gather(*map(task, range(5)))

    app.conf.dblock_max_delay = 20
    task = as_task(app, fetch, base=ThrottledTask, lock_concurrency=2)
    assert asyncio.run(gather()) == list(range(5))
    assert max(most) == 2


def test_a_coroutine_that_is_cancelled_while_it_waits_gives_up_its_place(app):
    async def wait_a_moment():
        waiting = asyncio.ensure_future(task())
        await asyncio.sleep(0.01)
        with pytest.raises(LockBusy):
            task()
        waiting.cancel()

    task = as_task(app, coroutine, base=SingletonTask, bind=True, lock_on_conflict="coalesce")
    with lock(key := task.lock_status().key, app=app):
        asyncio.run(wait_a_moment())
        wait_for(lambda: read_lock(store_for(app), key).record.pending is None)


def test_a_lease_fails_its_check_once_it_is_released(app):
    with lock("key", app=app) as lease:
        lease.check()
    with pytest.raises(LeaseLost, match="released"):
        lease.check()
    assert not lease.lost
