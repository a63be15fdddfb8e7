import re
from pathlib import Path

from litlora.families import FAMILIES
from tests import tiny
from tests.model.test_gpt import assert_logits_match

PAGE = Path(__file__).parents[2] / "tutorials" / "models.md"


def test_the_tutorials_family_is_short_and_equals_transformers(tmp_path, monkeypatch):
    file, row = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(file.splitlines()) < 60
    exec(file + row, names := {})
    model_type, settings = names["VARIANTS"]["seed_oss"]
    monkeypatch.setitem(FAMILIES, model_type, names["SEED_OSS"])
    assert_logits_match(tiny.write_checkpoint(tmp_path, model_type, **settings), tiny.random_examples())
