"""Publishes with RabbitMQ's confirms, for messages that would otherwise be lost without a trace.

Without confirms, a publish to RabbitMQ succeeds even if the message never arrives. The wait for a confirm has no
deadline, because if we gave up and sent the message again, a broker that was only slow would deliver both.
"""

from contextlib import AbstractContextManager, nullcontext

from celery import Celery
from kombu import Connection, Producer, pools


def confirming_connection(app: Celery) -> Connection:
    """Return a connection for publishing, which has not connected yet."""
    connection = app.connection_for_write()
    if _lacks_confirms(connection):
        connection.transport_options = {**(connection.transport_options or {}), "confirm_publish": True}
    return connection


def confirming_producer(app: Celery) -> AbstractContextManager[Producer | None]:
    """Lend a producer that waits for confirms. It is None if the app's own producers already do, or need not."""
    # Use the app's pool first. That applies broker_pool_limit to every pool, which fails for one that is in use.
    if not _lacks_confirms(app.pool.connection):  # type: ignore[attr-defined]
        return nullcontext()
    return pools.producers[confirming_connection(app)].acquire(block=True)  # type: ignore[no-any-return]


def _lacks_confirms(connection: Connection) -> bool:
    options = connection.transport_options or {}
    return connection.transport.driver_type == "amqp" and not options.get("confirm_publish")
