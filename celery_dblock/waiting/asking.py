"""Asks a lane's locks how many of its calls could start, and lists the lane at the one for which it must wait."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, TypeVar

from celery_dblock.locks import steering
from celery_dblock.locks.needs import Needs
from celery_dblock.locks.records import change_lock, update_lock
from celery_dblock.policy import admit, done, lanes, pauses, waiters
from celery_dblock.policy.lanes import LONGEST_SLEEP, Advice
from celery_dblock.policy.model import Attempt, Parking
from celery_dblock.policy.record import LockRecord, Overflow, Waiter
from celery_dblock.policy.standing import Standing, View
from celery_dblock.stores.base import Record
from celery_dblock.stores.rules import Data, as_rule
from celery_dblock.stores.store import Store
from celery_dblock.util.units import MILLISECOND, MINUTE
from celery_dblock.waiting import overflow
from celery_dblock.waiting.model import Call, Lane
from celery_dblock.waiting.needs import stale_at

T = TypeVar("T")

SOON = 10 * MILLISECOND

_EVERY_CALL = 2**31


class _Enrolment(NamedTuple):
    view: View
    left_out: Waiter | None
    """The lane's entry, if the record has no room for it."""
    overflows: list[Overflow]
    """Those from which lanes should now move up."""


def ask(store: Store, first: Call, needs: Needs, has_offers: bool, now: int) -> tuple[Advice, Call]:
    """Return the advice for the lane whose first call is `first`, and that call as it should now be stored."""
    guard = store.steering.guard
    question = _Question(store, first, needs, has_offers, now)
    advice, first = question.ask_all() if needs.others else question.ask_one()
    # An operator tells only the lanes that are listed. This one may have been judged before a change, and listed after.
    if advice.wait and question.is_steered:
        steering.read(store)
        advice = advice if store.steering.guard == guard else advice._replace(sleep=SOON)
    return advice, first


def leave(store: Store, lane: Lane) -> None:
    for key in lane.keys:
        overflow.draw_on(store, key, change_lock(store, key, _leave, lane.name))


def _leave(record: LockRecord, now: int, name: str) -> list[Overflow]:
    waiters.leave(record, now, name)
    return waiters.overflows_to_draw_on(record)


