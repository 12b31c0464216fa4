"""A swap keeps to its bounds on the store's clock."""

import pytest

from celery_dblock.stores.base import NO_RECORD, Record
from celery_dblock.stores.connect import store_for
from celery_dblock.util.units import HOUR
from tests.support.drivers import url_with_driver
from tests.support.servers import REAL_STORES

pytestmark = pytest.mark.oldest


@pytest.mark.parametrize(
    "place", ["memory", *REAL_STORES, "postgresql+psycopg2", "postgresql+pg8000", "mariadb+mysqldb"]
)
def test_neither_a_new_record_nor_a_change_is_written_outside_the_bounds(place, servers, make_app):
    store = store_for(make_app(url_with_driver(servers, place), dblock_timeout=60))
    now = store.read("key")[1]

    def swap(version, new, earliest, latest):
        answer = store.retrying(lambda connection: connection.swap(b"key", version, new, earliest, latest))
        return isinstance(answer, int), store.retrying(lambda connection: connection.read(b"key")).record

    old = NO_RECORD
    for new in (Record(now, now + 3 * HOUR, "first"), Record(now + 1, now + 3 * HOUR, "second")):
        assert swap(old.version, new, now - 2 * HOUR, now - HOUR) == (False, old)
        assert swap(old.version, new, now + HOUR, now + 2 * HOUR) == (False, old)
        assert swap(old.version, new, now - HOUR, now + HOUR) == (True, new)
        old = new
    assert swap(0, Record(now + 2, now + 3 * HOUR, "third"), now - HOUR, now + HOUR) == (False, old)
