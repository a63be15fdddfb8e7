import pytest

from tests.data.stand_ins import write_tokenizer


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("instruct"))


@pytest.fixture(scope="session")
def base_tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("base"), template=None)