class _Question:
    def __init__(self, store: Store, first: Call, needs: Needs, has_offers: bool, now: int) -> None:
        self._store, self._first, self._has_offers, self._now, self._main = store, first, has_offers, now, needs.key
        self._name = Lane.of(needs.keys, first.lane.route).name
        attempt = Attempt(
            needs.limits,
            "defer",
            first.task_id,
            first.task_id,
            first.retries,
            parking=Parking(self._name, first.route, is_parked=True, is_joint=bool(needs.others)),
            back_offs=(first.notes or {}).get("back_offs", 0),
            ticket=(first.ticket or now) if needs.others else 0,
            others=needs.others,
            is_manual=(first.notes or {}).get("manual", False),
        )
        self._attempts = attempt.at_each_key(needs.key)
        self._seen: dict[str, tuple[tuple[Data, int], Record]] = {}
        self.is_steered = False

    def ask_one(self) -> tuple[Advice, Call]:
        view = self._enrol(self._main).view
        return self._verdict({self._main: view}, self._main if view.advice.wait else None, self._first)

    def ask_all(self) -> tuple[Advice, Call]:
        records = {key: self._look_at(key) for key in self._attempts}
        listed = {key: own for key, (record, _) in records.items() if (own := waiters.find(record, self._name))}
        ticket = max([self._attempts[self._main].ticket, *(own.ticket for own in listed.values())])
        self._attempts = {key: attempt._replace(ticket=ticket) for key, attempt in self._attempts.items()}
        views = {key: self._view(*records[key], key) for key in records}
        standing, at = Standing(ticket, self._first.refused_by, self._first.moved_at).after(views, self._now)
        # A lane that can start stays listed somewhere, so that its own newcomers do not pass it.
        stays = [at, *standing.reserved(views, self._now)] if at else list(listed) or [self._main]
        for key in stays:
            view, left_out, _ = self._enrol(key, reserves=at not in (None, key))
            views[key] = self._overflow(key, view, left_out) if key == at and left_out else view
        for key in views.keys() - stays:
            overflow.draw_on(self._store, key, self._change(key, lambda record, now: _leave(record, now, self._name)))
        first = self._first._replace(ticket=ticket, refused_by=standing.refused_by, moved_at=standing.moved_at)
        return self._verdict(views, at, first)

    def _verdict(self, views: dict[str, View], at: str | None, first: Call) -> tuple[Advice, Call]:
        is_shared, main = any(view.advice.is_shared for view in views.values()), views[self._main]
        if main.is_done:
            return Advice(_EVERY_CALL, None), first
        if first.may_drop and main.is_refusal and not main.is_shut and not self._has_offers:
            return Advice(1, None), first._replace(may_drop=False)
        if not any(view.advice.wait for view in views.values()):
            return Advice(min(view.advice.starts for view in views.values()), None, is_shared), first
        if at is None or (wait := views[at].advice.wait) is None:
            # A key has changed its mind since the look, so the lane is listed at the wrong one.
            wait = next(filter(None, (view.advice.wait for view in views.values())))
            return Advice(0, wait, is_shared, SOON), first
        view, sleep = views[at], views[at].advice.sleep
        if view.limits.is_computed and view.is_refusal and wait.reason != "paused":
            if (stale := stale_at(first, view.is_shut)) <= self._now:
                return Advice(1, None, is_shared), first
            sleep = min(sleep, stale - self._now)
        return Advice(0, replace(wait, key=at), is_shared, sleep), first

    def _overflow(self, key: str, view: View, own: Waiter) -> View:
        """A lane for which a limit has no room at all would only be moved up and down, so it looks by itself."""
        if not view.advice.wait:
            return view
        if own.role == waiters.CLOSED:
            return view._replace(advice=view.advice._replace(sleep=MINUTE))
        overflow.join(self._store, key, own)
        return view._replace(advice=view.advice._replace(sleep=LONGEST_SLEEP), is_refusal=False)

    def _view(self, record: LockRecord, now: int, key: str) -> View:
        attempt = steering.steered(self._store, key, self._attempts[key])
        self.is_steered |= attempt.limits != self._attempts[key].limits
        refusal = pauses.check(record, now, attempt.limits) or admit.check_limits(record, now, attempt)
        is_done = bool(done.time_left(record, now, attempt.limits))
        return View(lanes.advise(record, now, attempt, refusal), attempt.limits, refusal is not None, is_done)

    def _enrol(self, key: str, reserves: bool = False) -> _Enrolment:
        def enrol(record: LockRecord, now: int) -> _Enrolment:
            view = self._view(record, now, key)
            attempt, wait = self._attempts[key]._replace(limits=view.limits), view.advice.wait
            is_listed = lanes.enrol(record, now, attempt, wait, self._has_offers, reserves)
            left_out = None if is_listed else waiters.entry_for(record, now, attempt, wait)
            return _Enrolment(view, left_out, waiters.overflows_to_draw_on(record))

        enrolment = self._change(key, enrol)
        overflow.draw_on(self._store, key, enrolment.overflows)
        return enrolment

    def _look_at(self, key: str) -> tuple[LockRecord, int]:
        self._seen[key] = update_lock(self._store, key, lambda *seen: (seen, None, 0), watch=self._store.steering)
        data, now = self._seen[key][0]
        return LockRecord(data, now), now

    def _change(self, key: str, change: Callable[[LockRecord, int], T]) -> T:
        """What changes nothing in the record as it was just seen needs no further round trip."""
        rule, known = as_rule(LockRecord, change), None
        if key in self._seen:
            seen, known = self._seen[key]
            result, changed, _ = rule(*seen)
            if changed is None:
                return result
        return update_lock(self._store, key, rule, known, watch=self._store.steering)[0]
