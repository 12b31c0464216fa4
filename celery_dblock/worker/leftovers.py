"""Finds the settings of libraries that an app has replaced with this one. They would seem to have an effect."""

from collections.abc import Iterator

from celery import Celery

_REMEDIES = {
    "once": "remove it, and put its URL in dblock_backend",
    "singleton_backend_url": "rename it to dblock_backend",
    "singleton_backend_kwargs": "rename it to dblock_backend_options",
    "singleton_backend_class": "remove it, as the scheme of dblock_backend chooses the store",
    "singleton_key_prefix": "use dblock_namespace",
    "singleton_raise_on_duplicate": 'remove it, and set lock_unique="raise" on the tasks',
    "singleton_lock_expiry": "remove it, as leases renew themselves (see dblock_ttl and lock_unique_ttl)",
    "singleton_json_encoder_class": "remove it, and give lock_key a function if different values must share a key",
    "redbeat_redis_url": "remove it, and choose the store with dblock_backend",
    "redbeat_redis_options": "remove it, and use dblock_backend_options",
    "redbeat_key_prefix": "use dblock_namespace",
}


def leftover_settings(app: Celery) -> Iterator[str]:
    """Yield a warning for each such setting. It never shows the value, which may hold a password."""
    keys = [str(key) for key in app.conf]
    prefix = (app.conf.prefix or "").lower()
    for key in keys:
        name = key.lower().removeprefix(prefix or "celery_")
        # Outside Celery's namespace are all the other settings of a Django project, so only an exact name counts.
        is_for_celery = key.lower().startswith(prefix) or name in _REMEDIES
        if is_for_celery and (library := _unused_library(app, name)):
            remedy = _REMEDIES.get(name, "remove it")
            yield f"The setting {key} is for {library}, which this app does not use, so it is ignored: {remedy}"


def _unused_library(app: Celery, setting: str) -> str | None:
    if setting == "once" and not _has_task_of(app, "celery_once", "once_config"):
        return "celery-once"
    if setting.startswith("singleton_") and not _has_task_of(app, "celery_singleton", "singleton_config"):
        return "celery-singleton"
    # A beat can be given RedBeat on its command line, so only a setting that names our scheduler rules that out.
    if setting.startswith("redbeat_") and "dblock" in str(app.conf.beat_scheduler):
        return "RedBeat"
    return None


def _has_task_of(app: Celery, package: str, attribute: str) -> bool:
    """The attribute finds a copy of the library that a project keeps under its own name."""
    classes = {kind for task in app.tasks.values() for kind in type(task).__mro__}
    return any(str(kind.__module__).partition(".")[0] == package or attribute in vars(kind) for kind in classes)
