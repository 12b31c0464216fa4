"""What celery_dblock/worker/patches.py assumes of Celery. Each failure names the patch that needs mending."""

import inspect
import pickle
from unittest import mock

import pytest
from billiard.pool import ApplyResult
from celery import Task, signals
from celery.app import trace
from celery.app.trace import build_tracer, trace_task
from celery.concurrency import asynpool, prefork
from celery.exceptions import Ignore
from celery.worker import control, strategy
from celery.worker.consumer import Consumer
from celery.worker.request import Request
from kombu import Message, Queue

from celery_dblock.tasks.delivery import Superfluous
from celery_dblock.worker import patches
from celery_dblock.worker.request import LockReleasingRequest
from tests.support.racing import as_task

pytestmark = pytest.mark.oldest


def changed(what, patch):
    return f"Celery has changed: {what}. Mend {patch} in celery_dblock/worker/patches.py."


def receive(app, task, **headers):
    """Give a message to a task's strategy, as a worker's consumer does, and return the request and the pool."""
    headers |= app.amqp.as_task_v2("id", task.name).headers
    message = Message(body="[[], {}, {}]", content_type="application/json", headers=headers)
    consumer = mock.MagicMock(hostname="worker@test", disable_rate_limits=True, event_dispatcher=None)
    task.start_strategy(app, consumer)(message, None, mock.Mock(), mock.Mock(), [])
    return consumer.on_task_request.call_args.args[0], consumer.pool


def test_setting_up_a_task_applies_its_annotations_through_a_class_method(app):
    annotated = []
    base = type("Base", (Task,), {"annotate": classmethod(annotated.append)})
    task = app.tasks[as_task(app, lambda: None, base=base).name]
    assert annotated == [type(task)], changed("Task.bind no longer calls cls.annotate() once", "install")


def test_a_refusal_leaves_the_tracer_without_a_traceback_and_a_tasks_own_ignore_keeps_its_own(app, monkeypatch):
    monkeypatch.setattr(trace, "ExceptionInfo", trace.ExceptionInfo)
    monkeypatch.setattr(trace.TraceInfo, "handle_ignore", trace.TraceInfo.handle_ignore)
    patches._skip_tracebacks_of_refusals()

    def ignore(is_ours):
        raise Ignore(Superfluous() if is_ours else "the task's own")

    task = app.tasks[as_task(app, ignore).name]
    ours, own = (pickle.loads(pickle.dumps(trace_task(task, "id", [each], {}, app=app).retval)) for each in (1, 0))
    assert (ours.exception.args, ours.traceback, "in ignore" in own.traceback) == ((Superfluous(),), "", True), changed(
        "the tracer describes an Ignore in another way", "_skip_tracebacks_of_refusals"
    )


def test_each_task_has_a_class_of_its_own(app):
    first, second = (app.tasks[as_task(app, lambda: None, name=name).name] for name in "ab")
    assert len({type(first), type(second), app.Task}) == 3, changed("tasks share a class", "_lock_if_annotated")


def test_a_tracer_that_is_built_again_calls_a_before_start_that_can_stop_the_task(app):
    task, calls = app.tasks[as_task(app, lambda: calls.append("run")).name], []
    task.__trace__ = build_tracer(task.name, task, app=app)
    type(task).before_start = lambda *_: calls.append("before_start") or 1 / 0
    task.__trace__ = build_tracer(task.name, task, app.loader, "worker@test", app=app)
    trace_task(task, "id", (), {}, {})
    assert calls == ["before_start"], changed("before_start cannot stop a task", "_check_slots_of_plain_tasks")


def test_a_worker_runs_a_task_through_its_stored_tracer(app):
    task = app.tasks[as_task(app, lambda: None).name]
    task.__trace__ = lambda *_: "traced"
    assert trace_task(task, "id", (), {}, {}) == "traced", changed("task.__trace__ is not used", "_patch_child")


def test_a_child_builds_its_tracers_before_it_sends_worker_process_init():
    before, found, _ = inspect.getsource(prefork.process_initializer).partition("worker_process_init.send(")
    problem = "a child no longer builds its tracers and then sends worker_process_init"
    assert found and "__trace__ = build_tracer(" in before, changed(problem, "_on_child_init")


