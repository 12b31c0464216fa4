"""The task classes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from celery import Celery, Task, states
from celery.exceptions import Ignore
from celery.result import EagerResult
from celery.utils.imports import symbol_by_name

from celery_dblock.errors import TaskDropped
from celery_dblock.locks import status
from celery_dblock.locks.lease import Lease
from celery_dblock.stores.connect import store_for
from celery_dblock.tasks import guard
from celery_dblock.tasks.options import Options, read_options
from celery_dblock.tasks.publish import publish
from celery_dblock.util.units import Duration


class LockedTask(Task):
    """All that `SingletonTask` and `ThrottledTask` do. They differ only in their defaults."""

    lock_concurrency: int | None
    lock_key: str | Sequence[str] | Callable[..., object]
    lock_on_conflict: str
    lock_interval: Duration | None = None
    lock_rate: str | float | None = None
    lock_name: str | None = None
    lock_ttl: Duration | None = None
    lock_on_store_error: str | None = None
    lock_unique: bool | str = False
    lock_unique_ttl: Duration = 3600
    lock_debounce: Duration | None = None
    lock_debounce_max: Duration | None = None

    _outermost: type | None = None
    """The class whose ``__call__`` takes the lock. None for Celery's own tasks, which ``task_cls`` makes ours too."""

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        super().bind(app)
        if cls.run is not Task.run and not str(cls.name).startswith("celery."):
            guard.protect(cls)
        return app

    @cached_property
    def _options(self) -> Options:
        # A wrong option is never cached, and so is reported on every use.
        return read_options(self)

    @property
    def lease(self) -> Lease:
        """The running call's lease."""
        return Lease(guard.holding_of(self))

    def lock_status(self, /, *args: Any, **kwargs: Any) -> status.LockStatus:
        """Who holds the lock of a call with these arguments, and when the next may start."""
        key = self._options.keys(args, kwargs)
        return status.status_of(key, *status.read_state(store_for(self.app), key))

    def unlock(self, /, *args: Any, **kwargs: Any) -> bool:
        """Free the holders and queued marks of this call's key, and tell whether it had any. No task is stopped."""
        return status.free(store_for(self.app), self._options.keys(args, kwargs), reset=False)

    def reset_lock(self, /, *args: Any, **kwargs: Any) -> bool:
        """As `unlock`, and also forget the key's interval and rate."""
        return status.free(store_for(self.app), self._options.keys(args, kwargs), reset=True)

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Any:
        send = partial(super().apply_async, args, kwargs, shadow=shadow)
        options.update(task_id=task_id, producer=producer, link=link, link_error=link_error)
        return publish(self, send, args or (), kwargs or {}, options) if self._outermost else send(**options)

    def apply(self, *args: Any, **kwargs: Any) -> EagerResult:
        result = super().apply(*args, **kwargs)
        # Only Ignore stops an eager call without errbacks, but it would read as a success.
        if isinstance(result.result, Ignore) and result.result.args and isinstance(result.result.args[0], TaskDropped):
            return EagerResult(result.id, result.result.args[0], states.REVOKED, name=self.name)
        return result

    def on_replace(self, sig: Any) -> Any:
        # An eager replacement runs inside this call, and would wait for it for ever.
        if self.request.is_eager and (holding := guard.holding_of(self)):
            holding.release("handed on")
        return super().on_replace(sig)

    # Naming a base class takes the place of the one that Celery gives a Django project.

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        self._django_method("delay_on_commit")(*args, **kwargs)

    def apply_async_on_commit(self, /, *args: Any, **kwargs: Any) -> None:
        self._django_method("apply_async_on_commit")(*args, **kwargs)

    def _django_method(self, name: str) -> Any:
        inherited = getattr(super(), name, None)
        return inherited or partial(getattr(symbol_by_name("celery.contrib.django.task:DjangoTask"), name), self)


class SingletonTask(LockedTask):
    """Calls with equal arguments never overlap. One that cannot start is dropped."""

    _gives_defaults = True
    lock_concurrency = 1
    lock_key = "*"
    lock_on_conflict = "drop"


class ThrottledTask(LockedTask):
    """All calls share the limits that you set, across all workers. One that cannot start waits its turn."""

    _gives_defaults = True
    lock_concurrency = None
    lock_key = ()
    lock_on_conflict = "defer"
