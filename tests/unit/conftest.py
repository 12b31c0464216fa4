import pytest

from tests.support.servers import Servers


class NoServers(Servers):
    def __getitem__(self, kind):
        assert kind == "sqlite", f"a unit test needs no {kind} server: move it to tests/contract or tests/integration"
        return super().__getitem__(kind)


@pytest.fixture(scope="session")
def servers():
    with NoServers() as servers:
        yield servers
