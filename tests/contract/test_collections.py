"""The contract that every store's ordered collections keep."""

import contextlib

import pytest

from celery_dblock import SingletonTask
from celery_dblock.stores import pruning
from celery_dblock.stores.connect import store_for
from celery_dblock.stores.items import CollectionsDenied
from celery_dblock.util.units import HOUR, SECOND
from tests.contract.test_drivers import CLUSTER_RIGHTS, RIGHTS, url_with_rights
from tests.support.commands import failure, run
from tests.support.drivers import url_with_driver
from tests.support.project import ROOT
from tests.support.racing import app_on, as_task, race
from tests.support.servers import PASSWORD, QUOTED, REAL_STORES, SQL_SERVERS, Redis
from tests.support.topologies import Sentinel, redis_cluster

pytestmark = pytest.mark.oldest

ITEM_RIGHTS = ["zadd", "zrem", "zremrangebylex", "zrangebylex", "zlexcount", "pexpire"]
PLACES = ["memory", *REAL_STORES, "cluster", "sentinel", "postgresql+psycopg2", "postgresql+pg8000", "mariadb+mysqldb"]


@pytest.fixture(scope="module", params=PLACES)
def url(request, servers):
    with contextlib.ExitStack() as stack:
        if request.param == "cluster":
            yield f"redis+cluster://127.0.0.1:{stack.enter_context(redis_cluster())[0].port}"
        elif request.param == "sentinel":
            sentinel = stack.enter_context(Sentinel(stack.enter_context(Redis("--requirepass", PASSWORD)), PASSWORD))
            yield f"sentinel://:{QUOTED}@127.0.0.1:{sentinel.port}/3?master_name=main"
        else:
            yield url_with_driver(servers, request.param)


@pytest.fixture
def settings(request):
    return {"dblock_namespace": request.node.originalname[-60:], "dblock_timeout": 60}


@pytest.fixture
def store(url, make_app, settings):
    return store_for(make_app(url, **settings))


def positions(store, within):
    return [item.position for item in store.collections.each(within)]


def test_a_range_can_skip_its_first_items_and_many_ranges_are_read_in_order(store):
    collection = store.collections.named("list")
    store.collections.add(*(collection.item(f"{number:02}") for number in range(40)))
    assert positions(store, collection.starting_with("1", 4)._replace(skip=3)) == [str(each) for each in range(13, 20)]
    assert positions(store, collection.starting_with("1")._replace(skip=10)) == []
    found = store.collections.read_many([collection.starting_with(f"{number:02}") for number in range(45)])
    assert [[item.position for item in items] for items in found] == [[f"{n:02}"] * (n < 40) for n in range(45)]


def test_keys_are_listed_without_their_records_which_are_then_read_together(store):
    keys = [f"k*%_{number}é\ud800" for number in range(30)]
    for key in [*keys, "k*x", "kx%_"]:
        store.update(key, lambda _, now, key=key: (None, {"key": key}, now + HOUR))
    store.collections.add(store.collections.named("k").item("a"))
    assert {f"k*%_{rest}" for rest in store.keys("k*%_")} == set(keys)
    assert [data for data, _ in store.read_all(["absent", *keys])] == [{}, *({"key": key} for key in keys)]


def test_items_come_back_whole_and_in_the_order_of_their_bytes(store):
    collection, body = store.collections.named("list"), "é'\"%s\\ :x" + "y" * 1_500_000
    wanted = ["A", "a", "a ", "a b", "a%", "a0", "a~", "b" * 750]
    assert store.collections.add(*(collection.item(position, position.upper()) for position in reversed(wanted)))
    assert store.collections.add(large := collection.item("c", body))
    for page in (1, 3, 100):
        found = list(store.collections.each(collection.starting_with("", page)))
        assert found == [*(collection.item(position, position.upper()) for position in wanted), large]


def test_one_read_has_several_ranges_and_the_stores_time(store):
    one, other = store.collections.named("one"), store.collections.named("one more")
    store.collections.add(*map(one.item, ["a1", "a2", "a3", "b1"]), other.item("a0"))
    ranges = [one.starting_with("a", 2), one.starting_with("c"), other.starting_with("", 9), one.starting_with("", 9)]
    found, now = store.collections.read(*ranges, ranges[3].after("a2"), ranges[3].past("a"))
    assert [[item.position for item in items] for items in found] == [
        ["a1", "a2"],
        [],
        ["a0"],
        ["a1", "a2", "a3", "b1"],
        ["a3", "b1"],
        ["b1"],
    ]
    assert now == pytest.approx(store.read("key")[1], abs=30 * SECOND)
    assert [store.collections.count(each) for each in ranges] == [3, 0, 1, 4]


def test_items_are_added_all_or_none_across_collections(store):
    one, other = store.collections.named("one"), store.collections.named("other", lifetime=HOUR)
    assert store.collections.add(one.item("a", "first"), other.item("a"))
    assert not store.collections.add(other.item("b"), one.item("a", "second"), one.item("b"))
    found, _ = store.collections.read(one.starting_with("", 9), other.starting_with("", 9))
    assert found == [[one.item("a", "first")], [other.item("a")]]


