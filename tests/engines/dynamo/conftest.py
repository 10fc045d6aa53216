import pytest

from tests.engines.dynamo.fleet import Fleet
from tests.support.chat_model import write_chat_model
from tests.support.needs import lacking, need


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Every test here needs it, so it also checks that they can run."""
    need("dynamo.llm")
    need("dynamo.mocker")
    if [name for name, interface in need("psutil").net_if_stats().items() if interface.isup] != ["lo"]:
        lacking("Dynamo's workers listen on every interface, so these tests run only where .ci/dynamo puts them")
    return write_chat_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def fleet(model_folder, tmp_path):
    """An empty fleet of the test's own."""
    with Fleet(tmp_path, model_folder) as fleet:
        yield fleet
