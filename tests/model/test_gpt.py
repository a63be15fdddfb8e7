from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import oracles, tiny


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


SHORT = {"original_max_position_embeddings": 25}  # Some of the examples are longer, and some shorter.
PAIR_FACTORS = {"short_factor": [1.0, 1.2, 1.5, 2.0], "long_factor": [1.0, 3.0, 5.0, 8.0]}
VARIANTS = {
    "llama": ("llama", {}),
    "llama tied": ("llama", {"tie_word_embeddings": True}),
    "llama biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama in several files": ("llama", {"max_shard_size": "20KB"}),
    "linear": ("llama", rope("linear", factor=3.0)),
    "dynamic": ("llama", rope("dynamic", factor=3.0) | {"max_position_embeddings": 25}),
    "llama3": ("llama", rope("llama3", factor=8.0, low_freq_factor=0.5, high_freq_factor=2.0, **SHORT)),
    "yarn": ("llama", rope("yarn", factor=4.0, **SHORT)),
    "yarn untruncated": ("llama", rope("yarn", factor=4.0, truncate=False, beta_fast=3.0, beta_slow=0.1, **SHORT)),
    "yarn mscale": ("llama", rope("yarn", factor=4.0, mscale=2.0, mscale_all_dim=0.5, **SHORT)),
    "yarn attention factor": ("llama", rope("yarn", factor=4.0, attention_factor=0.8, **SHORT)),
    "longrope": ("llama", rope("longrope", **PAIR_FACTORS, **SHORT)),
    "proportional": ("llama", rope("proportional", factor=2.0, partial_rotary_factor=0.5)),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral window": ("mistral", {"sliding_window": 7}),
    "qwen2": ("qwen2", {"sliding_window": 7, "max_window_layers": 0}),
    "qwen2 window": ("qwen2", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "qwen3 window": ("qwen3", {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2}),
}


def spell_as_transformers_4(path):
    import json

    scaling = json.loads(path.read_text())["rope_parameters"]
    theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    scaling = None if kind == "default" else {"type": kind, **scaling}
    tiny.edit_json(path, remove=("rope_parameters", "layer_types"), rope_theta=theta, rope_scaling=scaling)


@torch.no_grad()
def assert_logits_match(folder, examples, tolerance=2e-5):
    model, _ = tiny.load_model(folder)
    batch, order = tiny.one_batch(examples, share_prefixes=not model.config.depends_on_length)
    # A new oracle each time, because its dynamic RoPE remembers the longest text that it has seen.
    expected = [oracles.logits_and_targets(oracles.transformers_model(folder), examples, [e])[0] for e in order]
    torch.testing.assert_close(model(replace(batch, targets=None)), torch.cat(expected), atol=tolerance, rtol=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_packed_logits_equal_transformers_in_both_spellings(variant, tmp_path):
    model_type, settings = VARIANTS[variant]
    tiny.write_checkpoint(tmp_path, model_type, **settings)
    assert_logits_match(tmp_path, tiny.random_examples())
    spell_as_transformers_4(tmp_path / "config.json")
    assert_logits_match(tmp_path, tiny.random_examples())


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen2", "qwen3"])
def test_missing_keys_take_the_defaults_of_transformers(model_type):
    from transformers import AutoConfig

    from litlora.families import FAMILIES

    family = FAMILIES[model_type]
    assert family.gpt_config({}) == family.gpt_config(AutoConfig.for_model(model_type).to_dict())


@pytest.mark.parametrize("differs", [False, True])
def test_a_head_stored_beside_a_tied_embedding_is_kept_if_it_differs(differs, tmp_path):
    path = tiny.write_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (2 if differs else 1)
    save_file(tensors, path, metadata={"format": "pt"})
    assert tiny.load_model(tmp_path)[0].config.tied_head != differs
    assert_logits_match(tmp_path, tiny.random_examples())


def test_smollm2_logits_equal_transformers(smollm2):
    from transformers import AutoTokenizer

    start = "The lighthouse keeper climbed the stairs every evening at dusk, and "
    texts = [start + "lit the lamp.", start + "counted the ships that passed.", "Two plus two is four."]
    assert_logits_match(smollm2, tiny.as_examples(AutoTokenizer.from_pretrained(smollm2)(texts).input_ids), 5e-4)
