"""Flask-style bases, task_cls and annotations."""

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
