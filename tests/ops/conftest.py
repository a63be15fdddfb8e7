import pytest
import torch

_ON_A_GPU = [pytest.param(("cuda", dtype), marks=pytest.mark.gpu) for dtype in ("float32", "bfloat16", "float16")]


@pytest.fixture(params=[("cpu", "float32"), ("cpu", "bfloat16"), *_ON_A_GPU], ids="-".join)
def compare(request):
    """Holds a fast op, on each device and in each dtype, to its reference in float64: the result and the gradients."""
    device, dtype = request.param[0], getattr(torch, request.param[1])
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
