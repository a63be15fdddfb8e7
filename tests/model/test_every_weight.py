"""Full fine-tuning's model: its gradients, its saved folder and its random start, against Transformers."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.random_weights import with_random_weights
from litlora.checkpoint.write import write_whole_model
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.transforms import ActivationCheckpointing, ActivationPolicy, compile_blocks
from litlora.parallel.shards import load_frozen
from tests import oracles, tiny
from tests.families.variants import DECODERS, write_variant

EVERY_WEIGHT = LoRAConfig(every_weight=True)


def as_transformers(values, model, checkpoint, folder):
    """Tensors of our parameters' shapes, under Transformers' names and in its layout."""
    folder.mkdir()
    write_whole_model(folder, model, checkpoint, values)
    loaded, report = oracles.auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()) and loaded.dtype == torch.float32
    return {name: parameter.detach() for name, parameter in loaded.named_parameters()}


@pytest.mark.parametrize("variant", [*DECODERS, "qwen4_text", "llama biases", "gemma2 uncapped", "falcon grouped"])
def test_every_gradient_equals_transformers(variant, tmp_path):
    folder, examples = write_variant(variant, tmp_path / "base"), tiny.random_examples()
    config = AutoConfig.from_pretrained(folder)
    config.get_text_config().pad_token_id = int(examples.tokens[0])  # Most families leave its row alone.
    config.save_pretrained(folder)
    model, checkpoint = tiny.load_model(folder, EVERY_WEIGHT)
    oracle, (batch, order) = oracles.transformers_model(folder), tiny.one_batch(examples)

    saved = as_transformers(model.state_dict(), model, checkpoint, tmp_path / "weights")
    torch.testing.assert_close(saved, dict(oracle.named_parameters()), atol=0, rtol=0)
    loss, gradients = tiny.adapter_gradients(model, batch)
    expected = oracles.loss(oracle, examples, order, "sum")
    expected.backward()
    torch.testing.assert_close(loss, expected)
    ours = as_transformers(gradients, model, checkpoint, tmp_path / "gradients")
    theirs = {name: p.grad for name, p in oracle.named_parameters() if p.grad is not None}
    assert len(theirs) == len(ours) or checkpoint.family.unloaded
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() < 3e-4 * (1 + gradient.norm()), name


@pytest.mark.parametrize("precision", ["bf16-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("variant", ["gpt2", "phi", "mixtral"])
def test_16_bit_training_gives_float32_gradients_and_saves_no_cast_weight(variant, precision, tmp_path):
    folder, (batch, _) = write_variant(variant, tmp_path), tiny.one_batch(tiny.random_examples())
    tiny.edit_json(folder / "config.json", num_experts_per_tok=5)  # All of them, so that rounding changes no route.
    _, expected = tiny.adapter_gradients(tiny.load_model(folder, EVERY_WEIGHT)[0], batch)
    model, saved = tiny.load_model(folder, EVERY_WEIGHT, precision)[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        _, gradients = tiny.adapter_gradients(model, batch)
    assert {gradient.dtype for gradient in gradients.values()} == {torch.float32}
    assert 0 < tiny.relative_error(gradients, expected) < (0.1 if "bf" in precision else 0.02)
    matrices = {parameter.shape for parameter in model.parameters() if parameter.dim() == 2}
    assert {tensor.dtype for tensor in saved if tensor.shape in matrices} == {torch.float32}


@pytest.mark.parametrize("variant", ["gpt2", "gpt_neox", "mixtral"])
def test_activation_checkpointing_changes_no_gradient(variant, tmp_path):
    model, batch = (
        tiny.load_model(write_variant(variant, tmp_path), EVERY_WEIGHT)[0],
        tiny.one_batch(tiny.random_examples())[0],
    )
    _, expected = tiny.adapter_gradients(model, batch)
    for policy in (ActivationPolicy(3), ActivationPolicy(3, mlp_tile=32)):
        saved = tiny.load_model(tmp_path, EVERY_WEIGHT)[0]
        ActivationCheckpointing(saved, tiny.CPU, policy)
        assert tiny.relative_error(tiny.adapter_gradients(saved, batch)[1], expected) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "phi", "qwen3_moe"])
def test_random_weights_are_distributed_as_transformers_draws_them(family, tmp_path):
    folder = write_variant(family, tmp_path / "base")
    (folder / "model.safetensors").unlink()
    tiny.edit_json(folder / "config.json", initializer_range=0.3, pad_token_id=70)
    checkpoint = with_random_weights(Checkpoint.open(str(folder)), seed=0)
    load_frozen(model := checkpoint.empty_model(EVERY_WEIGHT, Dtypes()), checkpoint, tiny.CPU)
    ours = as_transformers(model.state_dict(), model, checkpoint, tmp_path / "drawn")
    for name, theirs in AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).named_parameters():
        if theirs.dim() == 1:
            assert torch.equal(ours[name], theirs), name
        else:
            assert ours[name].std().item() == pytest.approx(theirs.std().item(), rel=0.25), name
            assert torch.equal(ours[name] == 0, theirs == 0), name
    rows = [row for tensor in ours.values() if tensor.dim() == 2 for row in map(tuple, tensor.tolist()) if any(row)]
    assert len(set(rows)) == len(rows)


@pytest.mark.slow
def test_compiling_changes_no_gradient(tmp_path):
    folder, (batch, _) = write_variant("gpt2", tmp_path), tiny.one_batch(tiny.random_examples())
    eager, compiled = (tiny.load_model(folder, EVERY_WEIGHT, "16-mixed")[0] for _ in range(2))
    compile_blocks(compiled)
    ours, expected = (tiny.adapter_gradients(model, batch)[1] for model in (compiled, eager))
    assert tiny.relative_error(ours, expected) < 0.01
