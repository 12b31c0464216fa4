"""What a worker's main process and the process that runs a task tell each other about one message.

The main process attaches a `Delivery` to the request. A call that must wait answers by raising ``Ignore`` with a
`Park`, a `Stay` or a `Hold` in it, since only the main process has the message itself.
"""

from typing import Any, NamedTuple

from celery.app.task import Context
from celery.exceptions import Ignore

from celery_dblock.policy.model import Wait
from celery_dblock.waiting.model import Call, Lane


class Event(NamedTuple):
    """A monitoring event, which ``Ignore`` carries to the worker's main process to be sent from there.

    Only that process knows whether events are on, and can keep this one in order with Celery's own.
    """

    kind: str
    fields: dict[str, object]


class Superfluous(NamedTuple):
    """``Ignore`` carries this for a message that is not needed, since another has the call. A task's own does not."""


class Delivery(NamedTuple):
    queue: str
    """Celery's ``delivery_info`` does not name it."""
    content_type: str | None = None
    route: str | None = None
    """None if the call cannot be parked."""
    is_broadcast: bool = False
    can_return: bool = True
    """False for a queue that takes messages only together with others, as a broadcast queue on Redis does."""
    fingerprint: str | None = None
    """Set if the broker has delivered the message before, so that it may have been parked then."""
    call: Call | None = None
    """Set if it comes from the store, and not from the broker."""
    offered_at: float = 0.0
    """When it did, on the host's monotonic clock."""


class DeliveryInfo(dict[str, Any]):
    """A request's ``delivery_info``. The `Delivery` is no item of it, or Celery would publish it with a retry."""

    delivery: Delivery

    def __reduce__(self) -> tuple[object, ...]:
        """Each request is pickled for a child, and every class or function that this names must be looked up twice."""
        return _unpickle, (dict(self), *self.delivery)


def with_delivery(info: dict[str, Any], delivery: Delivery) -> DeliveryInfo:
    extended = DeliveryInfo(info)
    extended.delivery = delivery
    return extended


def _unpickle(info: dict[str, Any], *fields: Any) -> DeliveryInfo:
    return with_delivery(info, Delivery(*fields))


def delivery_of(request: Context) -> Delivery | None:
    """Return None for a call that has not come through a worker's consumer."""
    return getattr(request.delivery_info, "delivery", None)


def parked_call_of(request: Context) -> Call | None:
    return delivery.call if (delivery := delivery_of(request)) else None


class Park(NamedTuple):
    """Put this message into a lane."""

    lane: Lane
    wait: Wait | None
    """None for an ordered call, which has not asked for its lock yet."""
    notes: dict[str, Any]
    needs: dict[str, Any] | None = None
    """From `waiting.needs.noted`, unless nobody has worked them out."""


class Stay(NamedTuple):
    """This parked call has not run, and keeps its place. Others may pass it for `delay` microseconds."""

    delay: int = 0
    notes: dict[str, Any] | None = None
    needs: dict[str, Any] | None = None

    def changes_to(self, call: Call, now: int) -> dict[str, Any]:
        changes = {
            "notes": call.notes if self.notes is None else self.notes,
            "not_before": self.delay and now + self.delay,
        }
        return {**changes, **self.needs, "judged_at": now} if self.needs else changes


class Hold(NamedTuple):
    """Keep this message in the worker for `delay` seconds, as Celery keeps one that has an ETA."""

    delay: float
    headers: dict[str, Any]
    event: Event


def is_refusal(error: BaseException | None) -> bool:
    """Whether this is the ``Ignore`` of a call that we have dropped, deferred or discarded, and not a task's own."""
    answer = error.args[0] if isinstance(error, Ignore) and error.args else None
    return isinstance(answer, Event | Hold | Park | Stay | Superfluous)
