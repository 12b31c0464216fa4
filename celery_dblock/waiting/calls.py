"""The parked calls of a store. Each step of a call's life is one atomic write, so a crash can only come between steps.

    park ──► WAITING ──take──► TAKEN ──finish──►
                ▲                │
                └───hand back────┘

A call's position in the collection "calls" is its state, its lane and its place. Its message, the names by which it is
revoked, and the alarm for its expiry are further items, which are added and removed together with it.
"""

import json
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from urllib.parse import unquote

from celery_dblock.errors import ConfigurationError
from celery_dblock.locks import alarms
from celery_dblock.locks.alarms import Alarm
from celery_dblock.stores.items import CollectionsDenied, Item, Range
from celery_dblock.stores.store import Store
from celery_dblock.util.text import digest
from celery_dblock.util.units import DAY
from celery_dblock.waiting.messages import RawMessage
from celery_dblock.waiting.model import JOINT, Call, Lane, State, passed_on, whole_broker

_KEEP_RECEIPT = 2 * DAY
"""This is longer than a broker takes to hand back the messages of a dead worker."""

_PAGE = 200
_KEYS = Call._fields.index("keys") - 3
"""Where a call's keys are in its item's body."""


class Arrival(NamedTuple):
    """A call that is to be parked."""

    call: Call
    message: RawMessage
    fingerprint: str


class Parked(NamedTuple):
    """What parking leaves for its caller to clear away."""

    alarms: list[Item]
    """One for each lane. It is due at once."""
    receipts: list[Item]
    """One for each call. Until the broker has had its acknowledgement, this stops the message from running twice."""


def name_of(*parts: object) -> str:
    """Return an entry of `Call.names`, for a task id, or for a stamp's name and value."""
    return digest(json.dumps(parts, default=str))


def names_of_stamp(header: str, values: object) -> list[str]:
    return [name_of(header, value) for value in (values if isinstance(values, list | tuple) else [values])]


