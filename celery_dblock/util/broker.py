"""Publishing for messages of which this process has the only copy.

Without confirms, a publish to RabbitMQ succeeds even if the message never arrives. The wait for one has no deadline:
a broker that is only slow would deliver both the message and its repetition.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from celery import Celery
from kombu import pools


def confirming_connection(app: Celery) -> Any:
    """It is not yet connected."""
    connection = app.connection_for_write()
    if _lacks_confirms(connection):
        connection.transport_options = {**connection.transport_options, "confirm_publish": True}
    return connection


def confirming_producer(app: Celery) -> AbstractContextManager[Any]:
    """One from a pool, or None if the app's own producers will do."""
    # The app's first use of its pool applies broker_pool_limit to all pools, so it must come before ours is in use.
    if not _lacks_confirms(app.pool.connection):
        return nullcontext()
    return pools.producers[confirming_connection(app)].acquire(block=True)  # type: ignore[no-any-return]


def _lacks_confirms(connection: Any) -> bool:
    return connection.transport.driver_type == "amqp" and not connection.transport_options.get("confirm_publish")
