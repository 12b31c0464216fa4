"""The task classes that users name as ``base``."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from celery import Celery, Task, states
from celery.exceptions import Ignore
from celery.result import EagerResult
from celery.utils.imports import symbol_by_name
from kombu import Producer

from celery_dblock.errors import TaskDropped
from celery_dblock.locks.lease import Lease
from celery_dblock.locks.limit import Limit
from celery_dblock.locks.status import LockStatus
from celery_dblock.policy.model import Outcome
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import wrapping
from celery_dblock.tasks.back_off import back_off
from celery_dblock.tasks.execution import running_execution
from celery_dblock.tasks.ignored import warn_of_call_options
from celery_dblock.tasks.options import options_of
from celery_dblock.tasks.publish import publish
from celery_dblock.util.units import Duration
from celery_dblock.waiting import order
from celery_dblock.waiting.calls import Calls
from celery_dblock.waiting.status import status_of_key


class LockedTask(Task):  # type: ignore[type-arg]
    """All that `SingletonTask` and `ThrottledTask` do. They differ only in their defaults."""

    lock_concurrency: int | Callable[..., int | None] | None
    lock_key: str | Sequence[str] | Callable[..., object]
    lock_on_conflict: str
    lock_interval: Duration | None = None
    lock_rate: str | float | Callable[..., str | float | None] | None = None
    lock_name: str | None = None
    lock_ttl: Duration | None = None
    lock_on_store_error: str | None = None
    lock_unique: bool | str = False
    lock_unique_ttl: Duration = 3600
    lock_debounce: Duration | None = None
    lock_debounce_max: Duration | None = None
    lock_ordered: bool = False
    lock_limits: Sequence[Limit] = ()
    lock_done_for: Duration | None = None

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        """Celery calls this for each task class. Its built-in tasks get here too under ``task_cls``, and stay plain."""
        super().bind(app)
        if cls.run is not Task.run and not str(cls.name).startswith("celery."):
            wrapping.wrap(cls)
        return app

    @property
    def lease(self) -> Lease:
        """The `Lease` of the running call.

        Example::

            @app.task(base=SingletonTask, bind=True)
            def export(self):
                return self.lease.token
        """
        execution = running_execution(self)
        return Lease(execution.keeper, execution.needs)

    def back_off(self, delay: object = None, *, limit: Limit | None = None, max_back_offs: int = 20) -> NoReturn:
        """Pause a limit for all workers, and have this call wait at the front of its lane. That spends no retry.

        This raises, as ``retry`` does. After `max_back_offs`, and in a direct or eager call, it raises `LockBusy`.

        Args:
            delay: A duration, or a ``Retry-After`` value in either form. With None or anything else, the pause is 1 s,
                and doubles for each of the call's back-offs up to a minute. It is at most a day, and never shortens
                another pause.
            limit: The one of ``lock_limits`` whose key to pause. The default is the task's own key, or else that of its
                first limit.
            max_back_offs: How many times the call may wait in this way.

        Example::

            @app.task(base=ThrottledTask, bind=True, lock_rate="60/m")
            def fetch(self, url):
                status, headers = 200, {}  # What the API has answered.
                if status == 429:
                    raise self.back_off(headers.get("Retry-After"))
        """
        back_off(running_execution(self), delay, limit, max_back_offs)

    def lock_status(self, /, *args: Any, **kwargs: Any) -> LockStatus:
        """Tell who holds a call's lock, when the next call may start, and how many are parked.

        Args:
            args, kwargs: The arguments of the call, from which its key is made.

        Example::

            is_running = bool(sync.lock_status("acme").holders)
        """
        return status_of_key(Calls(store_for(self.app)), options_of(self).main_key(args, kwargs))

    def unlock(self, /, *args: Any, **kwargs: Any) -> bool:
        """Free a call's lock of its holders and queued marks, and return whether it had any. No task is stopped.

        Args:
            args, kwargs: The arguments of the call, from which its key is made.

        Example::

            sync.unlock("acme")
        """
        return order.release(Calls(store_for(self.app)), options_of(self).main_key(args, kwargs), reset=False)

    def reset_lock(self, /, *args: Any, **kwargs: Any) -> bool:
        """Do as `unlock` does, and also forget the lock's interval and rate, and that its work is done.

        Args:
            args, kwargs: The arguments of the call, from which its key is made.

        Example::

            sync.reset_lock("acme")
            sync.delay("acme")  # It runs now, however recent the last run was.
        """
        return order.release(Calls(store_for(self.app)), options_of(self).main_key(args, kwargs), reset=True)

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        producer: Producer | None = None,
        link: object = None,
        link_error: object = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Any:
        """Send a call as Celery does. With ``lock_unique``, this may return an earlier call's result instead."""
        warn_of_call_options(self, options)
        send = partial(super().apply_async, args, kwargs, shadow=shadow)  # type: ignore[arg-type]
        options.update(task_id=task_id, producer=producer, link=link, link_error=link_error)
        is_locked = wrapping.locking_class(self)
        return publish(self, send, args or (), kwargs or {}, options) if is_locked else send(**options)

    def apply(self, *args: Any, **kwargs: Any) -> "EagerResult[Any]":
        """Run a call in this process, as Celery does. If it is dropped, its result is REVOKED."""
        result = super().apply(*args, **kwargs)
        # Only Ignore stops an eager call without running its errbacks, but Celery would not report that as an error.
        if isinstance(result.result, Ignore) and result.result.args and isinstance(result.result.args[0], TaskDropped):
            return EagerResult(result.id, result.result.args[0], states.REVOKED, name=self.name)
        return result

    def on_replace(self, sig: Any) -> Any:
        """Release the lock before an eager ``replace()``, because the replacement runs inside this call."""
        if self.request.is_eager:
            running_execution(self).release(Outcome.IGNORED)
        return super().on_replace(sig)

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """Call ``delay`` when Django's transaction commits, as Celery's own task class for Django does."""
        self._django_method("delay_on_commit")(*args, **kwargs)

    def apply_async_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        """Call ``apply_async`` when Django's transaction commits, as Celery's own task class for Django does."""
        self._django_method("apply_async_on_commit")(*args, **kwargs)

    def _django_method(self, name: str) -> Callable[..., None]:
        """``base=`` replaces the class that Celery gives a Django project, so borrow the method from that class."""
        inherited = getattr(super(), name, None)
        return inherited or partial(getattr(symbol_by_name("celery.contrib.django.task:DjangoTask"), name), self)


