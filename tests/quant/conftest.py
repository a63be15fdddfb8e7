import functools

import pytest

from tests import tiny
from tests.quant.folders import PACKABLE, write_variant


@pytest.fixture(scope="session")
def packable(tmp_path_factory):
    return tiny.write_checkpoint(tmp_path_factory.mktemp("packable"), attention_bias=True, **PACKABLE)


@pytest.fixture(scope="session")
def published(packable, tmp_path_factory):
    """The folder of that model in a published format."""

    @functools.cache
    def folder(kind):
        if kind == "bnb":
            pytest.importorskip("bitsandbytes")
        return write_variant(packable, tmp_path_factory.mktemp(kind) / "model", kind)

    return folder
