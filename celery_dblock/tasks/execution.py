"""The life of one call to a locked task: it is admitted, it runs, and it releases its lock.

`policy.admit` decides, and `locks.acquisition` takes that decision to the store. `tasks.deferral` lets a call wait,
`tasks.parking` admits one that has waited in the store, and `tasks.canvas` ends one that is dropped.
"""

import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded

from celery_dblock.errors import Contended, LockBusy, StoreUnavailable
from celery_dblock.locks.acquisition import as_error, pauses_to_acquire, random_id, sleep_through
from celery_dblock.locks.needs import Needs
from celery_dblock.locks.records import change_later
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.locks.reservation import Answer
from celery_dblock.policy import done, duplicates, marks
from celery_dblock.policy.model import Arrival, Attempt, Discard, Drop, Outcome, Refusal, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import (
    Args,
    CeleryTask,
    Kwargs,
    canvas,
    deferral,
    fates,
    headers,
    ordering,
    parking,
    results,
    slot_check,
    suspended,
)
from celery_dblock.tasks.delivery import Delivery, delivery_of
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.time_limits import NO_LIMIT, TimeLimit
from celery_dblock.util.threads import background_jobs

T = TypeVar("T")

_RETRY_STATE_TIMEOUT = 10.0

running: ContextVar[tuple["Execution", ...]] = ContextVar("dblock_running", default=())
"""The executions whose code is running in this thread or greenlet, innermost first."""


class NotToBeRetried(LockBusy, Ignore):
    """Celery's ``autoretry_for`` lets an ``Ignore`` pass. Outside the user's code, this becomes a plain `LockBusy`."""


