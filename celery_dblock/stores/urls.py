"""Tells what kind of store a URL names, and hides its secrets, even in a URL that is too malformed to parse."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

_SQL = ("mysql", "mariadb", "postgres", "postgresql", "sqlite")
_REDIS = ("redis", "rediss", "valkey", "valkeys", "sentinel", "socket")
_SECRET_NAME = r"[\w-]*(?:pass|pwd|secret|token)[\w-]*"
# The match is greedy, so that a password with an unescaped "@" is hidden whole.
_PASSWORD = re.compile(r"(://[^:/]*:)(.*)(@)", re.DOTALL)
_PARAMETER = re.compile(rf"([?&]{_SECRET_NAME}=)([^&]*)()", re.IGNORECASE)


def plain(url: str) -> str:
    """Remove the prefix that Celery's result backend or kombu's SQL transport wants."""
    return re.sub(r"^(db|sqla|sqlalchemy)\+", "", url.strip())


def kind_of(url: str) -> str | None:
    """Return "sql", "redis" or "memory", or None for any other URL."""
    scheme, found, _ = plain(url).partition("://")
    family = scheme.partition("+")[0] if found else ""
    return "sql" if family in _SQL else "redis" if family in _REDIS else "memory" if family == "memory" else None


def split_list(url: str) -> list[str]:
    return re.split(r"\s*;\s*(?=[\w+]+://)", url.rstrip("; "))


def redact(url: str) -> str:
    if "://" not in url:
        return "(text that is no URL)"
    return ";".join(_PASSWORD.sub(r"\1***\3", _PARAMETER.sub(r"\1***", part)) for part in split_list(url))


def has_password_parameter(url: str) -> bool:
    return _PARAMETER.search(url) is not None


def secrets_of(url: str, options: Mapping[str, Any]) -> tuple[str, ...]:
    """List the secrets, longest first, so that removing one from a message leaves no part of another."""
    found = {
        match[2] for part in split_list(url) for regex in (_PASSWORD, _PARAMETER) for match in regex.finditer(part)
    }
    found |= {unquote(secret) for secret in found}
    for name, value in options.items():
        if isinstance(value, Mapping):
            found.update(secrets_of("", value))
        elif isinstance(value, str) and re.fullmatch(_SECRET_NAME, name, re.IGNORECASE):
            found.add(value)
    return tuple(sorted(filter(None, found), key=len, reverse=True))
