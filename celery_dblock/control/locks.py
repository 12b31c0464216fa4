"""Looks at an app's locks and parked calls from outside, and steers them by hand."""

import builtins
import itertools
import sys
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial

from celery import Celery

from celery_dblock.control import history, steering
from celery_dblock.control.history import HistoryLine
from celery_dblock.control.steering import pattern_of
from celery_dblock.errors import ConfigurationError
from celery_dblock.history import recorder
from celery_dblock.locks.records import PREFIX, Snapshot
from celery_dblock.locks.status import LockStatus, status_of
from celery_dblock.locks.steering import in_force
from celery_dblock.policy import inspection
from celery_dblock.policy.steering import EVERY_KEY
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import ending
from celery_dblock.util.broker import confirming_connection
from celery_dblock.util.units import Duration, brief
from celery_dblock.waiting import census
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.model import Call, State
from celery_dblock.waiting.status import WaitingCall, oldest_calls, status_of_key, with_waiting


class Locks:
    """The locks in an app's store and namespace, and the calls that are parked for them.

    A key is exact. All methods but `list` and `status` also take "NAME:*", for a lock's name and all of its keys.

    A pause or an override reaches every worker within two seconds, and outlives restarts and deploys.

    Args:
        app: The app whose store to use.

    Example::

        for lock in Locks(app).list():
            print(lock.key, "has", len(lock.holders), "running and", lock.waiting, "waiting")
    """

    def __init__(self, app: Celery) -> None:
        self._app = app

    @property
    def _calls(self) -> Calls:
        return Calls(store_for(self._app))

    def list(self, prefix: str = "") -> Iterator[LockStatus]:
        """Yield the locks in force, reading a page at a time. A key with parked calls, a pause or an override counts.

        Args:
            prefix: Yield only those whose keys start with this.

        Example::

            busy = [lock.key for lock in Locks(app).list("tasks.sync:")]
        """
        store, waiting = store_for(self._app), census.tally_by_key(census.of_prefix(self._calls, prefix))
        own_rules = [
            each.key for each in steering.in_force_under(self._app, prefix) if not each.key.endswith(EVERY_KEY)
        ]
        _, read_at = store.read("")
        unseen = dict.fromkeys(key for key in [*waiting, *own_rules] if key.startswith(prefix))
        for name, data, clock in store.scan(PREFIX + prefix):
            record, now = snapshot = Snapshot.of(data, clock)
            steered = in_force(store, key := name.removeprefix(PREFIX), inspection.UNSTEERED)
            if key in unseen or record.live_holders(now) or any(inspection.refusals(record, now, steered)):
                unseen.pop(key, None)
                yield with_waiting(status_of(key, snapshot, steered), waiting.pop(key, None))
        for key in unseen:
            status = status_of(key, Snapshot.of({}, read_at), in_force(store, key, inspection.UNSTEERED))
            yield with_waiting(status, waiting.get(key))

    def status(self, key: str) -> LockStatus:
        """Tell who holds a lock, when the next call may start, and how many are parked.

        Args:
            key: The lock's key, as `list` spells it.

        Example::

            print(Locks(app).status("tasks.sync:acme").waiting, "calls are parked")
        """
        return status_of_key(self._calls, pattern_of(key))

    def waiting(self, key: str, limit: int = 100) -> builtins.list[WaitingCall]:
        """Return the calls that are parked for a key, the oldest first.

        Args:
            key: The lock's key, or "NAME:*".
            limit: The most calls to return.

        Example::

            ids = [call.task_id for call in Locks(app).waiting("tasks.sync:acme", limit=10)]
        """
        return oldest_calls(self._calls, census.of_pattern(self._calls, pattern_of(key)), _checked_limit(limit))

    def purge(self, key: str) -> int:
        """End the calls that are parked for a key as REVOKED, with their workflows and marks. Returns their number.

        Args:
            key: The lock's key, or "NAME:*".

        Example::

            print(Locks(app).purge("tasks.sync:acme"), "calls will not run")
        """
        return self._take_out(pattern_of(key), "purged", partial(ending.end, self._app, self._calls))

    def requeue(self, key: str | None = None) -> int:
        """Send parked calls to the app's broker, each to its own queue, and return their number.

        Use it before a change of broker or store, or a downgrade. Workers that still park calls will park them again.

        Args:
            key: The lock's key, or "NAME:*". The default is every key.

        Example::

            print(Locks(app).requeue(), "calls are back in the broker")
        """
        calls, pattern = self._calls, None if key is None else pattern_of(key)
        for call in census.taken(calls, pattern):
            # No worker may be left to hand back the calls of one that was killed.
            if call.may_wait_again and call.owned_at + call.ttl <= calls.now():
                calls.recover(call)
        with confirming_connection(self._app) as connection:
            return self._take_out(pattern, None, lambda call: ending.requeue(self._app, calls, call, connection))

    def pause(self, key: str, duration: Duration | None = None) -> None:
        """Let nothing start on a key. Calls wait, whatever their ``lock_on_conflict``, and running ones go on.

        Args:
            key: The lock's key, or "NAME:*".
            duration: How long, in place of any earlier pause of the same key. The default is until `resume`.

        Example::

            Locks(app).pause("plan:acme", "10m")
        """
        steering.pause(store_for(self._app), pattern_of(key), duration)

    def resume(self, key: str) -> bool:
        """End a key's pause and its back-off, and return whether it had either. A pause of "NAME:*" outlasts this.

        Args:
            key: The lock's key, or "NAME:*" to end the pauses and back-offs of all of a name's keys too.

        Example::

            Locks(app).resume("plan:acme")
        """
        return steering.resume(store_for(self._app), pattern_of(key))

    def override(
        self,
        key: str,
        *,
        concurrency: int | None = None,
        rate: str | float | None = None,
        interval: Duration | None = None,
    ) -> None:
        """Replace a key's limits, and any earlier override of it. What is left out follows the code. No pause is ended.

        Args:
            key: The lock's key, or "NAME:*". A key's own override beats that of its name.
            concurrency: The most runs at once. At 0, calls wait.
            rate: The most starts in a period, such as "100/m".
            interval: The least time between two starts.

        Example::

            Locks(app).override("plan:*", concurrency=1)
        """
        steering.override(store_for(self._app), pattern_of(key), steering.parse_override(concurrency, rate, interval))

    def clear_override(self, key: str) -> bool:
        """Remove an override, and return whether there was one.

        Args:
            key: As it was given to `override`. "NAME:*" leaves the overrides of single keys as they are.

        Example::

            Locks(app).clear_override("plan:*")
        """
        return steering.override(store_for(self._app), pattern_of(key), None)

    def history(
        self,
        key: str | None = None,
        *,
        task_id: str | None = None,
        entry: str | None = None,
        since: Duration | date | None = None,
        limit: int = 100,
    ) -> builtins.list[HistoryLine]:
        """Return what has happened to calls, leases and slots, and what operators have done, the newest first.

        Other processes write their part within a few seconds. It is kept for ``dblock_history``.

        Args:
            key: Only the lines for this key, or for "NAME:*".
            task_id: Only those for this call.
            entry: Only those for the entry of this name.
            since: Only those of the last so long, such as "1d", or from this time on, in UTC unless it says.
            limit: The most lines to return.

        Example::

            for line in Locks(app).history("tasks.sync:acme", since="1d"):
                print(line.time, line.action, line.count, "time(s) because of", line.reason)
        """
        query = history.query_of(self._app, key, task_id, entry, since)
        return history.page(self._app, query, _checked_limit(limit))[0]

    def _take_out(self, pattern: str | None, reason: str | None, act: Callable[[Call], None]) -> int:
        """No more are taken from a lane than it had at first, so this ends although workers go on parking."""
        calls, done = self._calls, 0
        try:
            for backlog in census.of_pattern(calls, pattern):
                in_lane = calls.each(calls.in_lane(State.WAITING, backlog.first.lane))
                for call in itertools.islice(in_lane, backlog.waiting):
                    done += _take_one_out(calls, call, reason, act)
                ending.look_again(calls, backlog.first)
        finally:
            if done:
                recorder.note_action(calls.store, reason or "requeued", key=pattern, count=done)
        return done


def _take_one_out(calls: Calls, call: Call, reason: str | None, act: Callable[[Call], None]) -> bool:
    if claimed := ending.claim(calls, call, reason):
        try:
            act(claimed)
        except Exception:
            # A purged call may be REVOKED by now, so it must not wait again. A worker ends it instead.
            if reason is None:
                calls.hand_back(claimed, str(claimed.owner))
            ending.look_again(calls, claimed)
            raise
    return claimed is not None


def _checked_limit(limit: object) -> int:
    if type(limit) is not int or limit < 1:
        raise ConfigurationError(f"limit={brief(limit)} is not valid: give a whole number from 1")
    return min(limit, sys.maxsize - 1)
