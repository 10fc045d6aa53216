import pytest

from tests.engines.harness.servers import Launcher


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    with Launcher(tmp_path_factory.mktemp("engines")) as launcher:
        yield launcher
