import pytest

from tests.families.variants import VARIANTS, write_variant


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return {name: write_variant(name, tmp_path_factory.mktemp("model")) for name in VARIANTS}
