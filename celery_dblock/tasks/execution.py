"""The life of one call to a locked task: it is admitted, it runs, and it releases its lock.

Four more files tell the rest. `policy.admit` decides, and `locks.acquisition` takes that decision to the store.
`tasks.deferral` sends a call that must wait back to the broker, and `tasks.canvas` ends one that is dropped.
"""

import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from celery.exceptions import Ignore, Reject, Retry

from celery_dblock.errors import StoreUnavailable
from celery_dblock.locks.acquisition import Answer, acquire_for_message, acquire_in_place, as_error, random_id
from celery_dblock.locks.records import change_later
from celery_dblock.locks.renewal import LeaseKeeper
from celery_dblock.policy import duplicates, marks
from celery_dblock.policy.model import Arrival, Attempt, Discard, Outcome, Refusal, Wait
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import Args, CeleryTask, Kwargs, canvas, deferral, headers, results, slot_check
from celery_dblock.tasks.options import options_of
from celery_dblock.util.threads import background_jobs
from celery_dblock.util.units import SECOND

_RETRY_STATE_TIMEOUT = 10.0

running: ContextVar[tuple["Execution", ...]] = ContextVar("dblock_running", default=())
"""The executions whose code is running in this thread or greenlet, innermost first."""


def execute(execution: "Execution", body: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
    """Run a task's body under its lock. Celery stores the result, and sends a chain's next task, after this."""
    if not execution.admit(args, kwargs):
        return None
    outcome = Outcome.UNFINISHED
    try:
        result = execution.run(body, args, kwargs)
        outcome = Outcome.RESULT
        return result
    except Exception as error:
        outcome = execution.outcome_of(error)
        raise
    finally:
        execution.release(outcome)


@dataclass(eq=False, slots=True)
class Execution:
    """The state of one call, from the first of Celery's hooks that sees it to the last."""

    task: CeleryTask
    is_direct: bool = False
    """The task was called as a function, so the call has no request of its own."""
    may_run: bool | None = None
    """None until `admit` has returned."""
    keeper: LeaseKeeper | None = None
    """None for a run without a lock, which the user may choose for outages."""
    was_called: bool = False
    """Whether Celery has reached the task's ``__call__``."""
    was_resent: bool = False
    """The body sent this same attempt again. That message must run, although it looks like a duplicate."""
    awaits_retry_state: bool = False
    """The body has asked for a retry, and the lock is released once Celery has stored RETRY."""
    earlier_result: results.Meta | None = None
    """The result of this message's original, if ``track_started`` has written STARTED over it."""

    def admit(self, args: Args, kwargs: Kwargs) -> bool:
        """Return whether the body may run. A refusal raises, except under ``lock_on_conflict="return_none"``.

        ``Ignore`` is how a message that has been dropped, deferred or discarded leaves Celery's tracer.
        """
        if self.may_run is None:
            key = options_of(self.task).keys(args, kwargs)
            self.may_run = self._act_on(key, self._acquire(key))
        return self.may_run

    def run(self, function: Callable[..., object], args: Args, kwargs: Kwargs) -> object:
        """Run the user's code, with the lease being renewed and visible as ``self.lease``."""
        token = running.set((self, *running.get()))
        try:
            if self.keeper:
                self.keeper.keep_alive()
            return function(*args, **kwargs)
        finally:
            running.reset(token)

    def outcome_of(self, error: Exception) -> Outcome:
        if isinstance(error, Ignore):
            return Outcome.UNFINISHED if self.was_resent else Outcome.IGNORED
        if isinstance(error, Reject) and error.requeue:  # type: ignore[attr-defined]
            return Outcome.UNFINISHED
        return Outcome.RETRY if isinstance(error, Retry) else Outcome.RESULT

    def release(self, outcome: Outcome) -> None:
        if outcome is Outcome.RETRY and self._is_message():
            self.awaits_retry_state = True
            # The retry is already published, and waits for this lock. If it finished before Celery stored RETRY, its
            # result would be overwritten. So release on the task_retry signal, or after a while if none is sent.
            background_jobs.schedule(self.release_after_retry, time.monotonic() + _RETRY_STATE_TIMEOUT)
        elif self.keeper:
            self.keeper.release(outcome)

    def release_after_retry(self) -> None:
        background_jobs.cancel(self.release_after_retry)
        if self.keeper:
            self.keeper.release(Outcome.RETRY)

    def release_if_interrupted(self) -> None:
        """A soft time limit can strike just before `execute` releases. The lease would then be renewed for ever."""
        if not self.awaits_retry_state:
            self.release(Outcome.UNFINISHED)

    def _is_message(self) -> bool:
        return not (self.is_direct or self.task.request.is_eager)

    def _acquire(self, key: str) -> Answer:
        """Ask for the lock. A message that must wait is deferred, and any other call waits in this process."""
        task, request, options = self.task, self.task.request, options_of(self.task)
        if self.is_direct:
            attempt = Attempt(options.limits, options.on_conflict, random_id())
        else:
            slot_check.check(task, options.on_store_error)
            attempt = headers.attempt_of(task, request, options, notes := headers.take_notes(request))
            if not request.is_eager:
                return self._acquire_or_defer(key, attempt, notes)
        through_outages = options.on_store_error == "defer"
        return acquire_in_place(store_for(task.app), key, attempt, task, options.limits.max_delay, through_outages)

    def _acquire_or_defer(self, key: str, attempt: Attempt, notes: headers.Notes) -> Answer:
        """Deferring leaves by raising ``Ignore``. So this only loops if the broker fails, or for a lost result."""
        task, store, on_store_error = self.task, store_for(self.task.app), options_of(self.task).on_store_error
        if attempt.is_repeat:
            self._restore_earlier_result()
        while True:
            attempt, answer = acquire_for_message(store, key, attempt, task)
            if isinstance(answer, Discard):
                attempt = attempt._replace(arrival=self._discard_unless_needed(key, answer))
                if attempt.arrival is Arrival.RESULT_LOST:
                    continue
                answer = Wait("copy", attempt.task_id, delay=SECOND)
            if isinstance(answer, StoreUnavailable) and deferral.outage_choice(answer, on_store_error) != "defer":
                change_later(store, key, marks.remove, attempt.call_id)
                return answer
            if not isinstance(answer, Wait | StoreUnavailable):
                return answer
            notes = headers.notes_of(attempt, notes.get("outages", 0))
            deferral.defer(task, key, answer, notes)

    def _discard_unless_needed(self, key: str, discard: Discard) -> Arrival:
        """Stop a duplicate of a finished message by raising ``Ignore``, unless the original's result may be lost."""
        self._restore_earlier_result()
        is_result_missing = results.is_missing(self.task) if discard.result_age else False
        return duplicates.reconsider(discard, is_result_missing) or canvas.discard(self.task, key, discard)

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
        dropped = canvas.announce_drop(task, None if self.is_direct else str(task.request.id), key, refusal)
        if options_of(task).returns_none:
            return False
        if self._is_message():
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
