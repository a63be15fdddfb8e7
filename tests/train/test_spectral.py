import shutil

import pytest
import torch
from safetensors.torch import load_file

import litlora
from litlora.data.batches import global_batches
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.lora import LoRALinear
from litlora.options.run import OptimizerOptions
from litlora.train import spectral
from litlora.train.optimizer import learning_rate
from litlora.train.start import run
from tests import oracles, tiny
from tests.runs import adapter_of, assert_same_training, job_of, run_together

SPECTRAL = {"optimizer.name": "spectral", "optimizer.lr": 0.02, "eval.samples": 0}
STEP_TAKEN, STEP_FAILED = torch.tensor(False), torch.tensor(True)


def exact_root(gram):
    values, vectors = torch.linalg.eigh(gram)
    return vectors * (values + 1e-3 * values.sum() + 1e-300).rsqrt() @ vectors.T


def norm(matrix):
    return torch.linalg.matrix_norm(matrix, 2)


class Reference:
    """One adapter's steps, by exact decompositions in float64."""

    def __init__(self, a, b, scale, betas=(0.9, 0.999), decay=0.0):
        self.factors, self.gains, self.betas, self.decay = (a, b), (1, scale), betas, decay
        self.momenta = [torch.zeros(wide.shape, dtype=torch.float64) for wide in (a, b.T)]
        self.squares = [momentum[0].clone() for momentum in self.momenta]

    @torch.no_grad()
    def step(self, rate):
        a, b = self.factors
        values, gradients = (a.double(), b.T.double()), (a.grad.double(), b.grad.T.double())
        scales = [squares / (squares.max() + 1e-300) + 0.01 for squares in self.squares]
        scales = [scale / scale.mean() for scale in scales]
        norms = [gain * norm(value) for gain, value in zip(self.gains, values, strict=True)]
        for own, other, factor in ((0, 1, a), (1, 0, b.T)):
            factor *= 1 - rate * self.decay
            ahead = gradients[own].lerp(self.momenta[own].lerp_(gradients[own], 1 - self.betas[0]), self.betas[0])
            if gradients[own].any():
                root = exact_root(values[other] * scales[other] @ values[other].T)
                self.squares[own].lerp_((root @ gradients[own]).square().mean(0), 1 - self.betas[1])
                whitened = root @ ahead / scales[own].sqrt()
                change = root @ exact_root(whitened @ whitened.T) @ whitened / scales[own].sqrt()
                size = min(rate / 2 / norms[other], max(0.3 * norms[own], (rate / 2) ** 0.5))
                factor -= change * size / norm(change) / self.gains[own]


def test_steps_follow_peft_under_exact_decompositions(small_run, tied_llama, tmp_path):
    options = small_run | SPECTRAL | {"lora_r": 4, "lora_alpha": 12, "lora_head": True, "train.max_steps": 5}
    options |= {"optimizer.betas": (0.7, 0.6), "optimizer.weight_decay": 0.5, "train.max_norm": None}
    start = litlora.finetune_lora(**options | {"optimizer.lr": 0.0, "train.max_steps": 1}, out_dir=tmp_path / "start")
    oracle = oracles.peft_model(tied_llama, start.adapter_dir)
    expected, before = oracles.peft_parameters(oracle), adapter_of(start)
    pairs = [(a, expected[name.replace("lora_A", "lora_B")]) for name, a in expected.items() if "lora_A" in name]
    references = [Reference(a, b, 3, (0.7, 0.6), 0.5) for a, b in pairs]
    with job_of(options, tmp_path / "run") as job:
        found = adapter_of(run(job, print))
        for global_batch in global_batches(job.train, job.options.train, job.options.seed):
            oracles.loss(oracle, job.train, global_batch.examples).backward()
            for reference in references:
                reference.step(learning_rate(global_batch.step, 5, job.options))
            oracle.zero_grad()
    for name, value in expected.items():  # The largest singular values are estimates.
        assert (found[name] - value).norm() < 0.03 * (value - before[name]).norm(), name


@pytest.mark.parametrize("rank", [1, 16, 256])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])
def test_roots_and_norms_need_only_matmuls(rank, size):
    wide = torch.randn(3, rank, 300, generator=torch.Generator().manual_seed(0)) * size
    wide[1] *= torch.logspace(0, -6, rank)[:, None]
    wide[2] = wide[2, :1]
    grams = wide @ wide.mT
    for gram, root, largest in zip(
        grams, spectral.inverse_root(grams), spectral.largest_eigenvalue(grams), strict=True
    ):
        expected = exact_root(gram.double())
        assert norm(root - expected) < 1e-3 * norm(expected)
        assert 0.93 < largest / norm(gram.double()) < 1.0001


def layers_with_gradients(device="cpu"):
    lora = LoRAConfig(parts=frozenset("qkv"), rank=3, alpha=6)
    layers = [LoRALinear(inputs, {"q": 8, "k": 5, "v": 5}, False, lora, Dtypes()).to(device) for inputs in (8, 2, 8)]
    generator = torch.Generator().manual_seed(0)
    for parameter in (p for layer in layers for p in (layer.lora_a, layer.lora_b)):
        parameter.data, parameter.grad = torch.randn(2, *parameter.shape, generator=generator).to(device)
    return layers, spectral.Spectral(layers, OptimizerOptions(weight_decay=0.1), torch.device(device))