def test_a_consumer_can_rebuild_its_strategies_and_tracers(app):
    task, consumer = app.tasks[as_task(app, lambda: None).name], mock.MagicMock(app=app, strategies={})
    Consumer.update_strategies(consumer)
    is_rebuilt = task.name in consumer.strategies and task.__trace__
    assert is_rebuilt, changed("update_strategies() does not rebuild both", "_patch_for_a_slot")


def test_a_worker_makes_its_requests_from_the_tasks_request_class(app):
    own = type("Own", (Request,), {})
    request, _ = receive(app, app.tasks[as_task(app, lambda: None, Request=own).name])
    assert isinstance(request, own), changed("Task.Request is not used", "_extend_requests")
    assert hasattr(request, "worker_pid"), changed("a request has no worker_pid", "_extend_requests")


@pytest.mark.parametrize("name", [name for name, member in vars(LockReleasingRequest).items() if callable(member)])
def test_each_method_that_we_override_takes_the_arguments_of_celerys(name):
    assert hasattr(Request, name), changed(f"Request.{name} is gone", "_extend_requests")
    ours, theirs = (list(inspect.signature(getattr(kind, name)).parameters) for kind in (LockReleasingRequest, Request))
    assert ours in (theirs, ["self", "args", "kwargs"]), changed(f"Request.{name} takes {theirs}", "_extend_requests")


def test_a_header_that_is_changed_on_task_received_reaches_the_pool(app, cleanup):
    def receiver(request, **_):
        (request.request_dict.get("headers") or request.request_dict)["note"] = "changed"

    signals.task_received.connect(receiver)
    cleanup.callback(signals.task_received.disconnect, receiver)
    request, pool = receive(app, app.tasks[as_task(app, lambda: None).name], note="sent")
    request.execute_using_pool(pool)
    problem = "the request's headers do not travel from task_received to the pool"
    assert "'note': 'changed'" in repr(pool.apply_async.call_args.kwargs["args"]), changed(problem, "_patch_for_a_slot")


def test_a_consumer_gives_each_request_to_the_on_task_request_that_it_has_when_its_strategies_are_made(app):
    request, _ = receive(app, app.tasks[as_task(app, lambda: None).name])
    assert isinstance(request, Request), changed("a strategy no longer calls on_task_request", "Intake")
    source = inspect.getsource(Consumer.__init__)
    in_time = source.index("self.on_task_request =") < source.index("self.blueprint.apply")
    assert in_time, changed("a consumer's bootsteps are made before it has on_task_request", "Intake")


def test_a_queue_is_consumed_through_its_channels_basic_consume():
    channel, callback = mock.Mock(), mock.Mock()
    Queue("name", channel=channel).consume(callback=callback)
    arguments = channel.basic_consume.call_args.kwargs
    assert (arguments["queue"], arguments["callback"]) == ("name", callback), changed("Queue.consume", "Intake")


def test_the_commands_that_revoke_have_the_names_and_arguments_that_are_patched():
    arguments = {"revoke": "task_id", "terminate": "task_id", "revoke_by_stamped_headers": "headers"}
    for name, argument in arguments.items():
        assert argument in inspect.signature(getattr(control, name)).parameters, changed(name, "_add_intake")
        assert name in control.Panel.data, changed(name, "_add_intake")


def test_a_request_with_a_rate_limit_goes_through_the_consumers_limit_task():
    source = inspect.getsource(strategy.default)
    is_used = "= consumer._limit_task" in source and "limit_task(req, " in source
    assert is_used, changed("a strategy no longer calls _limit_task", "before_rate_limit")


def test_the_handlers_of_useless_messages_have_the_message_where_it_is_looked_for():
    for name, position in {"on_unknown_task": 1, "on_invalid_task": 1, "on_decode_error": 0}.items():
        arguments = list(inspect.signature(getattr(Consumer, name)).parameters)[1:]
        assert arguments[position] == "message", changed(f"{name} takes {arguments}", "before_discarding")


def test_a_pool_keeps_its_jobs_in_a_cache_and_each_says_how_far_it_has_come():
    job = ApplyResult(cache := {}, None, accept_callback=print)
    seen = (list(cache.values()), job._accept_callback, job._accepted, job._write_to)
    assert seen == ([job], print, False, None), changed("a job has other attributes", "keep_jobs_in_children")
    is_flushed = "self._cache" in inspect.getsource(asynpool.AsynPool.flush)
    assert is_flushed, changed("a pool's flush no longer goes through _cache", "keep_jobs_in_children")
