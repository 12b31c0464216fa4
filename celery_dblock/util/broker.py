"""Publishes with RabbitMQ's confirms, for messages that would otherwise be lost without a trace.

Without confirms, a publish to RabbitMQ succeeds even if the message never arrives. With them, it waits for as long as
an alarm blocks the broker's publishers. So the wait has a deadline, after which the message may or may not arrive.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from celery import Celery
from kombu import Connection, pools
from kombu.exceptions import OperationalError

CONFIRM_TIMEOUT = 10.0

SENDING_ERRORS = (OperationalError, OSError, RuntimeError)
"""What sending a call raises if the broker or the result backend is down. The last is from Celery's Redis backend."""


class Unconfirmed(Exception):
    """The broker has not confirmed a message in time. It may still deliver it."""


def confirming_connection(app: Celery) -> Connection:
    """Return a connection for publishing, which has not connected yet."""
    connection = app.connection_for_write()
    if _lacks_confirms(connection):
        connection.transport_options = {**(connection.transport_options or {}), "confirm_publish": True}
    return connection


@contextmanager
def confirmed(app: Celery, options: Mapping[str, Any], tries: int = 0) -> Iterator[dict[str, Any]]:
    """Yield the options for ``apply_async`` with more that make it wait for a confirm, or raise `Unconfirmed`.

    The wait doubles with each of the earlier `tries`, so that a long alarm piles up few copies of a message.
    """
    # Use the app's pool first. That applies broker_pool_limit to every pool, which fails for one that is in use.
    if app.pool.connection.transport.driver_type != "amqp":  # type: ignore[attr-defined]
        yield dict(options)
        return
    timeout = CONFIRM_TIMEOUT * 2 ** min(tries, 5)
    unconfirmed = Unconfirmed(f"RabbitMQ has not confirmed a message in {timeout:g} s, as happens in an alarm")

    def stop_after_timeout(error: Exception, interval: float) -> None:
        """kombu has closed the connection, and would now send the message again without telling anybody."""
        if isinstance(error, TimeoutError):
            raise unconfirmed

    policy = {**(options.get("retry_policy") or {}), "errback": stop_after_timeout}
    with pools.producers[confirming_connection(app)].acquire(block=True) as producer:
        try:
            yield {**options, "producer": producer, "timeout": timeout, "retry_policy": policy}
        except TimeoutError:
            # The app has turned publish retries off. A late confirm must not be taken for that of the next message.
            producer.connection.collect()
            raise unconfirmed from None


def _lacks_confirms(connection: Connection) -> bool:
    options = connection.transport_options or {}
    return connection.transport.driver_type == "amqp" and not options.get("confirm_publish")
