import pytest
import torch

from litlora.model.config import Dtypes, ExpertsConfig, LoRAConfig
from litlora.model.experts import ExpertLinear, Routing
from litlora.ops.activation import gated_activation
from litlora.ops.grouped_matmul import permute, unpermute

TOKENS, WIDTH, CONFIG = 50, 8, ExpertsConfig(count=5, per_token=2, width=12)


def dense(layer):
    """(experts, out, in) with the adapters merged, and the biases."""
    weight = layer.weight.unflatten(0, (CONFIG.count, -1))
    if layer.adapted:
        a, b = (matrix.unflatten(0, (CONFIG.count, -1)) for matrix in (layer.lora_a, layer.lora_b))
        weight = weight + layer.scale * b @ a
    return weight, layer.bias.view(CONFIG.count, -1)


@pytest.mark.parametrize("adapted", [False, True])
def test_biases_scales_and_one_adapter_for_interleaved_gate_and_up(adapted):
    torch.manual_seed(0)
    lora = LoRAConfig(frozenset(("gate_up", "down") if adapted else ()), rank=3, alpha=2)
    gate_up = ExpertLinear(WIDTH, {"gate_up": 2 * CONFIG.width}, CONFIG, lora, Dtypes(), bias=True)
    down = ExpertLinear(CONFIG.width, {"down": WIDTH}, CONFIG, lora, Dtypes(), bias=True)
    x, logits, scales = torch.randn(TOKENS, WIDTH), torch.randn(TOKENS, CONFIG.count), torch.rand(CONFIG.count)
    leaves = [t.requires_grad_() for t in (x, logits, scales, *gate_up.parameters(), *down.parameters())]
    for leaf in leaves[3:]:
        leaf.detach().normal_()

    tokens, places, bounds, shares = Routing(CONFIG)(logits, scales)
    hidden = gated_activation(gate_up(permute(x, tokens, places), None, bounds), "clamped_swiglu", interleaved=True)
    ours = unpermute(down(hidden * shares, None, bounds, shares), tokens, places)

    (first, first_bias), (second, second_bias), (top, chosen) = dense(gate_up), dense(down), logits.topk(2)
    both = torch.einsum("td,eod->teo", x, first) + first_bias
    gate, up = both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)
    by_expert = torch.einsum("tei,eoi->teo", (up + 1) * gate * (1.702 * gate).sigmoid(), second) + second_bias
    expected = (by_expert.take_along_dim(chosen[..., None], 1) * (top.softmax(-1) * scales[chosen])[..., None]).sum(1)
    assert both.abs().max() > 7
    factors = torch.randn_like(ours)
    for result, wanted in zip(*((y, *torch.autograd.grad(y, leaves, factors)) for y in (ours, expected)), strict=True):
        assert (result - wanted).norm() < 1e-5 * wanted.norm()
