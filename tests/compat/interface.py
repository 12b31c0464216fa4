"""Describes the interface that users write against, as plain data."""

import base64
import inspect
import pickle

from celery.utils.imports import symbol_by_name
from click.testing import CliRunner

import celery_dblock
from celery_dblock import signals
from celery_dblock.cli import dblock
from tests.support.racing import app_on

PATHS = [
    *(f"celery_dblock:{name}" for name in celery_dblock.__all__),
    "celery_dblock.beat:Scheduler",
    "celery_dblock.rows:Claim",
    "celery_dblock.rows:claim_rows",
    "celery_dblock.testing:LockTester",
    # A task may return a status, and a result that is pickled names its classes by their modules.
    "celery_dblock.locks.status:HolderStatus",
    "celery_dblock.locks.status:LockStatus",
]


def describe_names():
    return {path: _describe(symbol_by_name(path)) for path in PATHS}


def _describe(thing):
    if not isinstance(thing, type):
        return {"parameters": _parameters(thing)}
    ours = [kind for kind in thing.__mro__ if kind.__module__.startswith("celery_dblock")]
    names = {name for kind in ours for name in vars(kind) if not name.startswith("_")}
    members = {name: inspect.getattr_static(thing, name) for name in names}
    described = {
        "members": {name: _describe_member(member) for name, member in members.items()},
        "bases": sorted(kind.__name__ for kind in thing.__mro__[1:] if not kind.__name__.startswith(("_", "Locked"))),
    }
    # A lease comes from the library, so its constructor is no part of the interface.
    if thing.__init__ in [vars(kind).get("__init__") for kind in ours] and thing.__name__ != "Lease":
        described["parameters"] = _parameters(thing.__init__)
    return described


def _describe_member(member):
    if isinstance(member, property):
        return "property"
    function = getattr(member, "__func__", member)
    return {"parameters": _parameters(function)} if callable(function) else repr(member)


def _parameters(function):
    return [
        {
            "name": each.name,
            "kind": each.kind.name,
            "default": None if each.default is each.empty else repr(each.default),
        }
        for each in inspect.signature(function).parameters.values()
    ]


def describe_signals():
    return {name: sorted(getattr(signals, name).providing_args) for name in signals.__all__}


def describe_commands():
    def describe(parameter):
        default = parameter.default if isinstance(parameter.default, str | int) else None
        return {"type": parameter.type.name, "required": parameter.required, "default": default or None}

    CliRunner().invoke(dblock, ["--help"])  # The subcommands are loaded on first use.
    return {
        name: {parameter.opts[0]: describe(parameter) for parameter in command.params}
        for name, command in dblock.commands.items()
    }


def store_errors():
    """Each error as a result backend keeps it, with JSON and with pickle."""
    backend, stored = app_on("memory://", result_backend="cache+memory://").backend, {}
    for name, kind in vars(celery_dblock.errors).items():
        if isinstance(kind, type) and issubclass(kind, celery_dblock.DblockError) and not name.startswith("_"):
            error = kind("why", "key", "held", "id", 1.5) if name in ("LockBusy", "TaskDropped") else kind("why")
            stored[name] = {
                "json": backend.prepare_exception(error, "json"),
                "pickle": base64.b64encode(pickle.dumps(error, protocol=4)).decode(),
                "attributes": vars(error),
            }
    return stored
