"""Who may see the dashboard, and who may act in it."""

import contextlib
import os

import flask
import pytest
from werkzeug.middleware.dispatcher import DispatcherMiddleware

from celery_dblock import ConfigurationError, Locks, Schedules, lock
from celery_dblock.stores.connect import store_for
from celery_dblock.web import create_app
from tests.support.visitor import Page, Visitor
from tests.support.waiting import park

pytestmark = pytest.mark.oldest

METHODS = ["GET", "HEAD", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"]
EVERY_FIELD = {"name": "other", "task": "job", "schedule": "5m", "concurrency": "3", "confirmed": "yes"}
EVERY_FIELD |= {"from": "2020-01-01", "to": "2020-01-03"}


@contextlib.contextmanager
def something_for_each_action(app):
    locks, schedules = Locks(app), Schedules(app)
    locks.resume("key")
    locks.purge("key")
    locks.override("key", concurrency=2)
    with lock("key", app=app):
        park(app, "key", 2, queue=os.urandom(4).hex())
        locks.pause("key", "1h")
        schedules.save("entry", "job", "@daily")
        schedules.pause("entry")
        yield


@pytest.fixture
def visitor(app, dblock):
    with something_for_each_action(app):
        yield Visitor(app)


def addresses(visitor, method=None):
    rules = [rule for rule in visitor.dashboard.url_map.iter_rules() if method is None or method in rule.methods]
    return [rule.rule.replace("<path:filename>", "dashboard.css") + "?key=key&name=entry" for rule in rules]


def token_of(visitor):
    return visitor.open("/entry/new").fields["csrf_token"]


def all_that_is_stored(app):
    history = Locks(app).history()
    return list(store_for(app).records(b"")), Locks(app).waiting("key"), list(Schedules(app).list()), history


@pytest.mark.parametrize("level", [None, False, True, "", "admin", "WRITE", ["write"]])
def test_no_route_answers_without_authorization(app, visitor, level):
    form, before = EVERY_FIELD | {"csrf_token": token_of(visitor)}, all_that_is_stored(app)
    visitor.level = level
    for address in [*addresses(visitor), "/no/such/page", "//locks"]:
        for method in METHODS:
            response = visitor.client.open(address, method=method, data=form)
            assert (response.status_code, response.mimetype) == (403, "text/plain"), (method, address)
    assert all_that_is_stored(app) == before


def test_no_action_works_for_a_reader(app, visitor):
    form, before = EVERY_FIELD | {"csrf_token": token_of(visitor)}, all_that_is_stored(app)
    visitor.level = "read"
    for address in addresses(visitor, "POST"):
        for method in METHODS:
            if method not in ("GET", "HEAD") or address in addresses(visitor, "GET"):
                assert visitor.client.open(address, method=method, data=form).status_code == 403, (method, address)
    assert all_that_is_stored(app) == before


def test_a_reader_sees_every_page_and_is_offered_no_action(visitor):
    visitor.level = "read"
    actions = {address.partition("?")[0] for address in addresses(visitor, "POST")}
    pages = [visitor.open(each) for each in addresses(visitor, "GET") if each.partition("?")[0] not in actions]
    assert [page.status for page in pages] == [200] * 7
    for page in pages:
        assert set(page.buttons) <= {"Search"}
        assert not actions & {address.partition("?")[0] for _, address in page.links}


@pytest.mark.parametrize(
    "fault",
    ["no token", "wrong token", "no cookie", "both empty", "in the address", "other origin", "other site"],
)
def test_no_action_works_without_its_csrf_token(app, visitor, fault):
    token, before = token_of(visitor), all_that_is_stored(app)
    sent = {"no token": None, "in the address": None, "wrong token": "é" + token[1:], "both empty": ""}
    headers = {"other origin": {"Origin": "http://localhost:81"}, "other site": {"Sec-Fetch-Site": "same-site"}}
    for address in addresses(visitor, "POST"):
        if fault in ("no cookie", "both empty"):
            visitor.client.set_cookie("dblock_csrf", "")
        address += f"&csrf_token={token}" if fault == "in the address" else ""
        form = EVERY_FIELD | {"csrf_token": sent.get(fault, token)}
        assert visitor.client.post(address, data=form, headers=headers.get(fault)).status_code == 403, address
    assert all_that_is_stored(app) == before


def test_no_get_changes_anything(app, visitor):
    fields, before = "".join(f"&{name}={value}" for name, value in EVERY_FIELD.items()), all_that_is_stored(app)
    for address in addresses(visitor):
        assert visitor.open(f"{address}{fields}&name=entry&csrf_token={token_of(visitor)}").status in (200, 405)
    assert all_that_is_stored(app) == before


def test_each_of_those_requests_works_for_a_writer_and_is_recorded_in_history(app, dblock):
    visitor = Visitor(app)
    form, user = EVERY_FIELD | {"csrf_token": token_of(visitor)}, {"REMOTE_USER": "ops"}
    for address in addresses(visitor, "POST"):
        with something_for_each_action(app):
            sent = {"data": form, "headers": {"Origin": "http://localhost"}, "environ_base": user}
            assert visitor.client.post(address, **sent).status_code == 303, address
    by_ops = [line for line in Locks(app).history(limit=1000) if "from the dashboard, by ops" in str(line.reason)]
    assert len(by_ops) == len(addresses(visitor, "POST")) == 16


def test_every_answer_has_a_strict_policy_and_no_page_has_inline_code_or_an_outside_address(visitor):
    for address in [*addresses(visitor), "/no/such/page"]:
        page = visitor.open(address)
        policy = page.headers["Content-Security-Policy"]
        assert {"default-src 'none'", "frame-ancestors 'none'", "form-action 'self'"} <= set(policy.split("; "))
        assert "unsafe" not in policy
        assert "no-" in page.headers["Cache-Control"]
        for tag, attributes in page.tags:
            assert tag != "style" and (tag != "script" or "src" in attributes)
            assert [name for name in attributes if name == "style" or name.startswith("on")] == []
            assert "//" not in "".join(attributes.get(name, "") for name in ("href", "src", "action"))


def test_under_a_prefix_all_addresses_and_cookies_stay_under_it(app):
    site = flask.Flask("site")
    site.wsgi_app = DispatcherMiddleware(site.wsgi_app, {"/ops/dblock": create_app(app, lambda environ: "write")})
    client = site.test_client()
    assert client.get("/ops/dblock", follow_redirects=True).request.path == "/ops/dblock/"
    page = Page(client.get("/ops/dblock/lock/pause?key=a", base_url="https://localhost"))
    found = [each[name] for _, each in page.tags for name in ("href", "src", "action") if name in each]
    assert [address for address in found if not address.startswith("/ops/dblock/")] == ["#main"]
    assert {"Path=/ops/dblock/", "HttpOnly", "Secure"} <= set(page.headers["Set-Cookie"].split("; "))


def test_authorize_must_be_a_function_and_a_wrong_answer_is_logged(app, caplog):
    with pytest.raises(ConfigurationError, match="authorize is not a function"):
        create_app(app, None)
    assert Visitor(app, True).open("/").status == 403
    assert "authorize returned a bool" in caplog.text
