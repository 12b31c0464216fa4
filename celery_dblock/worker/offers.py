"""The parked calls that a worker has been offered and is not done with, and how much room that leaves it."""

from collections.abc import Callable

from celery_dblock.waiting.model import Call
from celery_dblock.worker.dispatched import DispatchedMessage

_MOST_THROTTLED = 100


class Offers:
    """`load` returns the size of the worker's pool, and the number of requests that are running or waiting for that."""

    def __init__(self, load: Callable[[], tuple[int, int]]) -> None:
        self._load = load
        self._messages: dict[str, DispatchedMessage] = {}

    def add(self, message: DispatchedMessage) -> None:
        self._messages[message.call.id] = message

    def remove(self, message: DispatchedMessage) -> None:
        if self._messages.get(message.call.id) is message:
            del self._messages[message.call.id]

    def has(self, call: Call) -> bool:
        return call.id in self._messages

    def unstarted(self) -> list[DispatchedMessage]:
        """Any thread may call this."""
        return [message for message in list(self._messages.values()) if not message.is_started]

    def room(self) -> tuple[int, bool]:
        """A worker that the broker keeps busy never has an idle slot. Parked calls then queue up with the others."""
        slots, requests = self._load()
        own = [message for message in self._messages.values() if not (message.is_settled or message.is_throttled)]
        others = requests - sum(message.is_reserved for message in own)
        if (idle := slots - others - len(own)) > 0:
            return idle, True
        return max(min(slots, others) - sum(not message.is_started for message in own), 0), False

    def is_throttling(self, task: str) -> bool:
        return sum(each.is_throttled and each.call.task == task for each in self._messages.values()) >= _MOST_THROTTLED
