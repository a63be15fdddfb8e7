"""What every family must support: quantisation, activation checkpointing, runs and PEFT's adapters."""

from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import litlora
from litlora.adapters.peft import to_peft
from litlora.adapters.peft_names import PREFIX
from litlora.checkpoint.folder import Checkpoint
from litlora.model.config import LoRAConfig
from litlora.model.transforms import ActivationCheckpointing, ActivationPolicy, compile_blocks
from tests import oracles, runs, tiny
from tests.families.peft_oracle import assert_gradients_equal, exported_to_peft
from tests.families.variants import DECODERS

BLOCKS = LoRAConfig(tiny.BLOCK_PARTS, rank=4, alpha=5)
WHOLE_RUNS = {"gpt2": "block", "phi": "frozen_linear", "gemma3": "ignored_states", "qwen3_moe": "frozen_linear"}
WHOLE_RUNS |= {"gemma4": "frozen_linear", "qwen4_moe": "block", "gpt_oss": "ignored_states"}
every_family = pytest.mark.parametrize("family", DECODERS)


def loaded(folder):
    return litlora.load(folder, accelerator="cpu", precision="32-true").model


@torch.no_grad()
def assert_same_logits(model, oracle):
    examples = tiny.random_examples((21, 17))
    batch, order = tiny.one_batch(examples)
    expected = oracles.logits_and_targets(oracle, examples, order)[0]
    torch.testing.assert_close(model(replace(batch, targets=None)), expected, atol=1e-4, rtol=1e-5)


@every_family
def test_a_quantised_model_equals_a_dense_one_of_the_rounded_weights(family, folders):
    quantised, checkpoint = tiny.load_model(folders[family], BLOCKS, quantize="nf4")
    batch, dense = tiny.one_batch(tiny.random_examples())[0], tiny.load_model(folders[family], BLOCKS)[0]
    rounded = checkpoint.rounded_weights("nf4")
    for name, stack in checkpoint.stored_parameters(dense):
        if stack[0].name in rounded:
            dense.get_parameter(name).copy_(torch.cat([rounded[part.name].rows(0, part.shape[0]) for part in stack]))
    assert all(block.down.quant_format is not None for block in quantised.blocks)
    assert tiny.relative_error(*(tiny.adapter_gradients(model, batch)[1] for model in (quantised, dense))) < 1e-4


@every_family
def test_activation_checkpointing_and_packing_change_nothing_even_under_dropout(family, folders):
    lora, examples = replace(BLOCKS, dropout=0.2), tiny.random_examples()
    plain, saving = (tiny.load_model(folders[family], lora)[0] for _ in range(2))
    ActivationCheckpointing(saving, tiny.CPU, ActivationPolicy(recomputed_blocks=2, mlp_tile=70))
    batches = [tiny.one_batch(examples, (0, 1), share_prefixes=False, padded=b)[0] for b in (False, True)]
    expected = tiny.adapter_gradients(plain, batches[0])[1]
    assert tiny.relative_error(tiny.adapter_gradients(saving, batches[1])[1], expected) < 1e-4
    undropped = tiny.adapter_gradients(plain, replace(batches[0], dropout_keys=None))[1]
    assert tiny.relative_error(undropped, expected) > 0.05


def rounding_error_of_peft(folder, dtype, adapter_dir):
    examples, gradients = tiny.random_examples(), []
    oracle = exported_to_peft(*tiny.load_model(folder, BLOCKS), adapter_dir)
    oracle.set_experts_implementation("eager")  # Its grouped matmul refuses these sizes in 16 bits.
    for each in (torch.float32, dtype):
        oracle.zero_grad()
        logits, targets = oracles.logits_and_targets(oracle.to(each), examples, range(examples.row_count))
        torch.nn.functional.cross_entropy(logits.float(), targets, reduction="sum").backward()
        gradients.append({name: p.grad.clone() for name, p in oracles.peft_parameters(oracle).items()})
    return tiny.relative_error(*gradients[::-1])


