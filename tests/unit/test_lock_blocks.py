"""`lock()` with limits, with ``async with``, and as a decorator."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import current_app

from celery_dblock import ConfigurationError, Limit, LockBusy, Locks, lock
from celery_dblock.locks import joint
from celery_dblock.locks.records import read_lock
from celery_dblock.stores.connect import store_for
from tests.support.processes import wait_for

LIMITS = [Limit("a", rate="1/h"), Limit("b", concurrency=1)]


def in_force(app):
    return [each.key for each in Locks(app).list()]


def test_coroutines_take_turns_without_blocking_the_loop(app):
    events = []

    async def work(name):
        async with lock("key", app=app, wait=60) as lease:
            events.append(("start", name, lease.token))
            await asyncio.sleep(0.01)
            events.append(("end", name, lease.token))

    async def main():
        await asyncio.gather(*map(work, range(5)))

    asyncio.run(main())
    assert [event[0] for event in events] == ["start", "end"] * 5
    assert in_force(app) == []


def test_a_coroutine_that_cannot_have_the_lock_is_told_so(app):
    async def main():
        async with lock(LIMITS, app=app, wait=0.05):
            pass

    with lock("b", app=app), pytest.raises(LockBusy, match="b is busy"):
        asyncio.run(main())
    assert in_force(app) == []


@pytest.mark.parametrize("cancels", [1, 3])
def test_a_coroutine_that_is_cancelled_while_it_acquires_leaves_nothing_behind(app, monkeypatch, cancels):
    is_halfway, may_go_on, reserve = threading.Event(), threading.Event(), joint.reserve

    def reserve_slowly(store, key, *arguments):
        if key == "b":
            is_halfway.set()
            assert may_go_on.wait(60)
        return reserve(store, key, *arguments)

    async def work():
        async with lock(LIMITS, app=app):
            raise AssertionError("the block ran")

    async def main():
        task = asyncio.create_task(work())
        await asyncio.to_thread(is_halfway.wait, 60)
        for _ in range(cancels):
            task.cancel()
            await asyncio.sleep(0)
        may_go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        return in_force(app)

    monkeypatch.setattr(joint, "reserve", reserve_slowly)
    assert asyncio.run(main()) == []


def test_one_that_is_cancelled_while_it_waits_gives_up_its_place(app):
    def lanes():
        return read_lock(store_for(app), "db").record.lanes

    async def work():
        async with lock(Limit("db", concurrency=2, cost=2), app=app, wait=60):
            raise AssertionError("the block ran")

    async def main():
        task = asyncio.create_task(work())
        await asyncio.to_thread(wait_for, lanes)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    with lock("db", app=app, concurrency=2):
        assert asyncio.run(main())
        wait_for(lambda: not lanes())
    assert in_force(app) == []


def test_one_that_is_cancelled_in_its_block_releases(app):
    async def main():
        async with lock("key", app=app):
            asyncio.current_task().cancel()
            await asyncio.sleep(60)

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert in_force(app) == []


def test_a_writer_that_waits_in_place_is_not_starved_by_readers(app):
    reader, writer, order = Limit("db", concurrency=3), Limit("db", concurrency=3, cost=3), []

    def hold(limit):
        with lock(limit, app=app, wait=60):
            order.append(limit)

    with lock(reader, app=app):
        (threads := [threading.Thread(target=hold, args=[writer])])[0].start()
        wait_for(lambda: read_lock(store_for(app), "db").record.lanes)
        with pytest.raises(LockBusy), lock(reader, app=app, wait=0.05):
            pass
    threads[0].join(60)
    assert order == [writer]


def test_it_decorates_a_function_or_a_coroutine(app):
    async def coroutine():
        await asyncio.sleep(0)
        return in_force(app)

    decorator = lock("key", app=app)
    assert [decorator(lambda: in_force(app))() for _ in range(2)] == [["key"]] * 2
    assert asyncio.run(decorator(coroutine)()) == ["key"]


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ([], {}, "the list is empty"),
        (["a"], {}, "give a list of Limits"),
        (LIMITS * 5, {}, "at most eight"),
        (LIMITS, {"rate": "1/s"}, "give them to it"),
        (LIMITS, {"arguments": [1]}, "give a dict"),
        ("key", {"arguments": {"tenant": 1}}, "only a Limit can use arguments"),
        (Limit("a", key="tenant", rate=1), {}, "needs 'tenant'"),
        (Limit("a", key=5, rate=1), {}, "key=5 is not valid"),
        (Limit("a", rate=1, cost=lambda size, **_: size), {"arguments": {"other": 1}}, "cost needs 'size'"),
        (Limit("a", rate=1, cost=-1), {}, "cost=-1 is not valid"),
    ],
)
def test_wrong_arguments_name_the_remedy(app, name, options, problem):
    with pytest.raises(ConfigurationError, match=problem), lock(name, app=app, **options):
        pass


def test_a_coroutine_uses_the_current_app_of_its_own_thread(app, cleanup):
    async def main():
        async with lock("key"):
            return in_force(app)

    cleanup.callback(current_app._get_current_object().set_current)
    app.set_current()
    assert asyncio.run(main()) == ["key"]


def test_a_release_does_not_wait_for_the_loops_own_threads(app):
    def wait_for_the_lock():
        with lock("key", app=app, wait=20):
            return "got it"

    async def main():
        (loop := asyncio.get_running_loop()).set_default_executor(ThreadPoolExecutor(1))
        async with lock("key", app=app):
            waiter = loop.run_in_executor(None, wait_for_the_lock)
        return await waiter

    assert asyncio.run(main()) == "got it"


def test_a_coroutine_that_is_thrown_away_with_its_loop_releases(app):
    async def work(loop):
        async with lock("key", app=app):
            loop.stop()
            await loop.create_future()

    with contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(work(loop))
        loop.run_forever()
    assert in_force(app) == ["key"]
    task.get_coro().close()
    wait_for(lambda: not in_force(app))
