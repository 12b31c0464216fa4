import pytest

from tests.compat.released import check_out


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """A folder with the first release's package in it."""
    return check_out(tmp_path_factory.mktemp("released"))