@pytest.mark.slow
@every_family
@pytest.mark.parametrize("precision", ["bf16-true", "16-mixed"])
def test_16_bits_stay_near_float32(family, precision, folders, tmp_path):
    """Among experts, rounding can send a token to another one. Some tiny models magnify it, in Transformers too."""
    rounded, exact = (tiny.load_model(folders[family], BLOCKS, p)[0] for p in (precision, "32-true"))
    (loss, gradients), (exact_loss, exact_gradients) = (
        tiny.adapter_gradients(model, tiny.one_batch(tiny.random_examples())[0]) for model in (rounded, exact)
    )
    assert loss.item() == pytest.approx(exact_loss.item(), rel=1e-2)
    if (error := tiny.relative_error(gradients, exact_gradients)) > (0.3 if exact.config.experts else 0.08):
        assert error < min(0.6, 2 * rounding_error_of_peft(folders[family], rounded.dtypes.weights, tmp_path))


@pytest.mark.parametrize(
    "lora",
    [
        BLOCKS,
        replace(BLOCKS, parts=frozenset({"head"})),
        replace(BLOCKS, tokens=(5, 263)),
        LoRAConfig(every_weight=True),
    ],
    ids=["blocks", "head", "tokens", "every weight"],
)
def test_bfloat16_keeps_the_digits_of_logits_that_lie_far_from_zero(lora, folders):
    """As those of Pythia and GPT-2 do."""
    batch, outcomes = lambda: tiny.one_batch(tiny.random_examples())[0], []
    for precision in ("bf16-true", "32-true"):
        model = tiny.load_model(folders["gpt_neox"], lora, precision)[0]
        with torch.no_grad():
            model.norm.weight[0], model.norm.bias[0], model.head.weight[:, 0] = 0, 64, 16
            for rows in model.tokens.parameters() if model.tokens else ():
                rows.zero_()[:, 0] = 16 if rows is model.tokens.head_rows else 0
            if model.head.adapted:
                model.head.lora_a[:, 0] = 0
        outcomes.append([model(batch()).sum().item(), model(replace(batch(), targets=None)).float()])
    (total, logits), (exact_total, exact_logits) = outcomes
    assert total == pytest.approx(exact_total, rel=2e-3)
    assert (logits - exact_logits).abs().mean() < 0.05


@pytest.mark.slow
@every_family
@pytest.mark.parametrize("parts", ["query key value projection", "gate up down head"])
def test_peft_adapts_only_the_chosen_parts_and_blocks(family, parts, folders, tmp_path):
    model, checkpoint = tiny.load_model(folders[family], LoRAConfig(frozenset(parts.split()), 4, 5, 0.1, first_layer=1))
    examples, oracle = tiny.random_examples((21, 9)), exported_to_peft(model, checkpoint, tmp_path)
    oracles.loss(oracle, examples, range(2), "sum").backward()
    assert_gradients_equal(model, checkpoint, tiny.adapter_gradients(model, tiny.one_batch(examples)[0])[1], oracle)
    assert_same_logits(loaded(tmp_path), oracle)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "key_rows"),
    [
        ("gpt2", range(32, 64)),
        ("phi3", range(32, 48)),
        ("gpt_neox", [24 * head + 8 + row for head in range(4) for row in range(8)]),
        ("falcon grouped", [32 * group + 16 + row for group in range(2) for row in range(8)]),
    ],
)
def test_a_fused_projection_that_is_switched_off_stays_untrained(variant, key_rows, folders, small_run, tmp_path):
    options = {"checkpoint_dir": folders[variant], "lora_key": False, "optimizer.weight_decay": 0.1}
    adapter = runs.adapter_of(runs.run_together({"run": small_run | options}, 1, tmp_path)["run"])
    module = Checkpoint.open(str(folders[variant])).peft_module("blocks.1.qkv")
    assert (adapter[f"base_model.model.{module}.lora_B.weight"] == 0).all(1).nonzero()[:, 0].tolist() == list(key_rows)


@pytest.mark.parametrize(
    ("variant", "option", "trained_rows"),
    [
        ("qwen3_5", "key", {"in_proj_qkv": range(12, 24)}),
        ("qwen3_5", "value", {"in_proj_qkv": range(24, 44), "in_proj_z": range(20)}),
        ("qwen3_5", "projection", {"out_proj": range(28)}),
        ("qwen3_next", "query", {"in_proj_qkvz": [*range(6), *range(32, 38)]}),
        ("lfm2", "query", {"in_proj": range(28, 56)}),
    ],
)
def test_the_options_for_attention_choose_the_same_roles_in_other_mixers(variant, option, trained_rows, folders):
    model, checkpoint = tiny.load_model(folders[variant], replace(BLOCKS, parts=frozenset({option})))
    gradients = tiny.adapter_gradients(model, tiny.one_batch(tiny.random_examples((9,)))[0])[1]
    found = {
        key.split(".")[-3]: gradient.any(1).nonzero()[:, 0].tolist()
        for key, gradient in to_peft(model, checkpoint, gradients).items()
        if ".layers.0." in key and "lora_B" in key
    }
    assert found == {module: list(rows) for module, rows in trained_rows.items()}


