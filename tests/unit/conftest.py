import pytest

from celery_dblock.history import recorder
from tests.support.servers import Servers


class NoServers(Servers):
    def __getitem__(self, kind):
        assert kind == "sqlite", f"a unit test needs no {kind} server: move it to tests/contract or tests/integration"
        return super().__getitem__(kind)


@pytest.fixture(scope="session")
def servers():
    with NoServers() as servers:
        yield servers


@pytest.fixture(autouse=True)
def _history_is_written_only_on_demand(monkeypatch):
    """A write in the background would land between any two steps of a test, depending on the machine's speed."""
    monkeypatch.setattr(recorder, "_SHORTEST_REST", 3600)
    monkeypatch.setattr(recorder, "_TIME_TO_FLUSH", 60)
