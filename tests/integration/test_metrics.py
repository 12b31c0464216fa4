"""Metrics, in a process of their own, because OpenTelemetry's provider can be set only once."""

import json
import subprocess
import sys
import textwrap

from celery_dblock import lock
from tests.support.project import in_processes
from tests.support.waiting import MUTEX, parked


def test_metrics_count_and_time_without_keys():
    script = textwrap.dedent("""
        import time
        from celery import Celery
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader
        from celery_dblock import SingletonTask
        from celery_dblock.beat import Scheduler

        reader = InMemoryMetricReader()
        metrics.set_meter_provider(MeterProvider([reader]))
        app = Celery(broker="memory://")
        app.conf.beat_schedule = {"entry": {"task": "other", "schedule": 0.01}}

        @app.task(base=SingletonTask, name="task", bind=True, lock_interval=600, lock_key="customer")
        def task(self, customer):
            self.unlock(customer)

        for _ in range(3):
            task.apply(["acme"])
        scheduler = Scheduler(app)
        scheduler.tick(), time.sleep(0.05), scheduler.tick()
        print(reader.get_metrics_data().to_json())
    """)
    output = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True
    ).stdout
    found = json.loads(output)["resource_metrics"][0]["scope_metrics"][0]["metrics"]
    points = {metric["name"]: metric["data"]["data_points"] for metric in found}
    assert [(point["attributes"], point["value"]) for point in points["dblock.decisions"]] == [
        ({"task": "task", "decision": "admitted", "reason": "free"}, 1),
        ({"task": "task", "decision": "dropped", "reason": "interval"}, 2),
    ]
    assert points["dblock.leases.lost"][0]["value"] == points["dblock.hold.duration"][0]["count"] == 1
    assert {"dblock.store.duration", "dblock.slot.lateness", "dblock.slots.missed"} <= set(points)
    assert "acme" not in output


def test_a_worker_reports_how_many_calls_are_parked_and_for_how_long(project):
    reporting = in_processes("""
        from celery.worker.control import inspect_command
        from opentelemetry import metrics
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import InMemoryMetricReader

        metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))

        @inspect_command()
        def gauges(state):
            found = reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
            points = {each.name: each.data.data_points for each in found if each.name.startswith("dblock.waiting")}
            return {name: [[dict(point.attributes), point.value] for point in points[name]] for name in points}
    """)
    p = project(MUTEX + reporting)
    p.worker()
    with lock("job", app=p.app):
        for _ in range(3):
            p.job.delay()
        parked(p, 3)
        [reply] = p.app.control.broadcast("gauges", reply=True, limit=1, timeout=60)
    [gauges] = reply.values()
    assert gauges["dblock.waiting"] == [[{"queue": p.name}, 3]]
    assert 0 < gauges["dblock.waiting.oldest"][0][1] < 120