@pytest.mark.parametrize("family", ["gemma4", "qwen4_moe"])
def test_the_carry_holds_what_later_blocks_read_and_no_more(family, folders):
    model, batch = tiny.load_model(folders[family], precision="bf16-mixed")[0], tiny.prompt_batch([3, 4, 5])
    carry = model.embed(batch)
    for index in range(len(model.blocks)):
        assert {name: (tensor.shape[1:], tensor.dtype) for name, tensor in carry.items()} == model.carry_shapes(index)
        carry = model.run_blocks(carry, batch, [index])
    assert list(carry) == ["residual"]


@pytest.fixture(scope="module")
def whole_runs(folders, small_run, tmp_path_factory):
    options = {
        family: small_run | {"checkpoint_dir": folders[family], "wrap_policy": policy}
        for family, policy in WHOLE_RUNS.items()
    }
    return [runs.run_together(options, ranks, tmp_path_factory.mktemp("runs")) for ranks in (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("family", WHOLE_RUNS)
def test_a_run_is_the_same_on_two_ranks_and_loads_as_it_does_in_peft(family, whole_runs, folders):
    alone, together = (results[family] for results in whole_runs)
    assert together.train_loss == pytest.approx(alone.train_loss, rel=1e-4)
    assert_same_logits(loaded(together.adapter_dir), oracles.peft_model(folders[family], together.adapter_dir))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "targets"),
    [
        *((family, {"target_modules": "all-linear"}) for family in DECODERS),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_that_peft_made_loads(family, targets, folders, tmp_path):
    towers = ".*(vision|visual|multi_modal|indexer).*"
    settings = LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, exclude_modules=towers, **targets)
    oracle = get_peft_model(oracles.transformers_model(folders[family]), settings).eval()
    oracle.save_pretrained(tmp_path)
    assert_same_logits(loaded(tmp_path), oracle)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_rslora_on_experts_keeps_its_scale_in_peft(family, folders, tmp_path):
    model, checkpoint = tiny.load_model(folders[family], replace(BLOCKS, rank=3, rank_stabilised=True))
    oracle = exported_to_peft(model, checkpoint, tmp_path)
    assert_same_logits(model, oracle)
    assert_same_logits(loaded(tmp_path), oracle)


@pytest.mark.parametrize("variant", ["gpt_neox", "gemma3 untied"])
def test_an_adapter_with_the_names_of_transformers_4_loads(variant, folders, tmp_path):
    model, checkpoint = tiny.load_model(folders[variant], replace(BLOCKS, parts=BLOCKS.parts | {"head"}))
    oracle, path = exported_to_peft(model, checkpoint, tmp_path), tmp_path / "adapter_model.safetensors"
    tensors = {key.removeprefix(PREFIX): tensor.clone() for key, tensor in load_file(path).items()}
    older = {checkpoint.family.stored_name(key): tensor for key, tensor in tensors.items()}
    assert older.keys() != tensors.keys()
    save_file({PREFIX + key: tensor for key, tensor in older.items()}, path)
    assert_same_logits(loaded(tmp_path), oracle)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["falcon grouped", "olmo2", "gpt2", "qwen4_moe", "gemma4", "lfm3"])
def test_blocks_trace_as_one_graph_for_any_length(variant, folders, monkeypatch):
    """All of `torch.compile` but the generation of C++, which the tests of the adapters cover."""
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **how: compile_(function, backend="aot_eager", **how))
    lora = replace(BLOCKS, parts=tiny.BLOCK_PARTS - {"key"})
    eager, compiled = (tiny.load_model(folders[variant], lora)[0] for _ in range(2))
    compile_blocks(compiled)
    for lengths, stance in (((41, 5, 23), "default"), ((9, 14), "fail_on_recompile")):
        batch = tiny.one_batch(tiny.random_examples(lengths))[0]
        with torch.compiler.set_stance(stance):
            gradients = tiny.adapter_gradients(compiled, batch)[1]
        assert tiny.relative_error(gradients, tiny.adapter_gradients(eager, batch)[1]) < 1e-5
