"""Plans for published configs, on the cards that people have."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import litlora
from benchmarks.model_shapes import write_config
from litlora.checkpoint.folder import Checkpoint
from litlora.files import write_json
from litlora.options.parser import parse_options
from litlora.parallel.devices import Devices
from litlora.planner.cards import named_card
from litlora.planner.hardware import Hardware
from litlora.planner.inputs import PlanInputs
from tests import tiny

pytestmark = pytest.mark.slow
CONFIGS = Path(__file__).parents[3] / "shared" / "configs"
PUBLISHED = [
    "Qwen--Qwen3.5-27B",
    "Qwen--Qwen3.5-35B-A3B",
    "google--gemma-4-26B-A4B",
    "nvidia--Gemma-4-31B-IT-NVFP4",
    "openai--gpt-oss-20b",
    "openai--gpt-oss-120b",
]


def published(name, folder):
    if not CONFIGS.exists():
        pytest.skip("needs ../shared/configs")
    shutil.copy(CONFIGS / f"{name}.json", folder / "config.json")
    return folder


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_plans_with_transformers_parameter_count(name, tmp_path):
    published(name, tmp_path)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(tmp_path).get_text_config()
        )
    checkpoint = Checkpoint.open(str(tmp_path))
    inputs = PlanInputs.assuming(parse_options(tmp_path, None, {})[0], checkpoint, 2048)
    model = inputs.empty_model("bf16-true")
    counted = sum(
        np.prod(shape)
        for name, shapes in checkpoint.stored_shapes(model)
        for shape in shapes.values()
        if not name.endswith("layer_scale")  # A buffer in Transformers
    )
    assert counted == theirs.num_parameters()
    plan = litlora.plan(tmp_path, gpu="h200", json=True)
    frozen = sum(parameter.nbytes for parameter in model.parameters() if not parameter.requires_grad)
    assert plan.memory.weights_gib == frozen / 2**30 and plan.predicted_peak_gib < plan.memory_limit_gib


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen--Qwen3.5-27B", {"gpu": "a10g", "quantize": "nf4"}),
        ("openai--gpt-oss-20b", {"gpu": "rtx4080", "lora_mlp": False}),
    ],
)
def test_the_most_tuned_models_fit_a_common_card(name, options, tmp_path):
    plan = litlora.plan(published(name, tmp_path), json=True, **options)
    assert plan.passes[-1].tokens == 2048 and not plan.streamed_blocks


def test_llama_3_70b_in_nf4_fits_two_24_gb_cards(tmp_path):
    folder = write_config("meta-llama/Meta-Llama-3-70B-Instruct", tmp_path)
    plan = litlora.plan(folder, gpu="rtx4090", devices=2, quantize="nf4", json=True)
    assert not plan.streamed_blocks and plan.predicted_peak_gib < 23


def test_qwen3_32b_on_four_pcie_cards_leaves_its_weights_where_they_are(tmp_path):
    """With rows as long as GSM8K's."""
    folder, card = write_config("Qwen/Qwen3-32B", tmp_path), named_card("rtx4090")
    examples = tiny.random_examples(np.random.default_rng(0).integers(90, 320, 160), shared=0)
    inputs = PlanInputs(parse_options(folder, None, {})[0], Checkpoint.open(str(folder)), examples)
    hardware = Hardware.described(Devices("cuda", 4), inputs.empty_model("bf16-true"), card.usable_bytes)
    planner = inputs.fitting_planner("bf16-true", hardware)
    chosen, sharded = planner.plan(), planner.under("block").plan()
    assert chosen.wrap_policy == "pipeline" and chosen.exchanged_gib_per_update < 1
    assert sharded.exchanged_gib_per_update > 80 and sharded.faster_policy == "pipeline"


def test_per_layer_embeddings_leave_the_device_when_memory_is_short(tmp_path):
    """Transformers' defaults for Gemma 4 are close to E2B."""
    write_json(tmp_path / "config.json", {"model_type": "gemma4_text"})
    roomy, tight = (litlora.plan(tmp_path, gpu="rtx4090", memory_limit=gib, json=True) for gib in (40, 7))
    assert not roomy.offloads_table and tight.offloads_table and not tight.streamed_blocks
    assert roomy.memory.weights_gib - tight.memory.weights_gib == 262144 * 30 * 256 * 2 / 2**30 <= tight.host_gib
