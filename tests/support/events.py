"""Listens to a worker's monitoring events, as Flower does."""

import contextlib

from tests.support.processes import wait_for


@contextlib.contextmanager
def listening(app, events):
    """Yield a function that adds to `events` until a condition holds."""
    with app.connection_for_read() as connection:
        receiver = app.events.Receiver(connection, handlers={"*": events.append})
        with receiver.consumer_context(wakeup=False) as (link, _, _):

            def listen_until(condition):
                def arrived():
                    with contextlib.suppress(TimeoutError):
                        link.drain_events(timeout=1)
                    return condition()

                wait_for(arrived)

            # Redis keeps no event for a listener that has not subscribed yet. A heartbeat proves that this one has.
            listen_until(lambda: events)
            yield listen_until
