"""Connections for messages of which this process has the only copy."""

from typing import Any

from celery import Celery
from kombu import pools


def confirming_connection(app: Celery) -> Any:
    """Not yet connected. Without confirms, a publish to RabbitMQ succeeds even if the message never arrives."""
    connection = app.connection_for_write()
    if connection.transport.driver_type == "amqp":
        connection.transport_options = {**connection.transport_options, "confirm_publish": True}
    return connection


def confirming_producer(app: Celery) -> Any:
    """One from a pool, for use in a ``with`` block."""
    # The app's first use of its own pool applies broker_pool_limit to all, and fails if one of them is in use.
    _ = app.pool
    return pools.producers[confirming_connection(app)].acquire(block=True)
