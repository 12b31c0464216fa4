"""Flask-style bases, task_cls, annotations and Django."""

import subprocess
import sys
import textwrap

import flask
import pytest
from celery import Celery, Task

from celery_dblock import ConfigurationError, LockBusy, SingletonTask, ThrottledTask
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest

site = flask.Flask("site")


class FlaskTask(Task):
    def __call__(self, *args, **kwargs):
        with site.app_context():
            return self.run(*args, **kwargs)


class Overriding(SingletonTask):
    __call__ = FlaskTask.__call__


class FlaskFirst(FlaskTask, SingletonTask):
    pass


class FlaskLast(SingletonTask, FlaskTask):
    pass


@pytest.mark.parametrize("base", [FlaskFirst, FlaskLast, Overriding])
def test_a_flask_style_base_keeps_its_context_and_the_lock(app, dblock, base):
    task = as_task(app, lambda self: (flask.current_app.name, self.lease.token > 0), name="t", base=base, bind=True)
    assert task() == task.apply().get() == ("site", True)
    with dblock.hold(task), pytest.raises(LockBusy):
        task()


def test_a_class_based_task_and_its_subclass_take_one_lock_each(app, dblock):
    class Parent(SingletonTask):
        name = "parent"

        def run(self):
            return [holder.pid for holder in self.lock_status().holders]

        def lock_the_door(self):
            pass

    parent = app.register_task(Parent())
    child = app.register_task(type("Child", (Parent,), {"name": "child"})())
    assert len(parent()) == len(child()) == 1


def test_as_task_cls_it_locks_the_users_tasks_and_not_celerys(dblock):
    app = Celery(set_as_current=False, task_cls="celery_dblock:SingletonTask", broker="memory://")
    task = as_task(app, lambda number: number, name="task")
    with dblock.hold(task, 1), pytest.raises(LockBusy):
        task(1)
    nested = as_task(app, lambda number: task.map([number]).apply().get(disable_sync_subtasks=False), name="n")
    assert app.tasks["celery.accumulate"].lease.token is None
    assert nested.map([5]).apply().get() == [[5]]


@pytest.mark.parametrize(
    ("annotation", "kind"), [({"lock_interval": 600}, SingletonTask), ({"lock_rate": "1/h"}, ThrottledTask)]
)
def test_annotations_lock_a_plain_task(make_app, dblock, annotation, kind):
    app = make_app(task_annotations={"vendor": annotation})
    vendor, other = (as_task(app, lambda: flask.current_app.name, name=n, base=FlaskTask) for n in ("vendor", "other"))
    assert vendor() == other() == other() == "site"
    assert isinstance(app.tasks["vendor"], kind)
    with pytest.raises(LockBusy):
        vendor()


def test_a_misspelt_annotation_is_an_error(make_app):
    task = as_task(make_app(task_annotations={"*": {"lock_intreval": 1}}), lambda: None, name="vendor")
    with pytest.raises(ConfigurationError, match="did you mean lock_interval"):
        task()


def test_under_django_the_namespace_shared_task_and_delay_on_commit_work(tmp_path):
    (tmp_path / "site_settings.py").write_text(f"""
DATABASES = {{"default": {{"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}}}
CELERY_BROKER_URL = "memory://"
CELERY_DBLOCK_BACKEND = "sqlite:///{tmp_path}/locks.db"
CELERY_DBLOCK_TTL = "2m"
""")
    script = textwrap.dedent("""
        import os
        os.environ["DJANGO_SETTINGS_MODULE"] = "site_settings"
        import django
        django.setup()
        from celery import Celery, shared_task, signals
        from celery.contrib.django.task import DjangoTask
        from django.db import transaction
        from celery_dblock import SingletonTask

        app = Celery("site")
        app.config_from_object("django.conf:settings", namespace="CELERY")
        sent = []
        signals.after_task_publish.connect(lambda sender, **_: sent.append(sender), weak=False)

        for name, base in [("ours", SingletonTask), ("mixed", type("Both", (SingletonTask, DjangoTask), {}))]:
            @shared_task(name=name, base=base, bind=True, lock_unique=True)
            def task(self):
                [holder] = self.lock_status().holders
                return (holder.expires - holder.since).total_seconds()

            assert task() == 120
            with transaction.atomic():
                task.delay_on_commit()
                transaction.set_rollback(True)
            with transaction.atomic():
                task.delay_on_commit()
                task.apply_async_on_commit()
                assert name not in sent
        print(*sent)
    """)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("ours mixed\n", "")
    assert (tmp_path / "locks.db").exists()