class SingletonTask(LockedTask):
    """A task whose calls with equal arguments never overlap. A call that cannot start is dropped.

    Give these options to ``@app.task``, or set them in a subclass. A duration is seconds, a timedelta, or text such as
    "10m". docs/reference.md has the details.

    Args:
        lock_concurrency: The most runs at once for a key. The default is 1. It may be a function of the task's
            arguments, as may the rate.
        lock_interval: The least time between two starts.
        lock_rate: The most starts in a period, such as "100/m".
        lock_key: Which calls share the limits: "*" (the default) for those with equal arguments, the names of some
            parameters, [] for all calls, or a function of the task's arguments.
        lock_name: Tasks with the same lock name share their locks. The default is the task's name.
        lock_on_conflict: What becomes of a call that cannot start: "drop" (the default), "return_none", "defer" or
            "coalesce".
        lock_ttl: The length of the lease, which is renewed while the task runs. The default is ``dblock_ttl``.
        lock_on_store_error: "defer", "run" or "fail". The default is ``dblock_on_store_error``.
        lock_unique: With True, ``delay()`` returns the result of an equal call that is queued or running. With
            "raise", it raises `LockBusy` instead.
        lock_unique_ttl: How long a queued call still counts if its message is lost. The default is an hour.
        lock_debounce: Run only the last call, once calls have paused for this long.
        lock_debounce_max: Run anyway this long after the first call of a burst.
        lock_ordered: Start the calls on a key in the order in which they were sent. Each waits, and none is dropped.
        lock_limits: Up to eight of `Limit`, which other tasks may share. A call takes them all together with its own
            lock, or waits.
        lock_done_for: After a run has succeeded, drop the other calls on its key for this long. It cannot undo a kill
            between a side effect and the end of the run.

    Example::

        @app.task(base=SingletonTask, lock_interval="10m")
        def rebuild_index(): ...
    """

    _gives_defaults = True
    lock_concurrency = 1
    lock_key = "*"
    lock_on_conflict = "drop"


class ThrottledTask(LockedTask):
    """A task whose calls all share the limits that you set, across all workers. A call that cannot start waits.

    It takes the options of `SingletonTask`. These have other defaults:

    Args:
        lock_concurrency: None, for no limit. Set this, ``lock_rate``, ``lock_interval`` or ``lock_limits``.
        lock_key: [], so that all calls share one lock.
        lock_on_conflict: "defer".

    Example::

        @app.task(base=ThrottledTask, lock_rate="100/m", lock_concurrency=5, lock_key="tenant")
        def call_api(tenant, payload): ...
    """

    _gives_defaults = True
    lock_concurrency = None
    lock_key = ()
    lock_on_conflict = "defer"