def test_an_item_is_replaced_only_if_it_is_unchanged_and_the_new_position_is_free(store):
    one, other, replace = store.collections.named("one"), store.collections.named("other"), store.collections.replace
    store.collections.add(one.item("a", "x"), one.item("b", "y"))
    assert not replace(one.item("a", "X"), one.item("c"))
    assert not replace(one.item("missing"), one.item("c"))
    assert not replace(one.item("a", "x"), one.item("b", "z"))
    assert replace(one.item("a", "x"), one.item("a", "x"))
    assert replace(one.item("a", "x"), one.item("a", "z"))
    assert replace(one.item("a", "z"), other.item("c", "moved"))
    found, _ = store.collections.read(one.starting_with("", 9), other.starting_with("", 9))
    assert found == [[one.item("b", "y")], [other.item("c", "moved")]]


def test_removing_takes_exactly_the_positions_named(store):
    one, other = store.collections.named("one"), store.collections.named("other")
    store.collections.add(*(one.item(position, "body") for position in ["a", "a b", "ab", "b"]), other.item("b"))
    store.collections.remove([one.item("a"), one.item("missing"), other.item("b")])
    assert positions(store, one.starting_with("", 9)) == ["a b", "ab", "b"]
    assert store.collections.first(other.starting_with("")) is None


def test_collections_keep_apart_from_records_and_from_other_namespaces(url, store, make_app):
    store.collections.add(store.collections.named("lock:").item("a"))
    other = store_for(make_app(url, dblock_namespace="é" * 64))
    assert other.collections.add(other.collections.named("lock:").item("a" * 750))
    assert list(store.scan("")) == []
    assert positions(store, store.collections.named("lock:").starting_with("", 9)) == ["a"]


def test_of_many_processes_one_gets_each_item(url, store, settings):
    if url == "memory://":
        pytest.skip("processes do not share memory")
    queue = store.collections.named("queue")
    store.collections.add(*(queue.item(f"w{number:02}") for number in range(40)))

    def take_all(number, _):
        collections, taken = store_for(app_on(url, **settings)).collections, []
        while item := collections.first(queue.starting_with("w")):
            if collections.replace(item, queue.item(f"r{item.position}", str(number))):
                taken.append(item.position)
        return taken

    assert sorted(position for taken in race(4, take_all) for position in taken) == [f"w{n:02}" for n in range(40)]


@pytest.mark.parametrize("kind", [*SQL_SERVERS, "sqlite"])
def test_pruning_removes_items_whose_time_is_up_and_never_reads_the_permanent_ones(kind, make_app):
    store = store_for(make_app(kind))
    collections = [store.collections.named(f"c{life}", life) for life in (None, HOUR, -HOUR)]
    store.collections.add(*(collection.item("a") for collection in collections))
    assert len(list(store.records(b""))) == 2
    assert pruning.prune(store) == 1
    assert [store.collections.count(collection.starting_with("")) for collection in collections] == [1, 1, 0]


def test_redis_expires_only_a_collection_that_has_a_lifetime(cleanup, make_app):
    server = cleanup.enter_context(Redis())
    collections = store_for(make_app(url_with_rights([server], RIGHTS + ITEM_RIGHTS))).collections
    collections.add(collections.named("kept").item("a"), collections.named("brief", HOUR).item("a"))
    assert server.client().ttl("dblock:{:}kept") == -1
    assert 3000 < server.client().ttl("dblock:{:}brief") <= 3600


def test_a_redis_user_without_the_rights_is_told_so_at_once(cleanup, make_app, heard):
    failures = heard("store_failed")
    store = store_for(make_app(url_with_rights([cleanup.enter_context(Redis())], RIGHTS), dblock_timeout=3600))
    with pytest.raises(CollectionsDenied, match="grant its user ZADD"):
        store.collections.add(store.collections.named("one").item("a"))
    assert (store.read("key")[0], failures) == ({}, [])


def test_with_the_rights_of_the_first_release_calls_wait_in_the_broker_and_all_else_works(cleanup, make_app):
    url = url_with_rights([cleanup.enter_context(Redis())], RIGHTS)
    app = make_app(url, broker_url=url, dblock_timeout=60)
    task = as_task(app, lambda: None, name="job", base=SingletonTask)
    assert "wait in the broker, for lack of rights" in run(app, "check").stdout
    assert (task.lock_status().waiting, task.unlock(), run(app, "show", "job").exit_code) == (0, False, 0)
    assert "grant its user ZADD" in failure(make_app(url, dblock_wait_in="store", dblock_timeout=60), "check")


def test_the_documented_rights_let_calls_wait_on_a_cluster(make_app):
    documented = (ROOT / "docs/stores.md").read_text().partition("## Rights")[2]
    assert [right for right in ITEM_RIGHTS if f"`{right.upper()}`" not in documented] == []
    with redis_cluster() as nodes:
        app = make_app(url_with_rights(nodes, CLUSTER_RIGHTS + ITEM_RIGHTS), dblock_wait_in="store", dblock_timeout=60)
        assert "wait in the store" in run(app, "check").stdout
