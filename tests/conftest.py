import contextlib
import os
import signal

import pytest
from celery.result import AsyncResult
from hypothesis import HealthCheck, settings

from celery_dblock import signals
from celery_dblock.telemetry import logs
from tests.support.leaks import Leaks, close_stores
from tests.support.project import Project
from tests.support.proxy import Proxy
from tests.support.racing import app_on
from tests.support.servers import MissingServer, Servers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["pytester"]

# It unsubscribes whenever the collector runs, even from inside another command on the same connection, and that
# deadlocks redis-py. These processes are short-lived, and can keep their subscriptions.
del AsyncResult.__del__

# A suite that is started in the background ignores Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_projects = []


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    if call.excinfo and call.excinfo.errisinstance(MissingServer) and not os.environ.get("CI"):
        reason = str(call.excinfo.value)
        call.excinfo = pytest.CallInfo.from_call(lambda: pytest.skip(reason), call.when).excinfo
    report = yield
    if report.failed:
        report.sections += [(project.name, project.report()) for project in _projects]
    return report


@pytest.fixture(scope="session")
def servers():
    with Servers() as servers:
        yield servers


@pytest.fixture
def cleanup():
    with contextlib.ExitStack() as stack:
        yield stack


def _project_maker(servers, stack):
    def make(source, store="redis", broker="redis", results="redis", **settings):
        """Each of the three is a kind of server, a URL, or None."""
        urls = [place if not place or "://" in place else servers.url(place) for place in (store, broker, results)]
        _projects.append(project := stack.enter_context(Project(source, *urls, **settings)))
        stack.callback(_projects.remove, project)
        return project

    return make


@pytest.fixture
def project(servers, cleanup):
    return _project_maker(servers, cleanup)


@pytest.fixture(scope="module")
def shared_project(servers):
    with contextlib.ExitStack() as stack:
        yield _project_maker(servers, stack)


@pytest.fixture
def make_app(servers, cleanup):
    def make(store="memory", **settings):
        app = app_on(store if "://" in store else servers.url(store), **settings)
        return cleanup.enter_context(app)

    return make


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def proxy(servers, cleanup):
    return lambda place: cleanup.enter_context(Proxy(place if "://" in place else servers.url(place)))


@pytest.fixture
def heard(cleanup):
    """Collects the arguments of one of our signals."""

    def listen(name):
        calls = []

        def receiver(signal, **arguments):
            calls.append(arguments)

        getattr(signals, name).connect(receiver, weak=False)
        cleanup.callback(getattr(signals, name).disconnect, receiver)
        return calls

    return listen


@pytest.fixture(scope="session")
def leaks():
    return Leaks()


@pytest.fixture(autouse=True)
def _leaves_nothing_behind(leaks):
    """Fails a test that would change the ones after it. It is torn down after the test's other fixtures."""
    yield
    close_stores()
    logs._last_logged.clear()
    assert leaks.find() == [], "the test left these behind"
