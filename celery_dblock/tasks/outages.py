"""What a call does when the store gives it no answer."""

from celery_dblock.errors import Contended, StoreUnavailable
from celery_dblock.util import jitter
from celery_dblock.util.units import SECOND


def choice(error: StoreUnavailable, on_store_error: str) -> str:
    """The user's choice is for outages. A store that is merely crowded is waited for."""
    return "defer" if isinstance(error, Contended) else on_store_error


def delay(outages: int) -> int:
    """How long a call stays away that has met an unavailable store so many times already."""
    return round(jitter.around(min(2 ** min(outages, 5), 30)) * SECOND)