def execute(execution: "Execution", body: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Run a task's body under its lock. Celery stores the result, and sends a chain's next task, after this."""
    if execution.is_direct and execution.may_run is None and suspended.will_be_awaited(execution.task):
        # Sleeping here would stop the event loop, and with it the runs that this call is waiting for.
        pauses = execution.pauses_to_admit(args, kwargs)
        if (pause := next(pauses, None)) is not None:
            return suspended.after_pauses(pause, pauses, lambda: execute(execution, body, args, kwargs))
    if not execution.admit(args, kwargs):
        return None
    try:
        result = execution.run(body, args, kwargs)
    except BaseException as error:
        execution.release(execution.outcome_of(error))
        raise
    if isinstance(result, suspended.KINDS):
        # The body is a coroutine or a generator, so it has yet to run.
        execution.is_suspended = True
        return suspended.keep_locked(execution, result)
    execution.release(Outcome.SUCCESS)
    return result


@dataclass(eq=False, slots=True)
class Execution:
    """The state of one call, from the first of Celery's hooks that sees it to the last."""

    task: CeleryTask
    is_direct: bool = False
    """The task was called as a function, so the call has no request of its own."""
    is_message: bool = False
    """The call came through the broker. This is set on admission, as is its `time_limit`."""
    time_limit: TimeLimit = NO_LIMIT
    """An eager or direct call has none of its own."""
    may_run: bool | None = None
    """None until `admit` has returned."""
    needs: Needs | None = None
    attempt: Attempt | None = None
    delivery: Delivery | None = None
    """These three are set on admission, and the last two only for a call that has a request."""
    keeper: LeaseKeeper | None = None
    """None for a run without a lock, which the user may choose for outages."""
    was_called: bool = False
    """Whether Celery has reached the task's ``__call__``."""
    is_suspended: bool = False
    """The body is a coroutine or a generator, which keeps the lock after ``__call__`` has returned."""
    was_resent: bool = False
    """The body sent this same attempt again. That message must run, although it looks like a duplicate."""
    has_sent_retry: bool = False
    """If the body then returns, as it may with ``throw=False``, its work is still not done."""
    awaits_retry_state: bool = False
    """The body has asked for a retry, and the lock is released once Celery has stored RETRY."""
    earlier_result: results.Meta | None = None
    """The result of this message's original, if ``track_started`` has written STARTED over it."""

    def admit(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether the body may run. A refusal raises, except under ``lock_on_conflict="return_none"``.

        ``Ignore`` is how a message that has been dropped, deferred or discarded leaves Celery's tracer.
        """
        if self.may_run is None:
            needs = self._find_needs(args, kwargs)
            self.may_run = self._act_on(needs.key, self._acquire(needs))
        return self.may_run

    def pauses_to_admit(self, args: Args, kwargs: Kwargs) -> Generator[float, None, None]:
        """Do as `admit` does for a direct call, but leave it to the caller to sleep."""
        needs = self._find_needs(args, kwargs)
        answer = yield from self._pauses_to_acquire(needs.key, self._direct_attempt(needs))
        self.may_run = self._act_on(needs.key, answer)

    def run(self, function: Callable[..., T], args: Args, kwargs: Kwargs) -> T:
        """Run the user's code, with the lease being renewed and visible as ``self.lease``."""
        token = running.set((self, *running.get()))
        try:
            if self.keeper:
                self.keeper.keep_alive()
            return function(*args, **kwargs)
        except NotToBeRetried as error:
            raise LockBusy(*error.args).with_traceback(error.__traceback__) from error.__cause__
        finally:
            running.reset(token)

    def outcome_of(self, error: BaseException) -> Outcome:
        if not isinstance(error, Exception):
            return Outcome.UNFINISHED
        if isinstance(error, Ignore):
            return Outcome.UNFINISHED if self.was_resent else Outcome.IGNORED
        if isinstance(error, Reject) and error.requeue:  # type: ignore[attr-defined]
            return Outcome.UNFINISHED
        return Outcome.RETRY if isinstance(error, Retry) else Outcome.RESULT

    def release(self, outcome: Outcome) -> None:
        outcome = Outcome.RESULT if self.has_sent_retry and outcome is Outcome.SUCCESS else outcome
        if outcome is Outcome.SUCCESS and self.attempt and self.attempt.slot and options_of(self.task).returns_none:
            # The worker's main process notes this for other tasks, but could not tell it from a drop.
            fates.note(self.task.app, self.task.request, "succeeded")
        if outcome is Outcome.RETRY and self.is_message:
            self.awaits_retry_state = True
            # The retry is already published, and waits for this lock. If it finished before Celery stored RETRY, its
            # result would be overwritten. So release on the task_retry signal, or after a while if none is sent.
            background_jobs.schedule(self.release_after_retry, time.monotonic() + _RETRY_STATE_TIMEOUT)
        else:
            self._release_in_time(outcome)

    def release_after_retry(self) -> None:
        background_jobs.cancel(self.release_after_retry)
        self._release_in_time(Outcome.RETRY)

    def release_if_interrupted(self) -> None:
        """A soft time limit can strike just before `execute` releases. The lease would then be renewed for ever."""
        if not self.awaits_retry_state:
            self.release(Outcome.UNFINISHED)

    def _release_in_time(self, outcome: Outcome) -> None:
        """A release that the time limit has no room for goes on in the background, so that the result is kept."""
        if self.keeper is None:
            return self._note_unlocked_run(outcome)
        try:
            with self.time_limit.after_body() if self.is_message else time_limit_of_caller():
                self.keeper.release(outcome)
        except SoftTimeLimitExceeded:
            if not self.is_message:
                raise
            self._release_in_time(outcome)

    def _note_unlocked_run(self, outcome: Outcome) -> None:
        if outcome is Outcome.SUCCESS and self.needs and (done_for := self.needs.limits.done_for):
            task_id = self.attempt and self.attempt.task_id
            change_later(store_for(self.task.app), self.needs.key, done.note_success, task_id, done_for)

    def _find_needs(self, args: Args, kwargs: Kwargs) -> Needs:
        try:
            self.needs = options_of(self.task).needs(args, kwargs)
        except Exception:
            if not self.is_direct:
                parking.fail_unjudged(self.task, args, kwargs)
            raise
        return self.needs

    def _acquire(self, needs: Needs) -> Answer:
        """Ask for the lock. A message that must wait is deferred, and any other call waits in this process."""
        task, request, options, key = self.task, self.task.request, options_of(self.task), needs.key
        if self.is_direct:
            attempt = self._direct_attempt(needs)
        else:
            self.is_message = not request.is_eager
            self.time_limit = TimeLimit.starting_now(task, request) if self.is_message else NO_LIMIT
            slot_check.check(task, request, options.on_store_error, self.time_limit)
            attempt = headers.attempt_of(task, request, options, needs, notes := headers.take_notes(request))
            self.delivery = delivery_of(request)
            self.attempt = attempt = parking.with_parking(task, self.delivery, key, attempt, notes)
            # The test fixture parks eager calls.
            if self.is_message or attempt.parking:
                return self._acquire_or_defer(key, attempt, notes)
        return sleep_through(store_for(task.app), self._pauses_to_acquire(key, attempt))

    def _direct_attempt(self, needs: Needs) -> Attempt:
        options = options_of(self.task)
        has_own_key = options.needs.own_key is not None
        return Attempt(needs.limits, options.on_conflict, random_id(), others=needs.others, has_own_key=has_own_key)

    def _pauses_to_acquire(self, key: str, attempt: Attempt) -> Generator[float, None, Answer]:
        task, options = self.task, options_of(self.task)
        through_outages = options.on_store_error == "defer"
        return pauses_to_acquire(store_for(task.app), key, attempt, task, options.limits.max_delay, through_outages)

    def _acquire_or_defer(self, key: str, attempt: Attempt, notes: headers.Notes) -> Answer:
        """Deferring leaves by raising ``Ignore``. So this only loops if the broker fails, or for a lost result."""
        task, on_store_error = self.task, options_of(self.task).on_store_error
        if is_parked := self.delivery and self.delivery.call:
            # It is safe where it is, and could not be taken out of the store in an outage anyway.
            on_store_error = "defer"
        if is_parked or attempt.is_repeat:
            self._restore_earlier_result()
        while True:
            answer: Answer | None = self._ask(key, attempt, notes)
            if isinstance(answer, LeaseKeeper):
                return answer
            if isinstance(answer, Refusal):
                attempt = attempt.after(answer)
            if isinstance(answer, Discard | Drop):
                answer = self._mind_earlier_result(key, attempt, answer)
            if answer is None:
                attempt = attempt._replace(arrival=Arrival.RESULT_LOST)
                continue
            if isinstance(answer, StoreUnavailable) and deferral.outage_choice(answer, on_store_error) != "defer":
                change_later(store_for(task.app), key, marks.remove, attempt.call_id)
                ordering.give_up(task, ordering.place_in(task.request.headers))
                return answer
            if not isinstance(answer, Wait | StoreUnavailable):
                return answer
            notes = headers.notes_of(attempt, notes)
            deferral.defer(task, key, answer, notes, attempt)

    def _ask(self, key: str, attempt: Attempt, notes: headers.Notes) -> Answer:
        answer = None
        try:
            with self.time_limit.before_body(notes.get("outages", 0)):
                return (answer := parking.admit(self.task, self.delivery, key, attempt, notes))
        except SoftTimeLimitExceeded:
            return answer or Contended("The soft time limit passed before the store had answered")

    def _mind_earlier_result(self, key: str, attempt: Attempt, refusal: Discard | Drop) -> Refusal | None:
        """Stop a duplicate of a finished message by raising ``Ignore``. Returns None if it must run after all."""
        decision: Refusal | None = refusal
        if isinstance(refusal, Discard):
            self._restore_earlier_result()
            decision = duplicates.reconsider(refusal, results.is_missing(self.task) if refusal.result_age else False)
        elif attempt.arrival is Arrival.REDELIVERED and results.final_result(self.task, attempt.call_id):
            # The call has run, and only its acknowledgement was lost. A drop would revoke what follows it.
            decision = Discard("finished", attempt.task_id)
        if isinstance(decision, Discard):
            canvas.discard(self.task, key, decision)
        return decision

    def _act_on(self, key: str, answer: Answer) -> bool:
        match answer:
            case LeaseKeeper():
                self.keeper = answer
                return True
            case StoreUnavailable() if deferral.outage_choice(answer, options_of(self.task).on_store_error) == "run":
                return True
            case StoreUnavailable() | Wait():
                # The user chose to fail in an outage, or an eager or direct call has waited as long as it may.
                raise as_error(key, answer)
            case _:
                return self._drop(key, answer)

    def _drop(self, key: str, refusal: Refusal) -> bool:
        task = self.task
        dropped = canvas.announce_drop(task, None if self.is_direct else task.request, key, refusal)
        if options_of(task).returns_none:
            return False
        if self.is_message:
            canvas.end_as_revoked(task, task.request, dropped)
        # For an eager call, `LockedTask.apply` turns the Ignore into a REVOKED result.
        raise as_error(key, refusal) if self.is_direct else Ignore(dropped)

    def _restore_earlier_result(self) -> None:
        if self.earlier_result:
            results.restore(self.task, self.earlier_result)
            self.earlier_result = None


def running_execution(task: CeleryTask) -> Execution:
    """Return the innermost running execution of a task, or else an idle one that holds nothing."""
    return next((execution for execution in running.get() if execution.task is task), None) or Execution(task)


def time_limit_of_caller() -> AbstractContextManager[None]:
    """Keep store operations that may be left undone, or done later, from using up a running task's time limit."""
    return next((each.time_limit for each in running.get() if each.is_message), NO_LIMIT).after_body()
