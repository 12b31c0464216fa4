"""Translates the parameters in hosting providers' MySQL URLs, such as ssl-mode, for PyMySQL and mysqlclient."""

import ssl
from typing import Any

import sqlalchemy as sa

from celery_dblock.errors import ConfigurationError

_MODE_SPELLINGS = ("ssl_mode", "sslmode")
_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_MULTI_STATEMENTS = 1 << 16
_TLS_FILES = ("ca", "capath", "cert", "key", "key_password", "password", "cipher")


def create_engine(url: sa.URL, connect_args: dict[str, Any], **options: Any) -> sa.Engine:
    """Call SQLAlchemy's ``create_engine`` with parameters that the driver knows, and that are at least as strict."""
    # The store reconnects by itself, so "reconnect" has nothing to add.
    query = {name.replace("ssl-", "ssl_"): value for name, value in url.query.items() if name != "reconnect"}
    arguments, is_pymysql = dict(connect_args), url.get_driver_name() == "pymysql"
    mode = _take_mode(query, arguments)
    if mode and is_pymysql:
        arguments |= _for_pymysql(mode, query, arguments)
    elif mode:
        arguments["ssl_mode"] = mode
    engine = sa.create_engine(url.set(query=query), connect_args=arguments, **options)
    sa.event.listen(engine, "do_connect", _allow_batches)
    # Whoever uses mysqlclient's own spelling, ssl_mode, gets what mysqlclient makes of it.
    if mode == "REQUIRED" and not is_pymysql and "ssl_mode" not in {*url.query, *connect_args}:
        sa.event.listen(engine, "connect", _insist_on_tls)
    return engine


def _allow_batches(_dialect: object, _record: object, _arguments: object, parameters: dict[str, Any]) -> None:
    """An argument of our own would replace the flags that SQLAlchemy sets."""
    parameters["client_flag"] = parameters.get("client_flag", 0) | _MULTI_STATEMENTS


def _take_mode(*places: dict[str, Any]) -> str | None:
    """Remove the TLS mode from the places where it may be given, and return it."""
    found = [place.pop(name) for place in places for name in list(place) if name.lower() in _MODE_SPELLINGS]
    modes = {str(mode).upper() for mode in found}
    if len(modes) > 1 or not modes <= set(_MODES):
        raise ConfigurationError(f"The store's ssl-mode is not valid: give it once, as one of {', '.join(_MODES)}")
    return modes.pop() if modes else None


def _for_pymysql(mode: str, query: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove all the TLS settings from the query and the arguments, and return the ones that replace them."""
    import pymysql

    if mode != "DISABLED" and pymysql.VERSION < (1, 2):
        raise ConfigurationError(
            f"PyMySQL {pymysql.VERSION_STRING} cannot insist on TLS, as ssl-mode={mode} may ask: upgrade PyMySQL to 1.2"
        )
    if mode == "PREFERRED":
        return {}
    given = {name: place.pop(name) for place in (query, arguments) for name in list(place) if name.startswith("ssl")}
    if isinstance(given.get("ssl"), dict):
        given |= {f"ssl_{name}": value for name, value in given.pop("ssl").items()}
    if rivals := [name for name in given if name.removeprefix("ssl_") not in _TLS_FILES]:
        raise ConfigurationError(f"Both ssl-mode and {rivals[0]} say how the store uses TLS: remove one of them")
    if mode == "DISABLED":
        return {"ssl_disabled": True}
    try:
        return {"ssl": _context(mode, given)}
    except OSError as error:
        # Like any other missing file, this may be an outage, since certificates are replaced while workers run.
        raise OSError(f"{' or '.join(given)} cannot be used: {error}") from None


def _context(mode: str, given: dict[str, Any]) -> ssl.SSLContext:
    """PyMySQL's own arguments will not do: without a CA's file, they can turn verification off."""
    ca, capath = given.get("ssl_ca"), given.get("ssl_capath")
    context = ssl.create_default_context(cafile=ca, capath=capath)
    # The certificates that MySQL makes for itself fail the strict checks that Python 3.13 turns on.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.check_hostname = mode == "VERIFY_IDENTITY"
    if mode == "REQUIRED" and not (ca or capath):
        context.verify_mode = ssl.CERT_NONE
    if "ssl_cert" in given:
        password = given.get("ssl_key_password") or given.get("ssl_password")
        context.load_cert_chain(given["ssl_cert"], given.get("ssl_key"), password)
    if "ssl_cipher" in given:
        context.set_ciphers(given["ssl_cipher"])
    return context


def _insist_on_tls(connection: Any, _: object) -> None:
    """A mysqlclient that is built on MariaDB's library takes REQUIRED as a wish, and goes on without TLS."""
    with connection.cursor() as cursor:
        cursor.execute("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
        if not cursor.fetchone()[1]:
            raise ConfigurationError("The store offers no TLS, which ssl-mode requires: turn it on in the server")
