"""`Limit`, as users write it."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass

from celery_dblock.util.units import Duration


@dataclass(frozen=True)
class Limit:
    """A limit that several tasks can share, by listing it in ``lock_limits``. `lock` takes one too.

    Its values are checked where it is used, so that an error can name the task. A function is given the task's
    arguments as a ``lock_key`` function is, once for each attempt and in the process that runs the task.

    Args:
        name: The lock's name. A task with this ``lock_name``, and `lock` with this name, share the lock.
        key: Which calls share the limit, as for ``lock_key``. The default is all of them.
        concurrency: The most runs at once, or a function that returns that. None is no limit, and at 0 calls wait.
        rate: The most starts in a period, such as "100/m", or a function that returns that.
        interval: The least time between two starts.
        cost: What a call counts as, or a function that returns that: a whole number from 0. It counts against the
            rate, or against the concurrency if there is no rate.

    Example::

        requests = Limit("llm", rate="60/m", concurrency=5)
        tokens = Limit("llm-tokens", rate="20000/m", cost=lambda prompt, **_: len(prompt) // 4)

        @app.task(base=ThrottledTask, lock_limits=[requests, tokens])
        def summarize(tenant, prompt): ...
    """

    name: str
    _: KW_ONLY
    key: str | Sequence[str] | Callable[..., object] = ()
    concurrency: int | Callable[..., int | None] | None = None
    rate: str | float | Callable[..., str | float | None] | None = None
    interval: Duration | None = None
    cost: int | Callable[..., int] = 1

    def __post_init__(self) -> None:
        if isinstance(self.key, list):
            object.__setattr__(self, "key", tuple(self.key))
