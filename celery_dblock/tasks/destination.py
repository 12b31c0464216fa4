"""Addresses a deferred message to the queue that it came from, and to no other that its exchange feeds."""

import functools
from typing import Any

from celery import Celery
from kombu import Exchange, Queue
from kombu.transport.native_delayed_delivery import CELERY_DELAYED_DELIVERY_EXCHANGE

from celery_dblock.tasks.ending import queue_named
from celery_dblock.util.text import digest


def has_quorum_queues(app: Celery) -> bool:
    return any((queue.queue_arguments or {}).get("x-queue-type") == "quorum" for queue in app.amqp.queues.values())


@functools.lru_cache(maxsize=256)
def delayed_key(queue: str) -> str:
    """The routing key under which RabbitMQ's delayed delivery reaches one queue alone."""
    return f"dblock.{digest(queue)}"


def options_for(app: Celery, name: str) -> dict[str, Any]:
    """Return the options for ``apply_async``. Celery takes a delayed message's routing key from the queue given."""
    queue: Any = queue_named(app, name)
    if _can_be_delayed_alone(app, queue):
        delayed = Exchange(CELERY_DELAYED_DELIVERY_EXCHANGE, type="topic")
        binding = Queue(name, delayed, f"#.{delayed_key(name)}", no_declare=False, **_declaration_of(queue))
        return {"queue": Queue(name, delayed, delayed_key(name)), "declare": [binding]}
    direct = Queue(name, Exchange("", delivery_mode=queue.exchange and queue.exchange.delivery_mode), name)
    return {"queue": direct, "exchange": "", "routing_key": name, "declare": [] if queue.auto_delete else [queue]}


def _can_be_delayed_alone(app: Celery, queue: Any) -> bool:
    """Celery gives each delayed message to any of its queues that is bound to all routing keys."""
    if not has_quorum_queues(app) or not queue.exchange or queue.exchange.type != "topic":
        return False
    others: list[Any] = [other for other in app.amqp.queues.values() if other.name != queue.name]
    keys = [each.routing_key or "" for other in others for each in other.bindings or [other]]
    is_amqp = app.pool.connection.transport.driver_type == "amqp"  # type: ignore[attr-defined]
    return is_amqp and not any(key and not key.strip("#*.") for key in keys)


def _declaration_of(queue: Any) -> dict[str, Any]:
    """The broker refuses to have a queue declared again in another way."""
    routing = ("name", "exchange", "routing_key", "bindings", "binding_arguments", "no_declare")
    return {name: value for name, value in queue.as_dict().items() if name not in routing}
