"""The check that keeps the suite independent of its order."""

import textwrap

from tests.support.project import ROOT

LEAKS = {
    "a patch of Task.retry": "celery.Task.retry = lambda *_: None",
    "a patch of Lease.lost": "celery_dblock.Lease.lost = False",
    "a receiver of task_dropped": "signals.task_dropped.connect(lambda **_: None, weak=False)",
    "the thread lingering": "threading.Thread(target=time.sleep, args=[60], name='lingering', daemon=True).start()",
    "stray as the current app": "celery.Celery('stray')",
    "a changed environment": "os.environ['CELERY_DBLOCK_TEST'] = '1'",
    "a lease that is still being renewed": "(x := celery_dblock.lock('key', app=app_on('memory://'))).__enter__()",
    "the task everywhere, which is shared with every app": "celery.shared_task(name='everywhere')(run)",
}


def test_each_kind_of_leak_is_named_once(pytester, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    script = textwrap.dedent(f"""
        import os, threading, time
        import celery, celery_dblock
        from celery_dblock import signals
        from tests.support.leaks import Leaks
        from tests.support.racing import app_on

        def run(): pass

        leaks = Leaks()
        for leak in {list(LEAKS.values())}:
            exec(compile(leak, __file__, "exec"))
            print(*leaks.find(patience=0), sep="; ")
        os._exit(0)
    """)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    assert pytester.runpython(pytester.makepyfile(script)).outlines == list(LEAKS)
