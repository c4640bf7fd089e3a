import pytest
import tiny_text


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny_text.checkpoint(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="session")
def roberta(tmp_path_factory):
    return tiny_text.checkpoint(tmp_path_factory.mktemp("roberta"), "roberta")
