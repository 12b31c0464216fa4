"""A broker's message as it is kept in the store, and sent back to a broker. Its body is never decoded here."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from kombu import Connection, Message, Producer, Queue
from kombu.utils import json

from celery_dblock.util.text import digest

LARGEST = 1024 * 1024
"""A message with a larger body waits in the broker."""

_HEADERS_OF_A_DELIVERY = ("redelivered", "x-delivery-count", "x-acquired-count")
_PROPERTIES_OF_A_DELIVERY = ("application_headers", "body_encoding", "delivery_info", "delivery_tag")
_PROPERTIES_TO_PUBLISH = ("correlation_id", "delivery_mode", "MessageGroupId", "priority", "reply_to")


class RawMessage(NamedTuple):
    body: bytes
    """It is not compressed, whatever its header says."""
    content_type: str | None
    content_encoding: str | None
    headers: Mapping[str, Any]
    properties: Mapping[str, Any]
    exchange: str | None
    routing_key: str | None

    @classmethod
    def of(cls, message: Any) -> "RawMessage":
        """Copy a `kombu.Message`, without what differs from one of its deliveries to the next."""
        body, delivery = message.body, message.delivery_info or {}
        return cls(
            body.encode(message.content_encoding or "utf-8") if isinstance(body, str) else bytes(body),
            message.content_type,
            message.content_encoding,
            {name: value for name, value in message.headers.items() if name not in _HEADERS_OF_A_DELIVERY},
            {name: value for name, value in message.properties.items() if name not in _PROPERTIES_OF_A_DELIVERY},
            delivery.get("exchange"),
            delivery.get("routing_key"),
        )

    @classmethod
    def decode(cls, text: str) -> "RawMessage":
        body, *rest = json.loads(text)
        return cls(base64.b64decode(body), *rest)

    def encode(self) -> str:
        return str(json.dumps([base64.b64encode(self.body).decode(), *self[1:]]))

    def fingerprint(self, source: str) -> str:
        """This is the same whenever one source delivers this message."""
        return digest(repr((source, self.body, sorted(self.headers.items()))))

    def with_headers(self, headers: Mapping[str, Any]) -> "RawMessage":
        return self._replace(headers={**self.headers, **headers})

    def for_kombu(self, is_redelivered: bool = False) -> dict[str, Any]:
        """Return the arguments that make a `kombu.Message` of it."""
        return {
            "body": self.body,
            "content_type": self.content_type,
            "content_encoding": self.content_encoding,
            "headers": {name: value for name, value in self.headers.items() if name != "compression"},
            "properties": dict(self.properties),
            "delivery_info": {
                "exchange": self.exchange,
                "routing_key": self.routing_key,
                "redelivered": is_redelivered,
            },
        }

    def payload(self, accept: set[str] | None) -> Any:
        return Message(**self.for_kombu(), accept=accept).payload

    def publish(self, connection: Connection, queue: Queue, timeout: float) -> None:
        """Put it into that one queue, through no exchange."""
        self.publish_to(connection, "", queue.name, timeout, [queue])

    def publish_to(
        self, connection: Connection, exchange: str, routing_key: str, timeout: float, declare: Sequence[Queue] = ()
    ) -> None:
        properties = {name: self.properties[name] for name in _PROPERTIES_TO_PUBLISH if self.properties.get(name)}
        Producer(connection).publish(
            self.body,
            exchange=exchange,
            routing_key=routing_key,
            declare=list(declare),
            content_type=self.content_type,
            content_encoding=self.content_encoding,
            compression=self.headers.get("compression"),
            headers=dict(self.headers),
            timeout=timeout,
            **{"delivery_mode": 2, **properties},
        )
