from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from litlora.model import fast_paths
from litlora.model.config import AttentionConfig, DeltaNetConfig

_ON_A_GPU = [pytest.param(("cuda", dtype), marks=pytest.mark.gpu) for dtype in ("float32", "bfloat16", "float16")]


class _WhateverTheCardHas:
    def __contains__(self, key):
        name, device, dtype, head_size = (*key, None, None)[:4]
        if device.type != "cuda" or name not in fast_paths.FAST_PATHS:
            return False
        config = SimpleNamespace(
            attentions=[AttentionConfig(1, 1, head_size or 8)], mixers=[DeltaNetConfig(1, 1, 8, 8, 4)]
        )
        if name == "capped_attention":
            config.attentions = [replace(config.attentions[0], score_cap=1.0)]
        model = SimpleNamespace(dtypes=SimpleNamespace(weights=dtype), config=config)
        case = fast_paths.Case(model, device, torch.cuda.get_device_capability(device), used={"triton"})
        return fast_paths._unmet_need(fast_paths.FAST_PATHS[name], case) is None


@pytest.fixture(autouse=True)
def every_kernel(request, monkeypatch):
    """These tests have no model, whose start-up check would switch the kernels on."""
    if request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
        monkeypatch.setattr("litlora.ops.kernels._in_use", _WhateverTheCardHas())


@pytest.fixture(params=[("cpu", "float32"), ("cpu", "bfloat16"), *_ON_A_GPU], ids="-".join)
def compare(request):
    """Holds a fast op, on each device and in each dtype, to its reference in float64: the result and the gradients."""
    device, dtype = request.param[0], getattr(torch, request.param[1])
    if request.param == ("cuda", "bfloat16") and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    tolerance = {torch.float32: 1e-5, torch.bfloat16: 2e-2, torch.float16: 3e-3}[dtype]

    def outcomes(function, inputs, **place):
        inputs = [t.detach().to(dtype).to(**place).requires_grad_(t.requires_grad) for t in inputs]
        result = function(*inputs)
        factors = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).to(result)
        gradients = torch.autograd.grad(result, [t for t in inputs if t.requires_grad], factors)
        return [t.detach().cpu().double() for t in (result, *gradients)]

    def check(fast, reference, *inputs):
        pairs = zip(
            outcomes(fast, inputs, device=device), outcomes(reference, inputs, dtype=torch.float64), strict=True
        )
        errors = [((ours - expected).norm() / expected.norm()).item() for ours, expected in pairs]
        assert all(error < tolerance for error in errors), errors

    torch.manual_seed(0)
    return check
