import pytest

from tests.families.variants import write_variant


class _Folders(dict):
    """Each variant's checkpoint, written when it is first asked for."""

    def __init__(self, factory):
        self._factory = factory

    def __missing__(self, name):
        return self.setdefault(name, write_variant(name, self._factory.mktemp("model")))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return _Folders(tmp_path_factory)
