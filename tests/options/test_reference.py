import pytest

from tutorials.write_options import FILES


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_generated_files_are_current(path):
    assert path.read_text(encoding="utf-8") == FILES[path](), "Run python tutorials/write_options.py"