class Calls:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._collections = store.collections
        self._calls, self._names = store.collections.named("calls"), store.collections.named("call-names")

    def now(self) -> int:
        """Return the store's time, by an estimate if there is one."""
        return self.store.clock() or self.read(self._calls.starting_with("?"))[1]

    def park(self, arrivals: Sequence[Arrival]) -> Parked:
        """Store some calls. One whose place is taken has been parked before, and is left out."""
        lanes = {call.lane: call.route for call, _, _ in arrivals}
        rung = {lane: Alarm.at_once(self.store, route, lane.name).item(self.store) for lane, route in lanes.items()}
        receipts = [self._receipts(each.fingerprint).collection.item(os.urandom(8).hex()) for each in arrivals]
        items = [
            [self._item(call), self._message(call, message.encode()), *self._attachments(call), receipt]
            for (call, message, _), receipt in zip(arrivals, receipts, strict=True)
        ]
        parked = Parked(list(rung.values()), receipts)
        # The receipts also stop a write whose reply was lost from parking again a call that has run since.
        places = {(call.lane, call.place) for call, _, _ in arrivals}
        if len(places) == len(arrivals) and self._collections.add(*parked.alarms, *sum(items, [])):  # noqa: RUF017
            return parked
        for (call, _, _), own in zip(arrivals, items, strict=True):
            parked.alarms.append(alarm := Alarm.at_once(self.store, call.route, call.lane.name).item(self.store))
            self._collections.add(alarm, *own)
        return parked

    def has_receipt(self, fingerprint: str) -> bool:
        """Whether a message has been parked by a worker that could not tell the broker so."""
        try:
            return self._collections.first(self._receipts(fingerprint)) is not None
        except CollectionsDenied:
            return False  # That is why its parking failed.

    def expect(self, call: Call) -> None:
        self._collections.add(self._item(call), *self._attachments(call))

    def change(self, old: Call, new: Call) -> bool:
        """Store a change to a call, unless it has changed since it was read."""
        return self._collections.replace(self._item(old), self._item(new))

    def take(self, call: Call, owner: str, now: int, ttl: int, returns: bool, ending: str | None = None) -> Call | None:
        """Make a waiting call the owner's alone. Returns None if it is gone, or somebody else has taken it."""
        found: Call | None = call
        while found and found.state is State.WAITING:
            taken = found._replace(
                state=State.TAKEN, owner=owner, owned_at=now, doubted_at=0, ttl=ttl, returns=returns, ending=ending
            )._replace(ticket=0, refused_by=())
            if self.change(found, taken):
                return taken
            found = self.find(call.lane, call.place)
        return found if found and found.state is State.TAKEN and found.owner == owner else None

    def hand_back(self, call: Call, owner: str, **changes: object) -> None:
        """Let a call wait in its old place, if it is still offered to that owner or taken by it."""
        while (found := self.find(call.lane, call.place)) and found.owner == owner:
            if found.state is State.TAKEN and self._has_gone_on(found):
                self.finish([found])
            elif self.change(found, found._replace(state=State.WAITING, owner=None, ending=None, **changes)):  # type: ignore[arg-type]
                return

    def recover(self, call: Call) -> None:
        """Do with the call of a dead owner what a broker would. It is only removed if it is as it was read."""
        if call.returns:
            self.hand_back(call, str(call.owner), is_redelivered=True)
        elif self.change(call, call._replace(owner=os.urandom(8).hex())):
            self.finish([call])

    def _has_gone_on(self, call: Call) -> bool:
        """Whether an ordered run has sent its retry or replacement. Running it again would send a second, out of order.

        If it only got as far as passing its place on, no message will come for that place, which is freed here.
        """
        following = self.find(call.lane, passed_on(call.place), list(State)) if call.lane.is_ordered else None
        if following and following.state is State.EXPECTED and not following.is_sent:
            self.finish([following])
            return False
        return following is not None

    def finish(self, calls: Sequence[Call]) -> None:
        """Remove calls for good. Whoever read one as expected removes only its place, and not the call that came."""
        items = []
        for call in calls:
            states = [State.EXPECTED] if call.state is State.EXPECTED else [State.WAITING, State.TAKEN]
            items += [*(self._item(call._replace(state=state)) for state in states), *self._attachments(call)]
            items += [] if call.state is State.EXPECTED else [self._message(call)]
        self._collections.remove(items)

    def message_of(self, call: Call) -> RawMessage | None:
        item = self._collections.first(self._message(call).collection.starting_with(""))
        return RawMessage.decode(item.body) if item else None

    def find(self, lane: Lane, place: str, states: Sequence[State] = (State.WAITING, State.TAKEN)) -> Call | None:
        found, _ = self.read(*(self._calls.starting_with(f"{state.value} {lane.position} {place}") for state in states))
        return next((call for calls in found for call in calls), None)

    def with_name(self, name: str, limit: int) -> Range:
        return self._names.starting_with(f"{name} ", limit)

    def places_in(self, named: Range) -> tuple[list[tuple[Lane, str]], Range | None]:
        """Read a range from `with_name`. Returns the lane and place of each call, and what may be left of the range."""
        [items], _ = self._collections.read(named)
        places = [(Lane.named(lane), place) for lane, _, place in (item.body.rpartition(" ") for item in items)]
        return places, named.after(items[-1].position) if len(items) == named.limit else None

    def within(self, state: State, start: str, limit: int = _PAGE) -> Range:
        """The range of the calls whose lanes' positions start with some text."""
        return self._calls.starting_with(f"{state.value} {start}", limit)

    def in_lane(self, state: State, lane: Lane, limit: int = _PAGE) -> Range:
        return self.within(state, f"{lane.position} ", limit)

    def read(self, *ranges: Range) -> tuple[list[list[Call]], int]:
        """Return the calls in each range as they were at one moment, and the store's time then."""
        found, now = self._collections.read(*ranges)
        return [list(map(call_in, items)) for items in found], now

    def each(self, within: Range) -> Iterator[Call]:
        return map(call_in, self._collections.each(within))

    def _item(self, call: Call) -> Item:
        return self._calls.item(
            f"{call.state.value} {call.lane.position} {call.place}", json.dumps([*call[3:-1], *call.unknown])
        )

    def _message(self, call: Call, body: str = "") -> Item:
        """Each has a collection to itself, so that no key in Redis grows large."""
        return self._collections.named(f"message:{call.id}").item("message", body)

    def _receipts(self, fingerprint: str) -> Range:
        return self._collections.named(f"receipt:{fingerprint}", _KEEP_RECEIPT).starting_with("")

    def _attachments(self, call: Call) -> list[Item]:
        is_expected = call.state is State.EXPECTED
        own = call.id + ("-e" if is_expected else "")
        items = [self._names.item(f"{name} {own}", f"{call.lane.name} {call.place}") for name in call.names]
        if call.expires:
            route = alarms.ANY_WORKER if is_expected else whole_broker(call.route)
            items.append(Alarm(route, call.expires, own, call.lane.name, call.place).item(self.store))
        return items


def lane_position_in(item: Item) -> str:
    return item.position[2 : item.position.rindex(" ")]


def keys_in(item: Item) -> Sequence[str]:
    """Return the keys of ``call_in(item).lane``, in any order and many times faster."""
    key = item.position.split(" ", 2)[1]
    if not key.startswith(JOINT):
        return (unquote(key, errors="surrogatepass") if "%" in key else key,)
    try:
        return tuple(json.loads(item.body)[_KEYS])
    except (LookupError, TypeError, ValueError):
        return call_in(item).lane.keys


def call_in(item: Item) -> Call:
    try:
        state, place = State(item.position[0]), item.position.rpartition(" ")[2]
        fields, known = json.loads(item.body), len(Call._fields) - 4
        call = Call(state, Lane.named(lane_position_in(item)), place, *fields[:known])
        lane = Lane.of(call.keys, call.lane.route) if lane_position_in(item).startswith(JOINT) else call.lane
    except (TypeError, ValueError):
        raise ConfigurationError(f"The parked call {item.position!r} is damaged: delete it") from None
    lists = {name: tuple(getattr(call, name)) for name in ("names", "keys", "refused_by")}
    return call._replace(lane=lane, unknown=tuple(fields[known:]), **lists)  # type: ignore[arg-type]
