"""Says what to do about a store that cannot be used. The worker's log and ``dblock check`` give the same advice."""

import re
from collections.abc import Iterable

from celery_dblock.errors import ConfigurationError, Contended, StoreUnavailable
from celery_dblock.stores.crowding import ServerFull

REDIS_DENIAL = r"noperm|no permissions|acl failure|executing the script can't"

# The first remedy whose pattern is found in the driver's message applies.
_REMEDIES = {
    r"read.?only": "it is a read-only replica: point dblock_backend at the primary",
    REDIS_DENIAL: (
        "grant the Redis user EVAL, EVALSHA, GET, SET, TIME, SELECT, SCAN and MGET on the keys dblock:*, "
        "and on a cluster CLUSTER SLOTS, COMMAND, ASKING and INFO; docs/stores.md has the whole list"
    ),
    r"command denied|permission denied": (
        "grant SELECT, INSERT, UPDATE and DELETE on the table, and CREATE or else run the DDL of `dblock schema`"
    ),
    r"no master found": "check that the sentinels run and know master_name, and give their login in sentinel_kwargs",
    r"cluster mode is not enabled": "the server is not a cluster: use a redis:// URL",
    r"^(moved )?\d+ \S+:\d+$": "the server is part of a cluster: use a redis+cluster:// URL",
    r"'cryptography' package": "pip install cryptography, which PyMySQL needs to log in without TLS",
    r"access denied|authenticat|password|wrongpass|noauth": "correct the user and password, or grant them access",
    r"unknown database|database \S+ does not exist|unable to open|db index": (
        "create the database, or correct its name or number"
    ),
    r"no such file|file \S+ does not exist": "correct the path of the socket or the TLS file, or start the server",
    r"no such table|n[o']t exist": "run the DDL of `dblock schema`, or set dblock_create_table = True",
    r"certificate|ssl|tls": "correct the TLS settings, such as the CA's file, in the URL or in dblock_backend_options",
}

BAD_ARGUMENT = (TypeError, ValueError, AttributeError, NotImplementedError)
"""What drivers raise for an argument that they do not know, or whose value they cannot use."""


def remedy_for(error: StoreUnavailable) -> str:
    if isinstance(error.__cause__, ServerFull):
        return "let the server take more connections, or put a pooler in front of it"
    if isinstance(error, Contended):
        cause = str(error.__cause__)
        otherwise = "look for what keeps it busy, such as a long transaction, or raise dblock_timeout"
    else:
        cause = str(error).partition(" is unavailable: ")[2]
        otherwise = "check that it runs, and that this host can reach its address"
    remedies = (remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, cause, re.IGNORECASE))
    return next(remedies, otherwise)


def refused_settings(driver: str, error: object, names: Iterable[str], secrets: Iterable[str]) -> Exception:
    """Make the error for settings that a driver cannot use. Its own message does not always say which one it means."""
    cause = " ".join(str(error).split())
    for secret in secrets:
        cause = cause.replace(secret, "***")
    given = f" ({listed})" if (listed := ", ".join(sorted(names))) else ""
    return ConfigurationError(
        f"The store's settings are not valid for {driver}: {cause}. Correct the URL's parameters and the options"
        f"{given}, or set dblock_backend to a URL that this driver takes"
    )


def as_outage(error: Exception) -> Exception:
    """Make the error for a failure that is not the driver's, such as that of a hook which fetches a password."""
    return ConnectionError(f"{type(error).__name__}: {error}")
