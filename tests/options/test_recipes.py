import dataclasses
import math
import re
from pathlib import Path

import pytest

from benchmarks.model_shapes import MODELS
from benchmarks.recipes import planner_on, request_of
from litlora import OptionError
from litlora.families import FAMILIES
from litlora.options.parser import parse_options
from litlora.options.recipes import hub_recipes, read_recipe
from litlora.options.run import FinetuneOptions

HUB = Path(__file__).parents[2] / "config_hub"
NAMES = [f"{path.parent.name}/{path.stem}" for path in sorted(HUB.glob("*/*/*.yaml"))]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_is_planned_for_a_model_of_the_published_size(name, tmp_path):
    request = request_of(name, tmp_path)
    gpu_gb = int(re.search(rf"`{re.escape(name)}`.* x (\d+) GB", (HUB / "README.md").read_text())[1])
    planner, options = planner_on(gpu_gb, request), request.options
    assert planner.fits() and not planner.plan().streamed_blocks, "Run `python -m benchmarks.recipes`."
    shapes = [shape for _, parts in request.checkpoint.stored_shapes(planner.model) for shape in parts.values()]
    assert sum(map(math.prod, shapes)) == MODELS[options.checkpoint_dir][-1]
    assert (options.quantize is not None) == name.endswith("qlora")
    if promised := re.search(r"For two GPUs of (\d+) GB", hub_recipes()[name].read_text()):
        assert options.devices == 2 and gpu_gb <= int(promised[1])

    defaults = dataclasses.asdict(FinetuneOptions("any"))
    for key, value in read_recipe(name).items():
        pairs = [(item, defaults[key][inner]) for inner, item in value.items()] if isinstance(value, dict) else []
        assert all(ours != default for ours, default in pairs or [(value, defaults[key])])


def test_every_family_has_a_recipe():
    models = {read_recipe(name)["checkpoint_dir"] for name in NAMES}
    found = {MODELS[model][0].removesuffix("_text") for model in models}
    # These are another's decoder in a wrapper, or have no published config.
    without = ("gemma4_unified", "mistral3", "qwen3_vl", "qwen4")
    assert found == {name.removesuffix("_text") for name in FAMILIES if not name.startswith(without)}


@pytest.mark.parametrize("name", ["llama-3.2-1b/qlora", "config_hub/finetune/llama-3.2-1B/qlora.yaml"])
def test_a_recipe_is_found_by_name_or_path_without_a_checkout_and_a_file_comes_first(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert parse_options(None, name, {})[0].checkpoint_dir == "meta-llama/Llama-3.2-1B-Instruct"
    Path(name).parent.mkdir(parents=True)
    Path(name).write_text("checkpoint_dir: mine\n")
    assert parse_options(None, name, {})[0].checkpoint_dir == "mine"


def test_a_misspelt_name_gets_a_suggestion():
    with pytest.raises(OptionError, match="Did you mean 'falcon-7b/qlora'"):
        parse_options(None, "falcon7b/qlora", {})
