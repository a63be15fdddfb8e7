"""On a GPU's kernels and graphs, each family with a mixer or layer of its own trains and generates as on a CPU."""

from dataclasses import replace

import pytest
import torch

from litlora.generation.engine import Engine, Request
from litlora.model import fast_paths
from litlora.model.config import LoRAConfig
from litlora.model.graphs import CudaGraphs
from litlora.options.inference import SamplingOptions
from tests import tiny
from tests.families.variants import VARIANTS

HYBRIDS = ["qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4", "qwen4_moe"]
OTHERS = "gemma4 gpt_oss lfm2 lfm3 gemma4_text gemma4_unified mistral3 granite muse_glimmer olmo3 qwen3_vl qwen3_vl_moe"
# As in tests/ops/test_recurrence.py, so that fla's kernels are compiled once.
SIZES = {family: {"linear_key_head_dim": 16, "linear_value_head_dim": 24} for family in HYBRIDS}
SIZES["gemma4"] = {"global_head_dim": 264}  # Too wide for flash attention, as in the real models
LORA, CUDA = LoRAConfig(tiny.BLOCK_PARTS, rank=8), torch.device("cuda", 0)


def gradients_in_a_graph(model, captured, batch):
    """The replay has the segments of `captured` on the host, and the tensors of `batch` on the device."""
    tiny.adapter_gradients(model, captured.to(CUDA))  # The warm-up, which also makes the tensors to add to
    graphs = CudaGraphs(lambda inputs: (-model(inputs).sum()).backward(), CUDA)
    graphs.capture(captured)
    model.zero_grad(set_to_none=False)
    graphs(batch)
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def generated_log_probs(engine):
    engine._agree = lambda tokens: [9] * len(tokens)  # Rounding could change a greedy choice.
    request = Request(list(range(40, 52)), SamplingOptions(max_new_tokens=3), log_probs=tiny.SHAPE["vocab_size"])
    (answer,) = engine.run([engine.add(request)])
    return torch.tensor([sorted(each.likeliest) for each in answer.log_probs])[..., 1]


@pytest.mark.gpu
@pytest.mark.parametrize("family", [*OTHERS.split(), *HYBRIDS])
def test_a_family_trains_and_generates(family, tmp_path, monkeypatch):
    model_type, settings = VARIANTS[family]
    folder, chosen = tiny.write_checkpoint(tmp_path, model_type, **settings | SIZES.get(family, {})), []
    on_cpu, ampere = tiny.load_model(folder, LORA)[0], torch.cuda.get_device_capability() >= (8, 0)
    precision, tolerance = ("bf16-mixed", 0.2) if ampere and family in HYBRIDS else ("16-mixed", 0.05)
    monkeypatch.setattr(tiny, "FastPaths", lambda case: chosen.append(fast_paths.FastPaths(case, pytest.fail)))
    on_gpu, used = tiny.load_model(folder, LORA, precision, device=CUDA)[0], chosen[0].used
    assert "cuda_graphs" in used or (on_gpu.config.experts and not ampere)

    # Before Ampere, a graph shares no prefix if the model has a window.
    packing = {"padded": "cuda_graphs" in used, "share_prefixes": ampere or not any(on_gpu.config.windows)}
    batch, captured = (
        tiny.one_batch(tiny.random_examples(n, shared=9), **packing)[0] for n in ((20, 12, 14), (20, 15, 11))
    )
    if "cuda_graphs" in used:
        captured = replace(captured, picked=batch.picked, targets=batch.targets)
        gradients = gradients_in_a_graph(on_gpu, captured, batch)
    else:
        gradients = tiny.adapter_gradients(on_gpu, batch.to(CUDA))[1]
    assert tiny.relative_error(gradients, tiny.adapter_gradients(on_cpu, batch)[1]) < tolerance

    ours, expected = map(generated_log_probs, (Engine(on_gpu, may_graph=True, say=pytest.fail), Engine(on_cpu)))
    assert (ours - expected).norm() < tolerance * (expected - expected.mean()).norm()