def state_of(optimizer):
    return [[own.value.clone(), own.momentum.clone(), own.squares.clone()] for own in optimizer.tensors.values()]


def test_the_grouping_changes_nothing(monkeypatch):
    together = layers_with_gradients()[1]
    monkeypatch.setattr(spectral, "_GROUP_BYTES", 1)
    apart = layers_with_gradients()[1]
    for optimizer in (together, apart) * 2:
        optimizer.step(0.1, STEP_TAKEN)
    torch.testing.assert_close(state_of(apart), state_of(together))


def test_a_failed_step_changes_nothing_and_an_unreached_adapter_only_decays():
    (layer, *_), optimizer = layers_with_gradients()
    optimizer.step(0.1, STEP_TAKEN)
    before = state_of(optimizer)
    for own in optimizer.tensors.values():
        own.gradient.zero_()
    optimizer.step(0.1, STEP_FAILED)
    torch.testing.assert_close(state_of(optimizer), before, atol=0, rtol=0)
    layer.lora_b.grad[:8] = 1
    optimizer.step(0.1, STEP_TAKEN)
    assert torch.equal(layer.lora_b[8:], before[1][0][8:] * 0.99)
    assert not torch.allclose(layer.lora_b[:8], before[1][0][:8] * 0.99)


def test_the_adapters_scale_changes_nothing(small_run, tmp_path):
    options = small_run | SPECTRAL | {"train.max_norm": None}
    runs = run_together({"plain": options, "scaled": options | {"lora_alpha": 9, "lora_rslora": True}}, 1, tmp_path)
    assert runs["scaled"].train_loss == pytest.approx(runs["plain"].train_loss, rel=1e-5)


def test_float16_skips_steps_and_then_learns(small_run, tmp_path, monkeypatch):
    monkeypatch.setattr("litlora.train.optimizer._FIRST_LOSS_SCALE", 2.0**17)
    options = small_run | SPECTRAL | {"precision": "16-true", "train.max_steps": 12, "eval.interval": 12}
    result = litlora.finetune_lora(**options, out_dir=tmp_path)
    assert result.skipped_steps >= 2 and result.val_loss < result.validations[0].loss - 0.01


def test_untrained_rows_of_a_fused_layer_stay_zero(small_run, tmp_path):
    model = tiny.write_checkpoint(tmp_path / "model", "gpt2")
    options = small_run | SPECTRAL | {"checkpoint_dir": model, "lora_key": False}
    adapter = adapter_of(litlora.finetune_lora(**options, out_dir=tmp_path / "run"))
    query, key, value = next(b for name, b in adapter.items() if "c_attn.lora_B" in name).chunk(3)
    assert query.any() and value.any() and not key.any()


@pytest.fixture(scope="module")
def variants(small_run, tmp_path_factory):
    options = small_run | SPECTRAL | {"train.max_steps": 4, "train.save_interval": 2}
    experts = tiny.write_checkpoint(tmp_path_factory.mktemp("experts"), "mixtral")
    return {
        "head": options | {"lora_r": 1, "lora_head": True, "optimizer.weight_decay": 0.1},  # Some shards are empty.
        "with adamw": options | {"lora_r": 3, "lora_dora": True, "new_tokens": ["sun sun"]},
        "experts": options | {"checkpoint_dir": experts, "lora_r": 3},
    }


@pytest.fixture(scope="module")
def alone(variants, tmp_path_factory):
    return run_together(variants, 1, tmp_path_factory.mktemp("alone"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["with adamw", "experts"])
def test_it_resumes_exactly(name, variants, alone, tmp_path):
    result = litlora.finetune_lora(**variants[name], out_dir=at_step_2(alone[name], tmp_path), resume=True)
    halfway = load_file(tmp_path / "step-000002" / "adapter_model.safetensors")
    assert not any(
        torch.equal(value, halfway[name]) for name, value in adapter_of(result).items() if "experts" not in name
    )
    torch.testing.assert_close(adapter_of(result), adapter_of(alone[name]), atol=0, rtol=0)


def at_step_2(result, folder):
    shutil.copytree(result.out_dir / "step-000002", folder / "step-000002")
    return folder


@pytest.mark.slow
def test_every_layout_gives_the_same_result(variants, alone, tmp_path):
    cases = [(name, policy) for name in variants for policy in ("block", "pipeline")] + [("head", "none")]
    options = {(name, policy): variants[name] | {"wrap_policy": policy} for name, policy in cases}
    for index, case in enumerate(cases):
        if case[0] == "with adamw":
            at_step_2(alone[case[0]], tmp_path / str(index))
            options[case]["resume"] = True
    for (name, policy), result in run_together(options, 2, tmp_path).items():
        assert result.plan.wrap_policy == policy
        assert_same_training(result, alone[name])


@pytest.mark.gpu
def test_on_a_gpu_it_never_waits_and_equals_the_cpu():
    on_cpu, on_gpu = (layers_with_gradients(device)[1] for device in ("cpu", "cuda"))
    taken = STEP_TAKEN.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for optimizer, failed in ((on_cpu, STEP_TAKEN), (on_gpu, taken)) * 2:
            optimizer.step(0.1, failed)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(state_of(on_gpu), state_of(on_cpu), check_device=False, atol=1e-4, rtol=1e-3)
