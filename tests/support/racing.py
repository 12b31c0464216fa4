"""Many processes that start together."""

import multiprocessing
import traceback

from celery import Celery


def app_on(url, **settings):
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.update({"dblock_backend": url, **settings})
    return app


def as_task(app, function, **options):
    """A task of this app alone. Celery needs a function's name to be an identifier, which a lambda's is not."""
    function.__name__ = function.__name__.strip("<>").replace("lambda", "anonymous")
    return app.task(function, shared=False, **options)


def race(count, work, timeout=150):
    """Run ``work(number, barrier)`` in so many forked processes, and return their results in order."""
    context = multiprocessing.get_context("fork")
    barrier, outcomes = context.Barrier(count, timeout=timeout), context.Queue()

    def run(number):
        try:
            barrier.wait()
            outcomes.put((number, work(number, barrier), None))
        except BaseException:
            outcomes.put((number, None, traceback.format_exc()))

    processes = [context.Process(target=run, args=[number]) for number in range(count)]
    try:
        for process in processes:
            process.start()
        results = {}
        for _ in processes:
            number, results[number], error = outcomes.get(timeout=timeout)
            assert error is None, error
        return [results[number] for number in range(count)]
    finally:
        for process in processes:
            if process.pid:
                process.kill()
                process.join()
